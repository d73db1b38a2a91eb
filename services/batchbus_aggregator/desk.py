"""Answers each verb that the aggregator serves."""

import asyncio
import secrets
import time
from contextlib import suppress

from batchbus import api, limits
from batchbus.endpoint import Caller, Handler
from batchbus.refusal import Code, Refused
from batchbus_aggregator.accounting import usage
from batchbus_aggregator.explaining import explain
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.lml import raw_lml
from batchbus_aggregator.pages import history_page, job_page, node_page, reservation_page
from batchbus_aggregator.views import JobViews, status_view
from batchbus_aggregator.waits import wait_for
from batchbus_aggregator.watching import cursor_at, events_after

_ESTIMATE_SECONDS = 5
_SNAPSHOT_SECONDS = 60
_MOST_SNAPSHOTS = 8
# A character is at most four bytes, escaped or not.
_LML_PAGE = (limits.REPLY_BYTES - 1024) // 4


class Desk:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._own_lml = f"lml.{secrets.token_hex(8)}"
        self._snapshots: dict[str, str] = {}
        self._looking_ahead = asyncio.Semaphore(4)  # Each has a copy of the state.

    def handlers(self) -> dict[str, Handler]:
        return {
            "jobs": (api.JobQuery, self._jobs),
            "wait": (api.Wait, self._wait),
            "watch": (api.Watch, self._watch),
            "usage": (api.UsageQuery, self._usage),
            "history": (api.HistoryQuery, self._history),
            "explain": (api.Explain, self._explain),
            "nodes": (api.NodeQuery, self._nodes),
            "reservations": (api.ReservationQuery, self._reservations),
            "status": (api.Message, self._status),
            "site": (api.SiteQuery, self._site),
            "lml": (api.LmlQuery, self._lml),
            self._own_lml: (api.LmlQuery, self._lml),
        }

    async def _jobs(self, caller: Caller, query: api.JobQuery) -> object:
        picture = await self._follower.current()
        return job_page(picture, query, JobViews(picture, caller.name, caller.manages(picture.state.catalog)))

    async def _nodes(self, caller: Caller, query: api.NodeQuery) -> object:
        return node_page(await self._follower.current(), query)

    async def _reservations(self, caller: Caller, query: api.ReservationQuery) -> object:
        return reservation_page(await self._follower.current(), query)

    async def _status(self, caller: Caller, query: api.Message) -> api.Status:
        await self._follower.ask_services()
        return status_view(await self._follower.current(), self._follower.roster.views())

    async def _site(self, caller: Caller, query: api.SiteQuery) -> api.SiteView:
        picture = await self._follower.current()
        version = picture.state.catalog.version if query.version is None else query.version
        history, site = [s.entry for s in picture.sites], {s.entry.version: s for s in picture.sites}.get(version)
        if version and not site:
            kept = f"it keeps {history[0].version} to {history[-1].version}" if history else "none has been applied"
            raise Refused(Code.BAD_VALUE, f"the site has no version {version}", kept)
        return api.SiteView(version, site.source if site else "", site.condor_config if site else None, history)

    async def _usage(self, caller: Caller, query: api.UsageQuery) -> api.Usage:
        return await usage(await self._follower.current(), query)

    async def _history(self, caller: Caller, query: api.HistoryQuery) -> object:
        return history_page(await self._follower.current(), query)

    async def _watch(self, caller: Caller, watch: api.Watch) -> api.Watched:
        asked, picture = time.time(), await self._follower.current()
        watched = events_after(picture, caller.name, watch.after or cursor_at(picture, asked - watch.ago))
        with suppress(TimeoutError):
            async with asyncio.timeout(watch.timeout):
                while not watched.events:
                    await self._follower.change_of(caller.name)
                    watched = events_after(picture, caller.name, watched.next)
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

    async def _lml(self, caller: Caller, query: api.LmlQuery) -> api.LmlPage:
        """The pages of one document come from one snapshot, which this replica keeps for a while."""
        name = query.snapshot or secrets.token_hex(8)
        text = self._snapshots.get(name) if query.snapshot else raw_lml(await self._follower.current())
        if text is None:
            raise Refused(Code.STALE, "that LML snapshot has expired", "start again from the first page")
        end = query.offset + _LML_PAGE
        if end < len(text) and not query.snapshot:
            self._snapshots[name] = text
            asyncio.get_running_loop().call_later(_SNAPSHOT_SECONDS, self._snapshots.pop, name, None)
            if len(self._snapshots) > _MOST_SNAPSHOTS:
                del self._snapshots[next(iter(self._snapshots))]
        more = api.LmlQuery(snapshot=name, offset=end) if end < len(text) else None
        return api.LmlPage(text[query.offset : end], self._own_lml, more)
