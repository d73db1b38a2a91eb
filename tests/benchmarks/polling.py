"""10,000 simulated nodes and 50,000 live jobs: what reads take, and what they cost the jobs that flow meanwhile."""

import json
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from statistics import median

from tests.benchmarks.commands import milliseconds
from tests.benchmarks.figures import Row, seconds
from tests.benchmarks.simulated import simulated_cluster

NODES, RUNNING, HELD, FLOWING, POLLERS = 10_000, 30_000, 20_000, 40_000, 50


def submit(cluster, jobs):
    return cluster.run("batchbus", "submit", "--jsonl", "-", input="\n".join(map(json.dumps, jobs))).stdout.split()


def job_rate(cluster):
    def run():
        submit(cluster, [{"command": ["true"]}] * FLOWING)
        # Equal jobs start in order, and each ends as it starts.
        cluster.run("qsub", "-W", "block=true", "--", "true")

    return FLOWING / seconds(run)


@contextmanager
def polling(poll):
    """Each poller asks once a second, or as often as it can. Gives a list with each poll's seconds."""
    stop, taken = threading.Event(), []

    def poller(number):
        pause = number / POLLERS
        while not stop.wait(pause):
            taken.append(spent := seconds(poll))
            pause = max(1 - spent, 0)

    threads = [threading.Thread(target=poller, args=[number]) for number in range(POLLERS)]
    for thread in threads:
        thread.start()
    try:
        yield taken
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def measure():
    with tempfile.TemporaryDirectory() as folder, simulated_cluster(folder, NODES) as cluster:
        long = [{"command": ["true"], "name": "long", "resources": {"ncpus": 1 << n % 6}} for n in range(RUNNING)]
        submit(cluster, long + [{"command": ["true"], "hold": True}] * HELD)
        job_rate(cluster)
        commands = ["batchbus", "lml"], ["batchbus", "lml", "--views"], ["qstat"], ["pbsnodes", "-a"]
        for command, taken in zip(commands, milliseconds(cluster, *commands, runs=5), strict=True):
            yield Row(f"{' '.join(command)}, {NODES:,} nodes and {RUNNING + HELD:,} jobs", taken, "ms")

        def request():
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(cluster.folder / "gate.sock"))
                connection.sendall(b"table {}\n")
                assert connection.makefile("rb", 1 << 20).readline().endswith(b'"next":null}\n')

        def command():
            subprocess.run(["qstat"], env=cluster.env, stdout=subprocess.DEVNULL, check=True)

        def polled(poll):
            with polling(poll) as taken:
                time.sleep(1)
                began, before = time.perf_counter(), len(taken)
                return job_rate(cluster), (len(taken) - before) / (time.perf_counter() - began)

        runs = [(job_rate(cluster), *polled(request), *polled(command)) for _ in range(3)]
        alone, *figures = map(median, zip(*runs, strict=True))
        yield Row("jobs that flow through, with no pollers", alone, "a second")
        kinds = "clients sending qstat's request", "qstat processes on the same cores"
        for kind, rate, polls in zip(kinds, figures[::2], figures[1::2], strict=True):
            yield Row(
                f"with {POLLERS} {kind} ({polls:.0f} polls a second)", rate, "a second", rate / alone, "no pollers"
            )
