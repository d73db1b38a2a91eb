"""The commands and the client, on an empty cluster and on one with many waiting jobs."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from statistics import median

from batchbus import JobRequest
from tests.benchmarks.figures import Row, seconds
from tests.benchmarks.jobs import baseline
from tests.cluster import Cluster, until


def milliseconds(cluster, *commands, runs=40):
    """The commands take turns, so that a slow spell of the machine falls on them alike."""

    def once(command):
        options = {"env": cluster.env, "cwd": cluster.work, "stdout": subprocess.DEVNULL, "check": True}
        return 1000 * seconds(lambda: subprocess.run(command, **options))

    return [median(times) for times in zip(*([once(c) for c in commands] for _ in range(runs)), strict=True)]


async def single_submits(cluster, count=5000):
    async with cluster.client() as client:
        left = iter(range(count))

        async def submitter():
            for _ in left:
                await client.submit(JobRequest(command=["/bin/true"], hold=True), workdir=str(cluster.work))

        started = time.perf_counter()
        await asyncio.gather(*(submitter() for _ in range(64)))
        return count / (time.perf_counter() - started)


def bulk(cluster, count):
    lines = (json.dumps({"command": ["/bin/echo", str(number)], "hold": True}) for number in range(count))
    (cluster.work / "jobs.jsonl").write_text("\n".join(lines))
    return count / seconds(lambda: cluster.run("batchbus", "submit", "--jsonl", "jobs.jsonl"))


def measure():
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        (cluster.work / "job.sh").write_text("#!/bin/sh\n#PBS -h\n#PBS -l select=1:ncpus=2:mem=1gb\ntrue\n")
        python, *ours = milliseconds(cluster, [sys.executable, "-c", "pass"], ["qsub", "job.sh"], ["qstat", "1"])
        yield Row("python -c pass", python, "ms")
        for what, taken in zip(("qsub SCRIPT", "qstat ID"), ours, strict=True):
            yield Row(what, taken, "ms", taken / python, "python -c pass")
        spawn = baseline()
        for count in (10_000, 100_000):
            rates = []
            for _ in range(3):
                cluster.run("qdel", "all")
                rates.append(bulk(cluster, count))
            rate = median(rates)
            yield Row(f"batchbus submit --jsonl, {count:,} jobs", rate, "a second", rate / spawn, "the spawn baseline")
        yield Row("qstat, 100,000 waiting jobs", milliseconds(cluster, ["qstat"], runs=5)[0], "ms")


def with_routers(count):
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        logs = ["router", *(f"router-{number + 2}" for number in range(count - 1))]
        for log in logs[1:]:
            cluster.serve("router")
            until(lambda log=log: any(line["event"] == "serving" for line in cluster.log(log)))
        rate = asyncio.run(single_submits(cluster, 10_000))
        return rate, min(sum(line["event"] == "admitted" for line in cluster.log(log)) for log in logs) / 100


def measure_routers():
    one, _, three, least = map(median, zip(*((*with_routers(1), *with_routers(3)) for _ in range(3)), strict=True))
    yield Row("single submits, 64 in flight, one router", one, "a second")
    yield Row("  three routers", three, "a second", three / one, "one")
    yield Row("  the least that one of the three took", least, "%")
