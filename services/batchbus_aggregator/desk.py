"""Answers each verb that the aggregator serves."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from itertools import islice

from batchbus import api, limits
from batchbus.catalog import Catalog
from batchbus.endpoint import Caller, Handler
from batchbus.ids import WHOLE
from batchbus.jobs import Job
from batchbus.refusal import Code, Refused
from batchbus_aggregator.explaining import explain
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.lml import raw_lml
from batchbus_aggregator.pages import job_page, node_page, reservation_page
from batchbus_aggregator.picture import Picture, member_of
from batchbus_aggregator.views import JobViews, status_view

_MOST_FAILURES_LISTED = 100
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
        return status_view(await self._follower.current())

    async def _site(self, caller: Caller, query: api.SiteQuery) -> api.SiteView:
        picture = await self._follower.current()
        version = picture.state.catalog.version if query.version is None else query.version
        if not 0 <= version <= len(picture.sites):
            raise Refused(Code.BAD_VALUE, f"the site has no version {version}", f"the latest is {len(picture.sites)}")
        catalog = picture.sites[version - 1][1] if version else Catalog()
        return api.SiteView(
            version, catalog.source, catalog.condor_config, [entry for entry, _ in picture.sites[-1000:]]
        )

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
        picture = await self._follower.current()
        through = picture.last_id if wait.through is None else wait.through
        if wait.ids is None:
            keys = [(job.id, WHOLE) for job in _owned(picture, caller.name, through, finished=False)]
        else:
            keys = list(islice(_keys(picture, wait.ids), limits.IDS_PER_REQUEST + 1))
            limits.check("the wait", len(keys), limits.IDS_PER_REQUEST, "or more jobs", "wait for the whole array")
        try:
            async with asyncio.timeout(wait.timeout):
                for number, index in keys:
                    while not _find(picture, number, index).outcome:
                        await self._follower.change_of(number)
        except TimeoutError:
            return api.Waited(False, through)
        jobs = (
            list(_owned(picture, caller.name, through, True))
            if wait.ids is None
            else [_find(picture, *k) for k in keys]
        )
        failed = [job for job in jobs if job.outcome and not job.outcome.succeeded]
        listed = failed[:_MOST_FAILURES_LISTED] if wait.ids is None else jobs
        return api.Waited(
            True, through, len(jobs) - len(failed), len(failed), list(map(JobViews(picture).view, listed))
        )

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


def _owned(picture: Picture, user: str, through: int, finished: bool) -> Iterator[Job]:
    return (job for job in picture.jobs_from(1, finished) if job.id <= through and job.origin.user == user)


def _keys(picture: Picture, ids: list[str]) -> Iterator[tuple[int, int]]:
    for job, indices in map(picture.named, ids):
        yield from ((job.id, i) for i in indices if i in job.members.every) if job.members and indices else [job.key]


def _find(picture: Picture, number: int, index: int) -> Job:
    job = picture.job(number)
    assert job
    return job if index == WHOLE else member_of(job, index)
