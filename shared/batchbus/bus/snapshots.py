"""Snapshots of the state, which let a service start without the streams' beginnings."""

import hashlib
import zlib
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec import Struct

from batchbus.bus.connection import Bus, Message
from batchbus.bus.jetstream import call, exists, hole, persistently, read_stored, stream_info
from batchbus.messages import subjects
from batchbus.messages.formats import OLDEST_WRITTEN, BrokenStore, LostData, check_head
from batchbus.messages.subjects import ADMITTED, DECIDED, PLANNED, RESTORING, SNAPSHOTS
from batchbus.state.cluster import State
from batchbus.state.idempotency import Ledger
from batchbus.state.image import StateImage

log = structlog.get_logger()
_PART_BYTES = 2 << 20
_SERVER_FILE_BYTES = 8 << 20


class Positions(Struct, frozen=True, order=True, array_like=True):
    """How much of each stream a snapshot stands for."""

    decided: int = 0
    admitted: int = 0
    planned: int = 0

    def by_stream(self) -> dict[str, int]:
        return {DECIDED: self.decided, PLANNED: self.planned, ADMITTED: self.admitted}


class Snapshot(Struct, array_like=True):
    """Each service decodes only the parts that it needs. The empty one is the start of time."""

    format: int = OLDEST_WRITTEN
    at: Positions = Positions()
    state_image: bytes = b""
    receipts: bytes = b""
    views: bytes = b""  # The aggregator's own.

    def state(self) -> State:
        return msgspec.msgpack.decode(self.state_image, type=StateImage).state() if self.state_image else State()

    def ledger(self, last_id: int, now: float) -> Ledger:
        return Ledger(last_id, self.receipts, now)


class Stored(Struct, frozen=True, order=True):
    """A snapshot's name, which is the end of its messages' subject."""

    at: Positions
    digest: str

    @property
    def subject(self) -> str:
        return ".".join(map(str, (subjects.stream(SNAPSHOTS), *msgspec.structs.astuple(self.at), self.digest)))


async def list_snapshots(bus: Bus) -> list[Stored]:
    """The newest first. Some may be unfinished or damaged."""
    if not await exists(bus, SNAPSHOTS):
        return []
    found = await persistently(lambda: stream_info(bus, SNAPSHOTS, subjects_filter=">"))
    names = (subject.split(".")[-4:] for subject in found.state.subjects)
    return sorted((Stored(Positions(*map(int, name[:3])), name[3]) for name in names), reverse=True)


async def fetch_snapshot(bus: Bus, stored: Stored) -> bytes | None:
    """None unless it is whole."""
    # A part that was sent again is there twice.
    parts: dict[bytes, bytes] = {}

    def take(_: int, message: Message) -> None:
        parts[bytes(message.data[:4])] = message.data[4:]

    with suppress(LostData):
        await read_stored(bus, SNAPSHOTS, take, only=stored.subject)
    data = b"".join(parts[number] for number in sorted(parts))
    return data if hashlib.sha256(data).hexdigest() == stored.digest else None


async def has_rotted(bus: Bus, stored: Stored) -> bool:
    """Whether the server has parts of it that it cannot read. One that is only unfinished has none."""
    counted = (await stream_info(bus, SNAPSHOTS, subjects_filter=stored.subject)).state.subjects.get(stored.subject, 0)
    read: list[int] = []
    with suppress(LostData):
        await read_stored(bus, SNAPSHOTS, lambda sequence, _: read.append(sequence), only=stored.subject)
    return len(read) < counted


async def leave_rot_behind(bus: Bus) -> None:
    """Moves the whole snapshots to a new file of the server's, and has it delete the old ones.

    After a crash, the server cuts a file off at its first bad message, and every later snapshot in it would be lost.
    """
    await store_snapshot(bus, Positions(), bytes(_SERVER_FILE_BYTES))
    end = (await stream_info(bus, SNAPSHOTS)).state.last_seq
    for stored in await list_snapshots(bus):
        if stored.at.decided and (data := await fetch_snapshot(bus, stored)):
            await store_snapshot(bus, stored.at, data)
    await call(bus, f"STREAM.PURGE.{SNAPSHOTS}", seq=end + 1)


async def store_snapshot(bus: Bus, at: Positions, data: bytes) -> None:
    subject = Stored(at, hashlib.sha256(data).hexdigest()).subject
    for number, start in enumerate(range(0, len(data), _PART_BYTES)):
        await bus.jetstream(subject, number.to_bytes(4) + data[start : start + _PART_BYTES])


async def drop_snapshot(bus: Bus, stored: Stored) -> None:
    await call(bus, f"STREAM.PURGE.{SNAPSHOTS}", filter=stored.subject)


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(snapshot), 1)


def decode_snapshot(data: bytes) -> Snapshot:
    check_head("the snapshot", plain := zlib.decompress(data))
    return msgspec.msgpack.decode(plain, type=Snapshot)


async def newest_whole(bus: Bus, listed: list[Stored]) -> Snapshot:
    for stored in listed:
        with suppress(zlib.error, msgspec.DecodeError):
            if data := await fetch_snapshot(bus, stored):
                return decode_snapshot(data)
        log.warning("a snapshot is damaged or unfinished; trying an older one", position=stored.at.decided)
    return Snapshot()


async def starting_point(bus: Bus) -> Snapshot:
    """The newest snapshot that is whole, and that the streams go on from."""
    if await exists(bus, RESTORING):
        raise BrokenStore("a restore into this store has not finished: run batchbus restore again")
    while True:
        listed = await list_snapshots(bus)
        snapshot = await newest_whole(bus, listed)
        if (gap := await _gap_after(bus, snapshot.at)) is None:
            return snapshot
        # It may have been trimmed away while we read.
        if listed == await list_snapshots(bus):
            raise LostData(gap)


async def _gap_after(bus: Bus, at: Positions) -> str | None:
    for name, position in at.by_stream().items():
        if await exists(bus, name):
            first = (await persistently(partial(stream_info, bus, name))).state.first_seq
            if first > position + 1:
                return f"{hole(name, position + 1, first - 1)}, and no snapshot that is whole covers it"
        elif position:
            return f"stream {name} is missing"
    return None
