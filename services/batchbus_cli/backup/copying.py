"""A cluster's store as one file: gzip around a head and the streams' messages, each as a length and msgpack."""

import gzip
import io
import time
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from batchbus import bucket, limits
from batchbus.bus import Bus, Message
from batchbus.events import Decision, Founded, Held
from batchbus.formats import FORMAT, BrokenStore, check_head
from batchbus.jetstream import call, create_stream, exists, persistently, read_stored
from batchbus.refusal import Code, Refused
from batchbus.runtime import first_of
from batchbus.snapshots import Positions, Snapshot, decode_snapshot, encode_snapshot, starting_point, store_snapshot
from batchbus.streams import Batch, FellBehind, Stream, store_at
from batchbus.subjects import ADMITTED, DECIDED, HISTORY, PLANNED, RESTORING, SNAPSHOTS

_MAGIC = b"batchbus backup\n"
_STREAMS = (DECIDED, PLANNED, ADMITTED, HISTORY, SNAPSHOTS)


class Head(Struct, array_like=True):
    format: int
    time: float
    at: Positions


class _Item(Struct, array_like=True):
    """A message, or a piece of the snapshot."""

    stream: str
    data: bytes


async def write_backup(bus: Bus, file: io.BufferedIOBase) -> Head:
    """Each stream is read before the one that feeds it, so the copy never has an effect without its cause."""
    while True:
        file.seek(0)
        file.truncate()
        try:
            with gzip.GzipFile("", "wb", 1, file) as packed:
                return await _copy(bus, packed)
        except FellBehind:
            continue


async def _copy(bus: Bus, file: gzip.GzipFile) -> Head:
    def put(item: Struct) -> None:
        data = msgspec.msgpack.encode(item)
        file.write(len(data).to_bytes(4) + data)

    def take(name: str, sequence: int, message: Message) -> None:
        if name in ends and sequence != ends[name] + 1:
            raise (
                FellBehind if ends[name] == start[name] else BrokenStore(f"stream {name} has a hole at {sequence - 1}")
            )
        put(_Item(name, bytes(message.data)))
        if name in ends:
            ends[name] = sequence

    snapshot = await starting_point(bus)
    head, start, ends = Head(FORMAT, time.time(), snapshot.at), snapshot.at.by_stream(), snapshot.at.by_stream()
    file.write(_MAGIC)
    put(head)
    for name in (DECIDED, PLANNED, ADMITTED, HISTORY):
        if await exists(bus, name):
            await read_stored(bus, name, partial(take, name), start.get(name, 0))
    # What was trimmed away before it was read leaves no hole behind it.
    later = (await starting_point(bus)).at.by_stream()
    if any(later[name] > ends[name] and ends[name] == start[name] for name in ends):
        raise FellBehind
    data = encode_snapshot(snapshot) if snapshot.at.decided else b""
    for first in range(0, len(data), limits.MIB):
        put(_Item(SNAPSHOTS, data[first : first + limits.MIB]))
    return head


def check_backup(path: Path) -> Head:
    """Reads it all, which tests its checksum."""
    parts = _parts(path)
    try:
        check_head(str(path), first := next(parts, b""))
        head = msgspec.msgpack.decode(first, type=Head)
        for part in parts:
            msgspec.msgpack.decode(part, type=_Item)
    except (EOFError, zlib.error, gzip.BadGzipFile, msgspec.DecodeError) as error:
        raise Refused(Code.BAD_VALUE, f"{path} is not a whole batchbus backup: {error}") from None
    except BrokenStore as error:
        raise Refused(Code.BAD_VALUE, str(error)) from None
    return head


def _parts(path: Path) -> Iterator[bytes]:
    with gzip.open(path) as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise gzip.BadGzipFile("it does not start like one")
        while size := file.read(4):
            yield file.read(min(int.from_bytes(size), 2 * limits.PAYLOAD_BYTES))


async def restore_backup(bus: Bus, path: Path, head: Head, hold: bool) -> None:
    """No service starts while the stream RESTORING exists, so one that is cut short is never taken for whole."""
    present = [name for name in (*_STREAMS, bucket.STREAM) if await exists(bus, name)]
    if present and not await exists(bus, RESTORING):
        fix = "restore into a new one: set BATCHBUS_DIR, or start its NATS servers without the services"
        raise Refused(Code.WRONG_STATE, "this cluster already has a store", fix)
    await create_stream(bus, RESTORING)
    for name in present:
        await persistently(partial(call, bus, f"STREAM.DELETE.{name}"))
    ends = dict.fromkeys(_STREAMS, 0) | head.at.by_stream()
    for name, end in ends.items():
        await create_stream(bus, name)
        # This moves an empty stream's numbers on. With the setting first_seq, a 2.10 server empties it at each start.
        if end:
            await persistently(partial(call, bus, f"STREAM.PURGE.{name}", seq=end + 1))
    parts, snapshot = _parts(path), b""
    next(parts)
    for item in (msgspec.msgpack.decode(part, type=_Item) for part in parts):
        if item.stream == SNAPSHOTS:
            snapshot += item.data
        else:
            ends[item.stream] += 1
            await persistently(partial(store_at, bus, item.stream, ends[item.stream], item.data))
    await persistently(lambda: store_snapshot(bus, head.at, snapshot))
    await _found_anew(bus, decode_snapshot(snapshot) if snapshot else Snapshot(), hold)
    await persistently(lambda: call(bus, f"STREAM.DELETE.{RESTORING}"))


async def _found_anew(bus: Bus, snapshot: Snapshot, hold: bool) -> None:
    """`hold` misses only jobs that were acknowledged and had not yet reached DECIDED."""
    state, last = snapshot.state(), Batch[Decision](0, [], snapshot.at.admitted, snapshot.at.planned)

    def fold(batch: Batch[Decision]) -> None:
        nonlocal last
        for event in (last := batch).events:
            state.apply(event, batch.time)

    async def append() -> None:
        await decided.catch_up()
        held = (Held(job.id, job.holds.replace("s", "") + "s", "the restore") for job in state.jobs.values() if hold)
        await decided.append(Batch(time.time(), [Founded(), *held], last.admitted, last.planned))

    decided: Stream[Decision] = Stream(bus, DECIDED, Decision, fold, snapshot.at.decided)
    await first_of(decided.follow(), append())
