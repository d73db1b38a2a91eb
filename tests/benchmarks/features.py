"""Every other command, on a small input and on a large one."""

import json
import tempfile

from tests.benchmarks.figures import Row, seconds
from tests.benchmarks.simulated import simulated_cluster

SIZES = 1000, 100_000


def steps(cluster, size):
    """Yields what it did, and the seconds that took."""

    def timed(*command, **options):
        return seconds(lambda: cluster.run(*command, **options))

    def submit(jobs):
        return cluster.run("batchbus", "submit", "--jsonl", "-", input="\n".join(map(json.dumps, jobs))).stdout.split()

    submit(
        [
            {"command": ["true"], "name": "long", "resources": {"ncpus": 64, "walltime": 600 + n}}
            for n in range(size // 1000)
        ]
    )
    wide = {"resources": {"ncpus": 8, "walltime": 60}}
    ids = submit([{"command": ["true"], "name": "long"} | wide] * size)
    yield "qalter of one of N waiting jobs", timed("qalter", "-l", "walltime=30", ids[-1])
    yield "qalter of N/100 jobs", timed("qalter", "-p", "1", *ids[-size // 100 :])
    yield "batchbus explain, of the job N/10 in line", timed("batchbus", "explain", ids[size // 10])
    yield "qstat -u, with N jobs", timed("qstat", "-u", "root")
    yield "qstat -f -F json, with N jobs", timed("qstat", "-f", "-F", "json")
    cluster.site.write_text('[[quotas]]\nname = "new"\nrunning = { jobs = 1000000 }')
    yield "batchbus site apply, with N jobs", timed("batchbus", "site", "apply", cluster.site)
    yield "pbs_rsub, with N jobs", timed("pbs_rsub", "-R", "203601010000", "-D", "3600", "-l", "select=8:ncpus=8")
    cluster.run("pbs_rdel", "R1")
    yield "batchbus backup, with N jobs", timed("batchbus", "backup", "copy")
    yield "qdel of N jobs", timed("qdel", "all")
    cluster.run("batchbus", "wait", "--all", status=1)
    (root,) = submit([{"command": ["true"], "hold": True}])
    fan = submit([{"command": ["true"], "depend": f"afterok:{root}"}] * size)
    yield "a fan of N dependents, from release to end", timed("qrls", root) + timed("batchbus", "wait", fan[-1])
    (root,) = submit([{"command": ["true"], "hold": True}])
    last = [root]
    for _ in range(size // 1000 + 99):
        last = [cluster.qsub("-W", f"depend=afterok:{last[0]}", "--", "true")]
    yield "a chain of 99 + N/1,000, from release to end", timed("qrls", root) + timed("batchbus", "wait", *last)
    yield "qstat -x ID, with 2N finished", timed("qstat", "-x", ids[size // 2])
    yield "qstat -x, with 2N finished", timed("qstat", "-x")
    yield "batchbus usage, with 2N finished", timed("batchbus", "usage")
    yield "batchbus usage --swf, with 2N finished", timed("batchbus", "usage", "--swf")
    yield "batchbus usage --pbs, with 2N finished", timed("batchbus", "usage", "--pbs")


def measure():
    found = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder, simulated_cluster(folder, max(size // 1000, 1)) as cluster:
            found.append(dict(steps(cluster, size)))
    for what in found[0]:
        for size, times in zip(SIZES, found, strict=True):
            yield Row(f"{what}, N = {size:,}", 1000 * times[what], "ms")
