"""Real jobs, end to end: from the start of the submitting command to the end of the wait."""

import json
import subprocess
import tempfile
from statistics import median

from tests.benchmarks.figures import Row, seconds
from tests.cluster import Cluster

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


def measure():
    runs = [(baseline(), *map(rate, KINDS.values())) for _ in range(RUNS)]
    spawn, *rates = map(median, zip(*runs, strict=True))
    yield Row("spawn baseline: seq 3000 | xargs -P64 -n1 /bin/true", spawn, "a second")
    for kind, ours in zip(KINDS, rates, strict=True):
        yield Row(f"{JOBS:,} {kind}", ours, "a second", ours / spawn, "the baseline")
