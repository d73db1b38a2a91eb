"""Fills a store from a backup, so that nothing that may have happened since can happen again unasked."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from batchbus.bus import catalog_kv
from batchbus.bus.connection import Bus
from batchbus.bus.event_log import Batch, Stream, as_message, store_at
from batchbus.bus.jetstream import call, create_stream, exists, persistently
from batchbus.bus.snapshots import Snapshot, decode_snapshot, store_snapshot
from batchbus.messages.events import Command, Decision, Founded, Restored, Submitted
from batchbus.messages.subjects import ADMITTED, DECIDED, HISTORY, PLANNED, RESTORING, SNAPSHOTS
from batchbus.model.job import SystemHold
from batchbus.refusal import Code, Refused
from batchbus.scheduling.transaction import system_hold
from batchbus.service.runtime import first_of
from batchbus_admin.backup.copying import Head, items_in

_STREAMS = (DECIDED, PLANNED, ADMITTED, HISTORY, SNAPSHOTS)
_JOBS_SKIPPED, _RESERVATIONS_SKIPPED = 1_000_000, 1000


class Result(Struct):
    unfinished: int
    next_job: int


class _Contents:
    """A backup, folded. Nothing is stored until this has worked."""

    def __init__(self, bus: Bus, path: Path, head: Head) -> None:
        self.snapshot = b"".join(item.data for item in items_in(path) if item.stream == SNAPSHOTS)
        self.state = (decode_snapshot(self.snapshot) if self.snapshot else Snapshot()).state()
        self.last_decided: Batch[Decision] = Batch(0, [], head.at.admitted, head.at.planned)
        self.planned_from = head.at.admitted  # How much of ADMITTED is in PLANNED.
        self.undecided: dict[int, int] = {}  # The first and the last number of each submit that DECIDED lacks.
        self.decided: Stream[Decision] = Stream(bus, DECIDED, Decision, self._on_decided, head.at.decided)
        planned: Stream[Command] = Stream(bus, PLANNED, Command, self._on_commands, head.at.planned)
        admitted: Stream[Command] = Stream(bus, ADMITTED, Command, self._on_commands, head.at.admitted)
        readers: dict[str, Stream[Any]] = {DECIDED: self.decided, PLANNED: planned, ADMITTED: admitted}
        for item in items_in(path):
            if reader := readers.get(item.stream):
                reader.read(reader.position + 1, item.data)

    def _on_decided(self, batch: Batch[Decision]) -> None:
        self.last_decided = batch
        for event in batch.events:
            self.state.apply(event, batch.time)

    def _on_commands(self, batch: Batch[Command]) -> None:
        self.planned_from = max(self.planned_from, batch.admitted)
        for command in batch.events:
            if isinstance(command, Submitted) and command.first > self.state.last_id:
                self.undecided[command.first] = command.first + len(command.bundle.entries) - 1


async def restore_backup(bus: Bus, path: Path, head: Head, hold: bool, replace: bool = False) -> Result:
    """No service starts while the stream RESTORING exists, so one that is cut short is never taken for whole."""
    present = [name for name in (*_STREAMS, catalog_kv.STREAM) if await exists(bus, name)]
    if present and not replace and not await exists(bus, RESTORING):
        fix = "restore into a new one: set BATCHBUS_DIR, or start its NATS servers without the services"
        raise Refused(Code.WRONG_STATE, "this cluster already has a store", fix)
    contents = _Contents(bus, path, head)
    await create_stream(bus, RESTORING)
    for name in present:
        await persistently(partial(call, bus, f"STREAM.DELETE.{name}"))
    await _fill(bus, path, head, contents)
    result = await _found_anew(contents, hold)
    await persistently(lambda: call(bus, f"STREAM.DELETE.{RESTORING}"))
    return result


async def _fill(bus: Bus, path: Path, head: Head, contents: _Contents) -> None:
    async def store(name: str, data: bytes) -> None:
        ends[name] += 1
        await persistently(partial(store_at, bus, name, ends[name], data))

    ends = dict.fromkeys(_STREAMS, 0) | head.at.by_stream()
    for name, end in ends.items():
        await create_stream(bus, name)
        if end:  # This moves an empty stream's numbers on.
            await persistently(partial(call, bus, f"STREAM.PURGE.{name}", seq=end + 1))
    for item in items_in(path):
        if item.stream != SNAPSHOTS:
            await store(item.stream, item.data)
    # A damaged stream may end before what the next one has read of it. Empty batches keep the positions in step.
    admitted = max(contents.planned_from, contents.last_decided.admitted)
    while ends[PLANNED] < contents.last_decided.planned:
        await store(PLANNED, as_message(Batch(0, [], admitted)))
    while ends[ADMITTED] < admitted:
        await store(ADMITTED, as_message(Batch(0, [])))
    await persistently(lambda: store_snapshot(bus, head.at, contents.snapshot))


async def _found_anew(contents: _Contents, hold: bool) -> Result:
    """The negotiator holds the jobs that were acknowledged and had not reached DECIDED, as they come to it."""
    state, last, now = contents.state, contents.last_decided, time.time()
    earlier = state.restored or Restored(0, 0, 0, False)
    next_job = _well_beyond(max(state.last_id, earlier.next_job, *contents.undecided.values()), _JOBS_SKIPPED)
    next_reservation = _well_beyond(max(state.calendar.last_id, earlier.next_reservation), _RESERVATIONS_SKIPPED)
    decisions: list[Decision] = [Founded(restored=Restored(now, next_job, next_reservation, hold))]
    if hold:
        decisions += [system_hold(job, SystemHold("restore")) for job in state.jobs.values()]
    undecided = sum(highest - first + 1 for first, highest in contents.undecided.items())
    result = Result(len(state.jobs) + undecided, next_job)
    batch = Batch(now, decisions, last.admitted, last.planned)
    await first_of(contents.decided.follow(), contents.decided.append(batch, state.written_format))
    return result


def _well_beyond(highest: int, skipped: int) -> int:
    """A round number that is ahead by at least `skipped`."""
    return (math.ceil(highest / skipped) + 1) * skipped + 1
