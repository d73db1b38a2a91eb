"""A cluster's store as one file: gzip around a head and the streams' messages, each as a length and msgpack."""

import gzip
import io
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import structlog
from msgspec import Struct

from batchbus import limits
from batchbus.bus.connection import Bus, Message
from batchbus.bus.event_log import Batch, FellBehind, Stream, as_message
from batchbus.bus.jetstream import exists, hole, read_stored
from batchbus.bus.snapshots import (
    Positions,
    Snapshot,
    encode_snapshot,
    list_snapshots,
    newest_whole,
    starting_point,
)
from batchbus.messages.events import Command, Decision
from batchbus.messages.formats import OLDEST_WRITTEN, BrokenStore, LostData, check_head
from batchbus.messages.subjects import ADMITTED, DECIDED, HISTORY, PLANNED, SNAPSHOTS
from batchbus.refusal import Code, Refused

log = structlog.get_logger()
_MAGIC = b"batchbus backup\n"


class Head(Struct, array_like=True):
    format: int
    time: float
    at: Positions


class Item(Struct, array_like=True):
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
    def take(name: str, sequence: int, message: Message) -> None:
        if sequence != ends[name] + 1:
            raise FellBehind if ends[name] == start[name] else LostData(hole(name, ends[name] + 1, sequence - 1))
        _put(file, Item(name, bytes(message.data)))
        ends[name] = sequence

    snapshot = await starting_point(bus)
    head, start, ends = _begin(file, snapshot), snapshot.at.by_stream(), snapshot.at.by_stream()
    for name in (DECIDED, PLANNED, ADMITTED):
        if await exists(bus, name):
            await read_stored(bus, name, partial(take, name), start[name])
    await _finish(bus, file, snapshot)
    # What was trimmed away before it was read leaves no hole behind it.
    later = (await starting_point(bus)).at.by_stream()
    if any(later[name] > ends[name] and ends[name] == start[name] for name in ends):
        raise FellBehind
    return head


async def write_salvage(bus: Bus, file: io.BufferedIOBase) -> Head:
    """A backup of all that can be read of a damaged store, which no service is using."""
    snapshot = await newest_whole(bus, await list_snapshots(bus))
    with gzip.GzipFile("", "wb", 1, file) as packed:
        head = _begin(packed, snapshot)
        for name, position in snapshot.at.by_stream().items():
            if await exists(bus, name):
                await _salvage_stream(bus, packed, name, position)
        await _finish(bus, packed, snapshot)
    return head


async def _salvage_stream(bus: Bus, file: gzip.GzipFile, name: str, after: int) -> None:
    """Each command of ADMITTED stands alone, so it goes on past a hole. In the others, what follows is of no use."""
    reader: Stream[Any] = Stream(bus, name, Decision if name == DECIDED else Command, lambda batch: None, after)

    def keep(data: bytes) -> None:
        reader.read(reader.position + 1, data)
        _put(file, Item(name, data))

    def take(sequence: int, message: Message) -> None:
        while name == ADMITTED and reader.position + 1 < sequence:
            keep(as_message(Batch(0, [])))
        if sequence != reader.position + 1:
            raise LostData(name)
        keep(bytes(message.data))

    with suppress(LostData):
        await read_stored(bus, name, take, after)


def _begin(file: gzip.GzipFile, snapshot: Snapshot) -> Head:
    file.write(_MAGIC)
    _put(file, head := Head(max(snapshot.format, OLDEST_WRITTEN), time.time(), snapshot.at))
    return head


async def _finish(bus: Bus, file: gzip.GzipFile, snapshot: Snapshot) -> None:
    if await exists(bus, HISTORY):
        try:
            await read_stored(bus, HISTORY, lambda _, message: _put(file, Item(HISTORY, bytes(message.data))))
        except LostData as error:
            log.warning("some finished jobs are missing from the backup", error=error.args[0])
    data = encode_snapshot(snapshot) if snapshot.at.decided else b""
    for first in range(0, len(data), limits.MIB):
        _put(file, Item(SNAPSHOTS, data[first : first + limits.MIB]))


def _put(file: gzip.GzipFile, item: Struct) -> None:
    data = msgspec.msgpack.encode(item)
    file.write(len(data).to_bytes(4) + data)


def check_backup(path: Path) -> Head:
    """Reads it all, which tests its checksum."""
    parts = _parts(path)
    try:
        check_head(str(path), first := next(parts, b""))
        head = msgspec.msgpack.decode(first, type=Head)
        for part in parts:
            msgspec.msgpack.decode(part, type=Item)
    except (EOFError, zlib.error, gzip.BadGzipFile, msgspec.DecodeError) as error:
        raise Refused(Code.BAD_VALUE, f"{path} is not a whole batchbus backup: {error}") from None
    except BrokenStore as error:
        raise Refused(Code.BAD_VALUE, str(error)) from None
    return head


def items_in(path: Path) -> Iterator[Item]:
    return (msgspec.msgpack.decode(part, type=Item) for part in islice(_parts(path), 1, None))


def _parts(path: Path) -> Iterator[bytes]:
    with gzip.open(path) as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise gzip.BadGzipFile("it does not start like one")
        while size := file.read(4):
            yield file.read(min(int.from_bytes(size), 2 * limits.PAYLOAD_BYTES))
