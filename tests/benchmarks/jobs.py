"""Real jobs, end to end: from the start of the submitting command to the end of the wait."""

import json
import math
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.benchmarks.figures import Row, seconds
from tests.cluster import Cluster
from tests.people import People

JOBS = 8000
RUNS = 3
DISCARD = {"stdout": "/dev/null", "stderr": "/dev/null"}
KINDS = {
    "/bin/true jobs, output discarded": [{"command": ["/bin/true"]} | DISCARD] * JOBS,
    "/bin/true jobs, two output files each": [{"command": ["/bin/true"]}] * JOBS,
    "/bin/true array members, output discarded": [{"command": ["/bin/true"], "array": f"1-{JOBS}"} | DISCARD],
    "one-line sh scripts, output discarded": [{"script": "#!/bin/sh\ntrue\n", "shell": "/bin/sh"} | DISCARD] * JOBS,
}


def baseline():
    return 3000 / seconds(lambda: subprocess.run("seq 3000 | xargs -P64 -n1 /bin/true", shell=True, check=True))


def rate(jobs):
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, nodes=["n1:ncpus=64"]) as cluster:
        (cluster.work / "jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))

        def run():
            assert len(cluster.run("batchbus", "submit", "--jsonl", "jobs.jsonl").stdout.split()) == len(jobs)
            cluster.run("batchbus", "wait", "--all")

        return JOBS / seconds(run)


def shared_rate(people, users):
    """The users submit their parts at once, so their jobs take turns."""
    lines = "\n".join([json.dumps({"command": ["/bin/true"]} | DISCARD)] * (JOBS // len(users)))
    with people.cluster(nodes=["n1:ncpus=64"]) as cluster, ThreadPoolExecutor() as threads:

        def run(user):
            user.run(cluster, "batchbus", "submit", "--jsonl", "-", input=lines)
            user.run(cluster, "batchbus", "wait", "--all")

        return JOBS / seconds(lambda: list(threads.map(run, users)))


def measure_sharing():
    if os.getuid() != 0:
        yield Row("multi-user mode: not measured, as it needs root", math.nan, "")
        return
    with People() as people:
        groups = [people.alice], [people.alice, people.bob, people.carol]
        runs = [(rate(next(iter(KINDS.values()))), *(shared_rate(people, g) for g in groups)) for _ in range(RUNS)]
    private, *shared = map(median, zip(*runs, strict=True))
    yield Row(f"{JOBS:,} /bin/true jobs, private cluster", private, "a second")
    for users, ours in zip(("one user", "three users"), shared, strict=True):
        yield Row(f"the same with --multi-user, {users}", ours, "a second", ours / private, "the private cluster")


def measure():
    runs = [(baseline(), *map(rate, KINDS.values())) for _ in range(RUNS)]
    spawn, *rates = map(median, zip(*runs, strict=True))
    yield Row("spawn baseline: seq 3000 | xargs -P64 -n1 /bin/true", spawn, "a second")
    for kind, ours in zip(KINDS, rates, strict=True):
        yield Row(f"{JOBS:,} {kind}", ours, "a second", ours / spawn, "the baseline")
