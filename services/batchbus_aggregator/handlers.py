"""Answers each verb that the aggregator serves."""

import asyncio
import time
from contextlib import suppress

from batchbus import api
from batchbus.bus.connection import Bus
from batchbus.refusal import Code, Refused
from batchbus.service.rpc import Caller, Handler
from batchbus_aggregator.accounting import usage
from batchbus_aggregator.explaining import explain
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.health import HealthWatch
from batchbus_aggregator.listing import Listing
from batchbus_aggregator.lml.handlers import LmlHandlers
from batchbus_aggregator.log_sources import LogSources
from batchbus_aggregator.pages import history_page, job_page, node_page, reservation_page
from batchbus_aggregator.views import JobViews, status_view
from batchbus_aggregator.waits import wait_for
from batchbus_aggregator.watching import cursor_at, events_after

_ESTIMATE_SECONDS = 5
_STATUS_SECONDS = 2


class Handlers:
    def __init__(self, bus: Bus, follower: Follower, health: HealthWatch, web_url: str) -> None:
        self._bus = bus
        self._health = health
        self._follower = follower
        self._web_url = web_url
        self._listing = Listing(follower)
        self._looking_ahead = asyncio.Semaphore(4)  # Each has a copy of the state.

    def handlers(self) -> dict[str, Handler]:
        return {
            "jobs": self._jobs,
            "table": lambda _, query: self._listing.page(query),
            "wait": self._wait,
            "watch": self._watch,
            "usage": self._usage,
            "history": self._history,
            "explain": self._explain,
            "nodes": self._nodes,
            "reservations": self._reservations,
            "status": self._status,
            "site": self._site,
            "web": self._web,
            "logs": LogSources(self._bus, self._follower).find,
            **LmlHandlers(self._follower).handlers(),
        }

    async def _jobs(self, caller: Caller, query: api.JobQuery) -> object:
        model = await self._follower.current()
        query.users = [caller.name] if query.mine else query.users
        return job_page(model, query, JobViews(model, caller.name, caller.manages(model.state.catalog)))

    async def _nodes(self, caller: Caller, query: api.NodeQuery) -> object:
        return node_page(await self._follower.current(), query)

    async def _reservations(self, caller: Caller, query: api.ReservationQuery) -> object:
        return reservation_page(await self._follower.current(), query)

    async def _status(self, caller: Caller, query: api.Message) -> api.Status:
        """It must answer when the streams do not, which is when it is most wanted."""
        follower = self._follower
        await follower.ask_services()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STATUS_SECONDS):
                await follower.current()
        return status_view(follower.model, follower.replica_set.views(), self._health.current())

    async def _site(self, caller: Caller, query: api.SiteQuery) -> api.SiteView:
        model = await self._follower.current()
        version = model.state.catalog.version if query.version is None else query.version
        history, site = [s.entry for s in model.sites], {s.entry.version: s for s in model.sites}.get(version)
        if version and not site:
            kept = f"it keeps {history[0].version} to {history[-1].version}" if history else "none has been applied"
            raise Refused(Code.BAD_VALUE, f"the site has no version {version}", kept)
        return api.SiteView(version, site.source if site else "", site.condor_config if site else None, history)

    async def _usage(self, caller: Caller, query: api.UsageQuery) -> api.Usage:
        return await usage(await self._follower.current(), query)

    async def _history(self, caller: Caller, query: api.HistoryQuery) -> object:
        return history_page(await self._follower.current(), query)

    async def _watch(self, caller: Caller, watch: api.Watch) -> api.Watched:
        asked, model = self._follower.clock.now(), await self._follower.current()
        watched = events_after(model, caller.name, watch.after or cursor_at(model, asked - watch.ago))
        with suppress(TimeoutError):
            async with asyncio.timeout(watch.timeout):
                while not watched.events:
                    await self._follower.change_of(caller.name)
                    watched = events_after(model, caller.name, watched.next)
        return watched

    async def _explain(self, caller: Caller, query: api.Explain) -> api.Explanation:
        """Looking ahead can take seconds, so it is done a step at a time, between other reads."""
        async with self._looking_ahead:
            explanation, steps = explain(await self._follower.current(), query.id)
            deadline = time.monotonic() + _ESTIMATE_SECONDS
            for _ in steps:
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(0)
        return explanation

    async def _wait(self, caller: Caller, wait: api.Wait) -> api.Waited:
        return await wait_for(self._follower, caller.name, wait)

    async def _web(self, caller: Caller, query: api.Message) -> api.WebPage:
        """The page shows nothing that its caller could not ask for."""
        return api.WebPage(self._web_url)
