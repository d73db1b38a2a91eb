"""Each panel that someone looks at, worked out and encoded once for all who do."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

import msgspec
from msgspec import Struct

from batchbus.refusal import Refused
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.web.cpu_budget import CpuBudget
from batchbus_aggregator.web.forecast import Forecast
from batchbus_aggregator.web.panels import job, jobs, nodes, quotas, summary, timeline, utilisation
from batchbus_aggregator.web.panels.reading import Reading
from batchbus_aggregator.web.query import Query
from batchbus_aggregator.web.subscribers import Subscribers
from batchbus_aggregator.web.ticks import Current, changes

_STALE_SECONDS = 10


class Panel(Struct, frozen=True):
    name: str
    build: Callable[[Reading], Awaitable[object]]
    parameters: tuple[str, ...] = ()  # Viewers who differ only in the others share it.
    estimates: bool = False
    rest: float = 0.25  # The least time between updates.


_SUMMARY = Panel("summary", summary.summary)
_FILTERS = ("q", "user", "queue", "page")
_PANELS = {
    "overview": [
        Panel("nodes", nodes.node_map, rest=0.75),
        Panel("utilisation", utilisation.utilisation, ("resource", "span"), rest=5),
        Panel("next", jobs.next_jobs, ("user",), estimates=True),
    ],
    "jobs": [Panel("jobs", jobs.job_list, (*_FILTERS, "state", "sort"), estimates=True)],
    "timeline": [Panel("timeline", timeline.timeline, _FILTERS)],
    "quotas": [Panel("quotas", quotas.quotas, ("q", "page"))],
    "job": [Panel("job", job.job_page, ("id", "page"), estimates=True)],
    "node": [Panel("node", nodes.node_page, ("id", "page"))],
}


def event(name: str, data: object) -> bytes:
    """JSON has no bare line ends, so no user's text can end the event early."""
    return b"event: %s\ndata: %s\n\n" % (name.encode(), msgspec.json.encode(data))


class Feed:
    def __init__(self, work: Callable[["Feed"], Awaitable[None]], on_empty: Callable[[], object]) -> None:
        self.latest = b""
        self.viewers: set[asyncio.Event] = set()

        async def keep_fresh() -> None:
            await work(self)

        self.subscribers = Subscribers(keep_fresh, on_empty)

    def publish(self, latest: bytes) -> None:
        if latest != self.latest:
            self.latest = latest
            for viewer in self.viewers:
                viewer.set()


class Feeds:
    def __init__(self, current: Current) -> None:
        self._budget = CpuBudget()
        # Or one long sum over history would stop every other panel until it was paid for.
        self._history_budget = CpuBudget()
        self._current = current
        self._forecast = Forecast(current, self._budget)
        self._feeds: dict[tuple[Panel, Query], Feed] = {}

    @contextmanager
    def following(self, query: Query, news: asyncio.Event) -> Iterator[list[Feed]]:
        """`news` is set when one of the view's feeds changes."""
        with ExitStack() as stack:
            feeds = [self._feed(panel, query) for panel in (_SUMMARY, *_PANELS[query.view])]
            for feed in feeds:
                stack.enter_context(feed.subscribers.joined())
                feed.viewers.add(news)
                stack.callback(feed.viewers.discard, news)
            yield feeds

    def _feed(self, panel: Panel, asked: Query) -> Feed:
        query = Query(**{name: getattr(asked, name) for name in panel.parameters})
        if (key := (panel, query)) not in self._feeds:
            self._feeds[key] = Feed(lambda feed: self._keep_fresh(feed, panel, query), lambda: self._feeds.pop(key))
        return self._feeds[key]

    async def _keep_fresh(self, feed: Feed, panel: Panel, query: Query) -> None:
        # Starts lie behind finished jobs, so their lists need no look ahead.
        estimates = panel.estimates and query.state not in jobs.OVER
        with ExitStack() as stack:
            if estimates:
                stack.enter_context(self._forecast.subscribers.joined())
            async for model in changes(self._current, _STALE_SECONDS, lambda: estimates and self._forecast.version):
                feed.publish(await self._built(panel, model, query, urgent=not feed.latest))
                await asyncio.sleep(panel.rest)

    async def _built(self, panel: Panel, model: ReadModel, query: Query, urgent: bool) -> bytes:
        async with self._budget.stint(urgent) as stint:
            try:
                reading = Reading(model, query, stint, self._forecast, self._history_budget)
                return event(panel.name, await panel.build(reading))
            except Refused as refused:
                return event(panel.name, {"error": str(refused)})
            except Exception as error:
                model.on_fault("view", f"the web page lacks its panel {panel.name}", error)
                return event(panel.name, {"error": "This could not be worked out. The aggregator's log says why."})
