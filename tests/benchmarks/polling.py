"""10,000 simulated nodes and 50,000 live jobs: what reads take, and what they cost the jobs that flow meanwhile."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from statistics import median

from batchbus.paths import nearest_gate
from tests.benchmarks.commands import milliseconds
from tests.benchmarks.figures import Row, seconds
from tests.benchmarks.simulated import simulated_cluster
from tests.cluster import ROOT

NODES, RUNNING, HELD, FLOWING, POLLERS = 10_000, 30_000, 20_000, 20_000, 50


def submit(cluster, jobs):
    return cluster.run("batchbus", "submit", "--jsonl", "-", input="\n".join(map(json.dumps, jobs))).stdout.split()


def job_rate(cluster):
    def run():
        submit(cluster, [{"command": ["true"]}] * FLOWING)
        # Equal jobs start in order, and each ends as it starts.
        cluster.run("qsub", "-W", "block=true", "--", "true")

    return FLOWING / seconds(run)


def request():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(nearest_gate())
        connection.sendall(b"table {}\n")
        assert connection.makefile("rb", 1 << 20).readline().endswith(b'"next":null}\n')


def command():
    subprocess.run(["qstat"], stdout=subprocess.DEVNULL, check=True)


def poll_for_ever(poll):
    """Each poller asks once a second, or as often as it can. Prints a mark for each poll."""

    def poller(number):
        pause = number / POLLERS
        while True:
            time.sleep(pause)
            pause = max(1 - seconds(poll), 0)
            os.write(1, b".")

    for number in range(POLLERS):
        threading.Thread(target=poller, args=[number]).start()


def polled(cluster, kind):
    """Gives the job rate and the polls a second. The pollers are one session, as on a login node of their own."""
    program = [sys.executable, "-m", __name__, kind]
    with subprocess.Popen(
        program, cwd=ROOT, env=cluster.env, stdout=subprocess.PIPE, start_new_session=True
    ) as pollers:
        for _ in range(POLLERS):
            pollers.stdout.raw.read(1)
        rate = job_rate(cluster)
        os.killpg(pollers.pid, signal.SIGKILL)
        return rate, len(pollers.stdout.read()) * rate / FLOWING


def measure():
    with tempfile.TemporaryDirectory() as folder, simulated_cluster(folder, NODES) as cluster:
        long = [{"command": ["true"], "name": "long", "resources": {"ncpus": 1 << n % 6}} for n in range(RUNNING)]
        submit(cluster, long + [{"command": ["true"], "hold": True}] * HELD)
        job_rate(cluster)
        commands = ["batchbus", "lml"], ["batchbus", "lml", "--views"], ["qstat"], ["pbsnodes", "-a"]
        for command, taken in zip(commands, milliseconds(cluster, *commands, runs=5), strict=True):
            yield Row(f"{' '.join(command)}, {NODES:,} nodes and {RUNNING + HELD:,} jobs", taken, "ms")

        runs = [(job_rate(cluster), *polled(cluster, "request"), *polled(cluster, "command")) for _ in range(3)]
        alone, *figures = map(median, zip(*runs, strict=True))
        yield Row("jobs that flow through, with no pollers", alone, "a second")
        kinds = "clients sending qstat's request", "qstat processes on the same cores"
        for kind, rate, polls in zip(kinds, figures[::2], figures[1::2], strict=True):
            yield Row(
                f"with {POLLERS} {kind} ({polls:.0f} polls a second)", rate, "a second", rate / alone, "no pollers"
            )


if __name__ == "__main__":
    poll_for_ever(request if sys.argv[1] == "request" else command)
