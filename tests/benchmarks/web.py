"""The web page on a large cluster: how soon each view comes, and what many viewers cost the aggregator."""

import asyncio
import time
from statistics import median

from batchbus import JobRequest
from batchbus.ids import WHOLE
from batchbus.messages import events
from batchbus.messages.node_protocol import Report
from batchbus.model.request import Slot
from batchbus_agent.declaration import declare
from tests.benchmarks.figures import Row
from tests.pipeline import Pipeline
from tests.services.aggregator.test_web import viewing

NODES, JOBS, USERS, VIEWERS = 10_000, 100_000, 20, 50
WATCHED_SECONDS = 20
VIEWS = {
    "the node map": ("nodes", {}),
    "a page of waiting jobs with their reasons": ("jobs", {"view": "jobs", "state": "waiting"}),
    "a search": ("jobs", {"view": "jobs", "q": "run-4999"}),
    "the timeline": ("timeline", {"view": "timeline"}),
    "the quotas": ("quotas", {"view": "quotas"}),
}


def large_site():
    """Jobs are put straight on the nodes, as scheduling them is not what is measured."""
    site, hardware = Pipeline('[[quotas]]\nname = "fair"\nrunning = { ncpus = 60000 }', nodes=()), Pipeline(nodes=())
    declared, each = declare("n:ncpus=64")[1], JOBS // USERS
    hardware.round(reports=[(f"n{n}", Report("", declared=declared)) for n in range(NODES)])
    for user in range(USERS):
        resources = {"ncpus": 32, "walltime": 3600 + 900 * user}
        site.submit([JobRequest(script="", name=f"run-{n}", resources=resources) for n in range(each)], f"user{user}")
    starts = [
        events.Started(1 + n % USERS * each + n // USERS, [Slot(f"n{n // 2}", 0, 1)], WHOLE, 3600 + 900 * (n % USERS))
        for n in range(2 * NODES)
    ]
    site.model.apply([*hardware.made, *starts], site.now, site.model.position + 1)
    return site


async def first_view(site, panel, query):
    async with viewing(site) as viewer:
        started = time.perf_counter()
        await viewer.panel(panel, **query)
        return 1000 * (time.perf_counter() - started)


async def watched(site):
    """The share of a core and the longest hold-up, once the time that was saved up is spent. Both include clients."""

    async def watch(query):
        async with viewer.session.get("/live", params=query) as response:
            async for _ in response.content.iter_any():
                pass

    async def keep_changing(seconds):
        longest, end = 0, time.monotonic() + seconds
        while (before := time.monotonic()) < end:
            site.model.position += 1
            await asyncio.sleep(0.02)
            longest = max(longest, time.monotonic() - before - 0.02)
        return longest

    async with viewing(site) as viewer:
        queries = [query for _, query in VIEWS.values()]
        tasks = [asyncio.create_task(watch(queries[n % len(queries)])) for n in range(VIEWERS)]
        longest = await keep_changing(5)
        before = time.process_time()
        longest = max(longest, await keep_changing(WATCHED_SECONDS))
        share = (time.process_time() - before) / WATCHED_SECONDS
        for task in tasks:
            task.cancel()
    return share, longest


def measure():
    site = large_site()
    for place, (what, view) in enumerate(VIEWS.items()):
        taken = median(asyncio.run(first_view(site, *view)) for _ in range(3))
        yield Row(f"web, {NODES:,} nodes, {JOBS:,} jobs: {what}" if not place else f"the same: {what}", taken, "ms")
    share, longest = asyncio.run(watched(site))
    yield Row(f"{VIEWERS} viewers of those, while the state keeps changing", 100 * share, "% of a core")
    yield Row("the longest that they held up another read", 1000 * longest, "ms")
