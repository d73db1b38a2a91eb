"""qstat's plain table of every live job, kept ready in compressed blocks: it is what pollers ask for most."""

import asyncio
import math
import time
import zlib
from collections.abc import Iterable

from msgspec import Struct

from batchbus import api, limits
from batchbus.model.job import Job
from batchbus.pbs.qstat_row import plain_row
from batchbus.units import format_duration
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews

_BLOCK_BITS = 9
_CPU_TIME_SECONDS = 10  # How old a running job's figure may be.
_UNUSED_SECONDS = 60
# After bringing the table up to date, it rests for this many times as long. Those who ask meanwhile share the next.
_REST = 9


class _Block(Struct):
    rows: dict[int, str] = {}
    data: bytes = b""


class Listing:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._blocks: dict[int, _Block] = {}
        self._changed: set[int] | None = None  # None while nobody asks.
        self._timed: dict[int, float] = {}  # When the rows that change by themselves are due.
        self._catalog = follower.model.state.catalog
        self._lock = asyncio.Lock()
        self._updates = 0
        self._rested = 0.0
        self._unused: asyncio.TimerHandle | None = None
        follower.model.listeners.append(self._note)

    async def page(self, query: api.TableQuery) -> api.TablePage:
        model = await self._follower.current()
        needed = self._updates + 1
        async with self._lock:
            if self._updates < needed:
                await asyncio.sleep(min(self._rested - time.monotonic(), 1))
                began = time.thread_time()
                self._update(model)
                self._updates, self._rested = needed, time.monotonic() + _REST * (time.thread_time() - began)
        blocks, room = list[bytes](), limits.REPLY_BYTES * 3 // 4 - 1024
        for number in sorted(self._blocks):
            if query.after is None or number > query.after[0]:
                if (room := room - len(data := self._blocks[number].data) - 4) < 0:
                    return api.TablePage(blocks, (number - 1, 0))
                blocks.append(data)
        return api.TablePage(blocks, None)

    def _note(self, job: Job) -> None:
        if self._changed is not None:
            self._changed.add(job.id)

    def _forget(self) -> None:
        self._blocks, self._timed, self._changed = {}, {}, None

    def _update(self, model: ReadModel) -> None:
        model.now, state = self._follower.clock.now(), model.state
        if self._unused:
            self._unused.cancel()
        self._unused = asyncio.get_running_loop().call_later(_UNUSED_SECONDS, self._forget)
        if self._changed is None or self._catalog is not state.catalog:
            self._forget()
            self._catalog, numbers = state.catalog, set(state.jobs)
        else:
            numbers = self._changed | {number for number, due in self._timed.items() if due <= model.now}
        self._changed = set()
        for key in self._rewrite(model, numbers | model.undecided.keys()):
            if rows := self._blocks[key].rows:
                self._blocks[key].data = zlib.compress("".join(map(rows.__getitem__, sorted(rows))).encode(), 1)
            else:
                del self._blocks[key]

    def _rewrite(self, model: ReadModel, numbers: Iterable[int]) -> set[int]:
        """Gives the blocks that changed."""
        views, server, now, touched = JobViews(model), model.state.catalog.name, model.now, set()
        for number in numbers:
            key = number >> _BLOCK_BITS
            rows = (self._blocks.get(key) or self._blocks.setdefault(key, _Block())).rows
            old, row, due = rows.pop(number, None), None, math.inf
            if job := model.state.jobs.get(number) or model.undecided.get(number):
                used, letter = "0" if (cput := views.cput(job)) is None else format_duration(cput), views.letter(job)
                rows[number] = row = plain_row(
                    job.name_on(server), job.spec.name, job.origin.user, used, letter, job.request.queue
                )
                due = now + _CPU_TIME_SECONDS if job.run else job.spec.start_after if letter == "W" else due
            self._timed.pop(number, None)
            if due < math.inf:
                self._timed[number] = due
            if row != old or not rows:
                touched.add(key)
        return touched
