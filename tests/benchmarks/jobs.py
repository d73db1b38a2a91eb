"""Real jobs, end to end: from the start of the submitting command to the end of the wait."""

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from tests.benchmarks.figures import Row, seconds
from tests.cluster import Cluster
from tests.people import People

JOBS = 8000
RUNS = 3
DISCARD = {"stdout": "/dev/null", "stderr": "/dev/null"}
SCRIPT = "#!/bin/sh\ntrue\n"
KINDS = {
    "commands": [{"command": ["/bin/true"]} | DISCARD] * JOBS,
    "with output": [{"command": ["/bin/true"]}] * JOBS,
    "array": [{"command": ["/bin/true"], "array": f"1-{JOBS}"} | DISCARD],
    "scripts": [{"script": SCRIPT, "shell": "/bin/sh"} | DISCARD] * (JOBS // 4),
}


def baseline():
    return 3000 / seconds(lambda: subprocess.run("seq 3000 | xargs -P64 -n1 /bin/true", shell=True, check=True))


def script_baseline():
    """What a script costs with no scheduler: a login shell, which runs it."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "job.sh")).write_text(SCRIPT)
        script.chmod(0o700)
        line = f"seq 1000 | xargs -P64 -n1 /bin/sh -lc 'exec {script}'"
        environment = {"HOME": str(Path.home()), "PATH": os.defpath}
        return 1000 / seconds(lambda: subprocess.run(line, shell=True, check=True, env=environment))


def rate(jobs, **env):
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, nodes=["n1:ncpus=64"], **env) as cluster:
        (cluster.work / "jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))

        def run():
            assert len(cluster.run("batchbus", "submit", "--jsonl", "jobs.jsonl").stdout.split()) == len(jobs)
            cluster.run("batchbus", "wait", "--all")

        return (len(jobs) if len(jobs) > 1 else JOBS) / seconds(run)


def shared_rate(people, users):
    """The users submit their parts at once, so their jobs take turns."""
    lines = "\n".join([json.dumps({"command": ["/bin/true"]} | DISCARD)] * (JOBS // len(users)))
    with people.cluster(nodes=["n1:ncpus=64"]) as cluster, ThreadPoolExecutor() as threads:

        def run(user):
            user.run(cluster, "batchbus", "submit", "--jsonl", "-", input=lines)
            user.run(cluster, "batchbus", "wait", "--all")

        return JOBS / seconds(lambda: list(threads.map(run, users)))


def measure():
    kinds = {"with two output files each": lambda: rate(KINDS["with output"])}
    with People() if os.getuid() == 0 else nullcontext() as people:
        if people:
            kinds["--multi-user, one user"] = lambda: shared_rate(people, [people.alice])
            kinds["--multi-user, three users"] = lambda: shared_rate(people, [people.alice, people.bob, people.carol])
        runs = [(rate(KINDS["commands"]), *(run() for run in kinds.values())) for _ in range(RUNS)]
    private, *others = map(median, zip(*runs, strict=True))
    yield Row(f"{JOBS:,} /bin/true jobs on a private cluster", private, "a second")
    for kind, ours in zip(kinds, others, strict=True):
        yield Row(f"  {kind}", ours, "a second", ours / private, "that")
    if not people:
        yield Row("  --multi-user", None, "", against="it needs root")
