"""Simulated nodes, many users and many jobs: the whole life of a job, its memory, and the time to restart."""

import tempfile
from random import Random
from statistics import median

from tests.benchmarks import jobs
from tests.benchmarks.figures import Row, seconds
from tests.benchmarks.simulated import Users, admit_simulator, simulated_cluster

QUOTA = '[[quotas]]\nname = "each"\nrunning = {{ ncpus = {} }}'
CORE = ("router", "planner", "negotiator", "aggregator")


def mixed(count, seed, **more):
    """Of 1 to 128 cpus, mostly small, with three walltimes."""
    choose = Random(seed).choice
    shapes = [
        f"{chunks}:ncpus={cpus}:mem={cpus * 2}gb" for chunks, cpus in [(1, 1)] * 6 + [(1, 4), (1, 4), (1, 16), (2, 64)]
    ]
    return [
        {"command": ["work", str(n)], "resources": {"select": choose(shapes), "walltime": choose([600, 3600, 86400])}}
        | more
        for n in range(count)
    ]


def whole_life(count=100_000):
    with tempfile.TemporaryDirectory() as folder, simulated_cluster(folder, 1000, QUOTA.format(1024)) as cluster:
        users = Users(cluster, 100)
        requests = users.requests(lambda user: mixed(count // 100, user))
        return count / seconds(lambda: (users.submit(requests), users.wait()))


def resident(cluster):
    return {name: cluster.process(name).memory_info().rss for name in CORE}


def waiting(count, nodes):
    """Gives the microseconds for each job to come in and be queued, the same to flow past them, and the memory.

    Their quotas let them have half of the cpus.
    """
    site = QUOTA.format(nodes * 64 // 200)
    with tempfile.TemporaryDirectory() as folder, simulated_cluster(folder, nodes, site) as cluster:
        users = Users(cluster, 100)
        requests, before = users.requests(lambda user: mixed(count // 100, user, name="long")), resident(cluster)
        taking = seconds(lambda: (users.submit(requests), users.settle()))
        most = max((size - before[name]) / count for name, size in resident(cluster).items())
        newcomers = Users(cluster, 10, "newcomer")
        requests = newcomers.requests(lambda user: [{"command": ["true"], "resources": {"walltime": 60}}] * 2000)
        flowing = seconds(lambda: (newcomers.submit(requests), newcomers.wait()))
        return 1e6 * taking / count, 1e6 * flowing / 20_000, most / 1024


def restart_times(counts):
    with tempfile.TemporaryDirectory() as folder, simulated_cluster(folder, 100) as cluster:
        users, done = Users(cluster, 10), 0
        for count in counts:
            while done < count:
                users.submit(users.requests(lambda user: [{"command": ["true"]}] * 5000))
                users.wait()
                done += 50_000
            taken = []
            for _ in range(3):
                cluster.kill()
                taken.append(seconds(cluster.start))
            size = sum(
                path.stat().st_size for part in ("store", "history") for path in (cluster.folder / part).rglob("*")
            )
            yield median(taken), size / 2**20, cluster.process("aggregator").memory_info().rss / 2**20
            admit_simulator(cluster)


def measure():
    spawn, rate = map(median, zip(*((jobs.baseline(), whole_life()) for _ in range(3)), strict=True))
    yield Row(
        "100,000 mixed jobs of 100 users on 1,000 nodes, whole life",
        rate,
        "a second",
        rate / spawn,
        "the spawn baseline",
    )
    small, large = waiting(100_000, 1000), waiting(1_000_000, 10_000)
    for what, tenth, full in zip(("to take in a job", "to run a job past them"), small, large, strict=False):
        yield Row(f"100,000 live jobs on 1,000 nodes: {what}", tenth, "µs")
        yield Row(f"1,000,000 live jobs on 10,000 nodes: {what}", full, "µs", full / tenth, "the tenth")
    yield Row("memory for each of those jobs, in the largest service", large[2], "KiB")


def measure_restarts():
    first = None
    for count, (taken, disk, memory) in zip(counts := (100_000, 1_000_000), restart_times(counts), strict=True):
        first = first or taken
        yield Row(f"batchbus up after SIGKILL and {count:,} finished jobs", taken, "s", taken / first, "the first")
        yield Row("  the store and the history on disk", disk, "MiB")
        yield Row("  the aggregator's memory", memory, "MiB")
