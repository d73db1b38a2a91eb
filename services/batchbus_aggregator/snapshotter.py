"""Keeps the store in step with the live jobs: takes snapshots, and trims the streams behind the older of two."""

import asyncio
import random
import time

import msgspec
import structlog

from batchbus.bus.connection import Bus, JetStreamError, NoReply
from batchbus.bus.jetstream import call, slowest_reader
from batchbus.bus.snapshots import (
    Snapshot,
    Stored,
    drop_snapshot,
    encode_snapshot,
    fetch_snapshot,
    has_rotted,
    leave_rot_behind,
    list_snapshots,
    store_snapshot,
)
from batchbus.refusal import Refused
from batchbus.state.image import StateImage
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.history_stream import expire_history, publish_history

log = structlog.get_logger()
_LOOK_SECONDS = 0.5
_LONGEST_SECONDS = 3600
_AFTER_A_FAULT_SECONDS = 30
# A snapshot costs about as much for each thing in it as the replay of one event, and is taken this many times rarer.
_EVENTS_FOR_EACH = 4


class Snapshotter:
    """Any replica may do it, and two that do at once do no harm."""

    def __init__(self, bus: Bus, follower: Follower, position: int, least_events: int) -> None:
        self._bus = bus
        self._follower = follower
        self._position = position  # Of the newest snapshot that we know to be whole.
        self._least = least_events

    async def run(self) -> None:
        follower, work, last, dither = self._follower, 0, time.monotonic(), random.uniform(1, 1.25)
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            state = follower.model.state
            size = len(state.jobs) + len(state.running) + len(state.nodes) + len(follower.ledger)
            size += len(state.calendar.live)
            little = follower.work - work < dither * max(self._least, _EVENTS_FOR_EACH * size)
            if little and time.monotonic() - last < dither * _LONGEST_SECONDS:
                continue
            try:
                done = follower.work
                await self._compact()
                work, last = done, time.monotonic()
            except (NoReply, JetStreamError, Refused) as error:
                log.warning("cannot take a snapshot now", error=str(error))
                await asyncio.sleep(2)
            except Exception as error:
                follower.model.on_fault("snapshot", "no snapshot was taken, so the streams grow", error)
                await asyncio.sleep(_AFTER_A_FAULT_SECONDS)

    async def _compact(self) -> None:
        model = self._follower.model
        newest = max((stored.at.decided for stored in await self._newest(1)), default=0)
        # One that another replica has taken since will do.
        if newest <= self._position and newest < model.position and not model.flawed:
            await self._take(newest)
        kept = await self._newest(2)
        self._position = kept[0].at.decided if kept else 0
        if len(kept) == 2:
            for name, position in kept[1].at.by_stream().items():
                slowest = await slowest_reader(self._bus, name)
                # Without a number, all would go.
                if (through := position if slowest is None else min(position, slowest)) > 0:
                    await call(self._bus, f"STREAM.PURGE.{name}", seq=through + 1)
            for stored in await list_snapshots(self._bus):
                if stored not in kept and stored.at < kept[0].at:
                    await drop_snapshot(self._bus, stored)

    async def _take(self, previous: int) -> None:
        follower, model, began = self._follower, self._follower.model, time.monotonic()
        at, image = follower.positions, msgspec.msgpack.encode(StateImage.of(model.state))
        snapshot = Snapshot(model.state.written_format, at, image, follower.ledger.image(began), model.views_image())
        expired_before = model.archive.expired_before
        # The streams are trimmed behind it, so one that cannot be read back would lose them.
        await asyncio.to_thread(_read_back, snapshot)
        await publish_history(self._bus, model.archive, previous, at.decided, snapshot.format)
        data = await asyncio.to_thread(encode_snapshot, snapshot)
        await store_snapshot(self._bus, at, data)
        log.info("snapshot stored", position=at.decided, bytes=len(data), seconds=round(time.monotonic() - began, 3))
        # No further than the snapshot says, from which a new replica learns how far history goes back.
        await expire_history(self._bus, expired_before)

    async def _newest(self, count: int) -> list[Stored]:
        """Of those that have been read back whole, and no two at one position."""
        found: list[Stored] = []
        for stored in await list_snapshots(self._bus):
            wanted = len(found) < count and not (found and found[-1].at == stored.at)
            if not wanted:
                continue
            if stored.at.decided and await fetch_snapshot(self._bus, stored):
                found.append(stored)
            elif await has_rotted(self._bus, stored):
                log.warning("a snapshot is damaged; storing the others again", position=stored.at.decided)
                await leave_rot_behind(self._bus)
        return found


def _read_back(snapshot: Snapshot) -> None:
    msgspec.msgpack.decode(snapshot.state_image, type=StateImage)
