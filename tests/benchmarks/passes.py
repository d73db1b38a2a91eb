"""The negotiator's core alone: what a round costs, with an empty queue and with a long one."""

from statistics import median

from batchbus import JobRequest
from batchbus.messages import events
from batchbus.messages.node_protocol import Attempt, Report
from batchbus.model.job import Outcome
from batchbus.state.cluster import State
from batchbus_agent.declaration import declare
from batchbus_negotiator.core import Negotiator
from tests.benchmarks.figures import Row, seconds
from tests.pipeline import Pipeline

NODES = 1000
WAITING = 100_000
SITE = '[[quotas]]\nname = "one"\nrunning = { jobs = 1 }'


class Core:
    def __init__(self):
        self.site = Pipeline(SITE, nodes=())
        self.core = Negotiator(State(), self.site.instant)
        reports = [(f"n{n}", Report("", declared=declare(f"n{n}:ncpus=64")[1])) for n in range(NODES)]
        self.core.round(
            self.site.instant, [events.ApplySite(self.site.origin("root"), self.site.state.catalog)], reports
        )

    def command(self, user, jobs):
        origin = self.site.origin(user)
        return events.Submitted(origin, self.core.state.last_id + 1, self.site.admission(jobs, origin).bundle()[0], 1)

    def fill(self):
        """A hundred users, and no two of a user's jobs alike."""
        jobs = [JobRequest(script="", resources={"walltime": 60 + n}) for n in range(WAITING // 100 + 1)]
        for user in range(100):
            self.core.round(self.site.instant, [self.command(f"user{user}", jobs)])
        assert len(self.core.state.jobs) - len(self.core.state.running) == WAITING
        return self

    def start_one(self):
        core, now, command = self.core, self.site.instant, self.command("newcomer", [JobRequest(script="")])
        taken = seconds(lambda: (core.round(now, [command]), list(core.dispatch.take(0))))
        node = core.state.running[command.first, -1].run.slots[0].node
        core.round(now, reports=[(node, Report("", [(Attempt(command.first, -1, 1), Outcome("exit", 0))]))])
        return 1e6 * taken


def measure():
    cores = Core(), Core().fill()
    empty, full = map(median, zip(*([core.start_one() for core in cores] for _ in range(1000)), strict=True))
    yield Row(f"starting one job on {NODES:,} nodes, empty queue", empty, "µs")
    yield Row(f"the same, {WAITING:,} unlike jobs blocked by quota", full, "µs", full / empty, "the empty queue")
