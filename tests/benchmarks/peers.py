"""batchbus beside HyperQueue and Slurm, taking turns, each with one node that declares 64 cpus."""

import asyncio
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from statistics import median

from batchbus import JobRequest
from tests.benchmarks import commands, jobs
from tests.benchmarks.figures import Row
from tests.cluster import ROOT, Cluster

RUNS = 3
# What, its unit, and for each peer the target: a multiple of its rate, or a share of its time.
WORK = {
    "array": ("/bin/true as one array, end to end", "a second", {"HyperQueue": 2, "Slurm": 20}),
    "commands": ("/bin/true as separate jobs", "a second", {"HyperQueue": 2, "Slurm": 20}),
    "scripts": ("one-line sh scripts", "a second", {"Slurm": 8}),
    "submits": ("single submits, 64 in flight (Slurm: four sbatch)", "a second", {"Slurm": 10}),
    "start": ("submit to start, from an open client (Slurm: srun)", "ms", {"Slurm": 0.5}),
    "listing": ("qstat of 10,000 waiting jobs (Slurm: squeue)", "ms", {"Slurm": 1}),
}


async def time_to_start(cluster):
    """Until the job's own first act, which is to write to a pipe."""
    os.mkfifo(pipe := cluster.work / "pipe")
    descriptor, loop, times = os.open(pipe, os.O_RDWR), asyncio.get_running_loop(), []
    job, written = JobRequest(command=["/bin/echo"], stdout=str(pipe), stderr="/dev/null"), asyncio.Queue()
    loop.add_reader(descriptor, lambda: (os.read(descriptor, 9), written.put_nowait(time.perf_counter())))
    async with cluster.client() as client:
        for _ in range(40):
            began, job_id = time.perf_counter(), await client.submit(job, workdir=str(cluster.work))
            times.append(await written.get() - began)
            await client.wait(job_id)
            await asyncio.sleep(0.02)
    loop.remove_reader(descriptor)
    os.close(descriptor)
    return 1000 * median(times)


def ours():
    found = {kind: jobs.rate(jobs.KINDS[kind]) for kind in ("array", "commands", "scripts")}
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, nodes=["n1:ncpus=64"]) as cluster:
        found["start"] = asyncio.run(time_to_start(cluster))
        found["submits"] = asyncio.run(commands.single_submits(cluster, 10_000))
        return found | {"listing": commands.milliseconds(cluster, ["qstat"], runs=5)[0]}


def peer(module, *prefix):
    command = [*prefix, sys.executable, "-m", f"tests.benchmarks.{module}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def hyperqueue():
    # All of a HyperQueue job's tasks are alike to it, so one figure stands against both of ours.
    found = peer("with_hyperqueue")
    return found | {"array": found["commands"]}


def measure():
    players = {"baseline": lambda: {"spawn": jobs.baseline(), "script": jobs.script_baseline()}, "batchbus": ours}
    if importlib.util.find_spec("hyperqueue"):
        players["HyperQueue"] = hyperqueue
    if os.getuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        players["Slurm"] = lambda: peer("with_slurm", "unshare", "--net")
    runs = [{name: play() for name, play in players.items()} for _ in range(RUNS)]
    found = {name: {key: median(run[name][key] for run in runs) for key in runs[0][name]} for name in players}
    yield Row("spawn baseline: seq 3000 | xargs -P64 -n1 /bin/true", found["baseline"]["spawn"], "a second")
    yield Row("  the same of a one-line script under a login shell", found["baseline"]["script"], "a second")
    for key, (what, unit, targets) in WORK.items():
        yield Row(what, own := found["batchbus"][key], unit)
        for name, target in targets.items():
            if name in found:
                yield Row(f"  {name}", found[name][key], unit, own / found[name][key], f"its figure (target {target}x)")
            else:
                yield Row(
                    f"  {name}", None, "", against="it is not installed" + ", or we are not root" * (name == "Slurm")
                )
