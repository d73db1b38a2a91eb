"""LML of a large cluster: from the aggregator's state to the bytes that the command prints, without the transport."""

import random
from statistics import median

from batchbus import JobRequest
from batchbus.lml.layout import usual_layout
from batchbus.lml.markup import document
from batchbus.lml.sheets import pack, unpack
from batchbus.lml.views import full_lml
from batchbus.messages import events
from batchbus.model.job import Outcome
from batchbus.model.request import Slot
from batchbus_aggregator.lml.jobs import JobRows
from batchbus_aggregator.lml.raw import snapshot
from batchbus_planner.planning import normalise_command
from tests.benchmarks.figures import Row, seconds
from tests.pipeline import Pipeline

NODES, CORES, JOBS, USERS = 10_000, 64, 50_000, 200
# Chunks and their cores, and how common each is.
SHAPES = {(1, 4): 30, (1, 8): 30, (1, 16): 25, (1, 32): 10, (1, 64): 4, (8, 64): 1}


class Large:
    """Full: about 32,000 jobs run, 2,000 have just ended and the rest wait. No two have one name or one time."""

    def __init__(self):
        site, self.random = Pipeline(nodes=()), random.Random(1)
        self.model, self.state = site.model, site.state
        self.model.now = site.now
        self.apply(events.NodeUp(f"cn{n:05}", "", {}, {"ncpus": CORES, "mem": 1 << 38}) for n in range(NODES))
        for user in range(USERS):
            shapes = self.random.choices(list(SHAPES), list(SHAPES.values()), k=JOBS // USERS)
            jobs = [
                JobRequest(
                    script="",
                    name=f"run-{user}-{n}",
                    resources={"select": f"{count}:ncpus={cores}", "walltime": 3600 * (1 + n % 24)},
                )
                for n, (count, cores) in enumerate(shapes)
            ]
            site.now = self.model.now
            origin = site.origin(f"user{user}")
            command = events.Submitted(origin, self.state.last_id + 1, site.admission(jobs, origin).bundle()[0], 1)
            self.apply([normalise_command(command, self.state.catalog)])
        free = 0
        for job in sorted(self.state.jobs.values(), key=lambda job: -job.request.chunks[0].needs["ncpus"]):
            count, cores = job.request.chunks[0].count, job.request.chunks[0].needs["ncpus"]
            if job.id % 100 < 68 and free + count * cores <= NODES * CORES:
                slots = [Slot(f"cn{free // CORES + n:05}", 0, 1) for n in range(count)]
                self.apply([events.Started(job=job.id, slots=slots, walltime=job.request.walltime)])
                free += count * cores
        self.end(2000)

    def apply(self, decisions):
        self.model.now += 0.5
        self.model.apply(decisions, self.model.now, self.model.position + 1)

    def end(self, count):
        ended = self.random.sample(list(self.state.running.values()), count)
        self.apply(events.Ended(job.id, Outcome("exit", 0)) for job in ended)
        self.model.archive.flush()

    def time(self, jobs, write):
        self.end(200)

        def work():
            for piece in write(unpack(pack(snapshot(self.model, jobs).text()))):
                piece.encode()

        return seconds(work)


def measure():
    large, jobs, layout = Large(), JobRows(), usual_layout()
    layout.add_totals()
    first = large.time(jobs, document)
    raw = median(large.time(jobs, document) for _ in range(5))
    views = median(large.time(jobs, lambda sheets: full_lml(sheets, layout)) for _ in range(5))
    yield Row(f"raw LML of {NODES:,} nodes and {JOBS:,} jobs", raw, "s", raw / 0.5, "the target")
    yield Row("the same, an aggregator's first", first, "s")
    yield Row("the same with views", views, "s", views / 2, "the target")
