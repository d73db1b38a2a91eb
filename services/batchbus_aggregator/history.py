"""The stream HISTORY, which has the archive's pages once DECIDED no longer has their events."""

import datetime
import itertools
import os
import sqlite3
import zlib
from functools import cache
from pathlib import Path

import msgspec
import structlog
from msgspec import Struct

from batchbus import folder, subjects
from batchbus.bus import Bus, Message
from batchbus.formats import FORMAT, BrokenStore, check_head
from batchbus.jetstream import call, persistently, read_stored, stream_info
from batchbus.subjects import DECIDED, HISTORY
from batchbus_aggregator.archive import Archive, serial_of

log = structlog.get_logger()
_MESSAGE_BYTES = 2 << 20


class _Pages(Struct, array_like=True):
    format: int
    last: int  # The serial of its last record.
    pages: list[bytes]


async def open_archive(bus: Bus, position: int) -> Archive:
    """This replica's own, with all that ended up to that position of DECIDED."""
    decided = await persistently(lambda: stream_info(bus, DECIDED))
    archive = _local_archive(f"{FORMAT} {decided.created}", decided.state.last_seq)
    expected = 0

    def take(sequence: int, message: Message) -> None:
        nonlocal expected
        if expected and sequence != expected:
            raise BrokenStore(f"stream {HISTORY} has a hole: {sequence} follows {expected - 1}")
        expected = sequence + 1
        try:
            check_head(f"stream {HISTORY}", message.data)
            if (found := msgspec.msgpack.decode(message.data, type=_Pages)).last >= serial_of(archive.position + 1):
                archive.flush(found.pages)
        except (msgspec.DecodeError, zlib.error) as error:
            raise BrokenStore(f"message {sequence} of stream {HISTORY} is damaged: {error}") from None

    if archive.position < position:
        log.info("building the index of finished jobs")
        await read_stored(bus, HISTORY, take)
        archive.position = position
    return archive


async def publish_history(bus: Bus, archive: Archive, after: int, through: int) -> None:
    """What ended between these positions of DECIDED. Replicas may overlap, and a reader keeps each record once."""
    last, end = serial_of(after + 1) - 1, serial_of(through + 1)
    while pages := archive.pages(last, end, _MESSAGE_BYTES):
        last = pages[-1][0]
        message = _Pages(FORMAT, last, [data for _, data in pages])
        await bus.jetstream(subjects.stream(HISTORY), msgspec.msgpack.encode(message))


async def expire_history(bus: Bus, before: float) -> None:
    """A message is stored after the last of its jobs ended."""
    while True:
        extent = (await stream_info(bus, HISTORY)).state
        if not 0 < extent.first_seq <= extent.last_seq:
            return
        if datetime.datetime.fromisoformat(extent.first_ts).timestamp() >= before:
            return
        await call(bus, f"STREAM.PURGE.{HISTORY}", seq=extent.first_seq + 1)


def _local_archive(store: str, end: int) -> Archive:
    """One that is damaged, or is of another store, is only a copy, and is started afresh."""
    path = _own_file()
    try:
        archive = Archive(path)
        if archive.marks.setdefault("store", store) == store and archive.position <= end:
            return archive
        archive.close()
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError as error:
        log.warning("the index of finished jobs is damaged", error=str(error))
    for suffix in ("-wal", "-shm", ""):
        Path(path + suffix).unlink(missing_ok=True)
    return _local_archive(store, end)


@cache
def _own_file() -> str:
    """Replicas that share a folder take a file each."""
    files = Path(folder.cluster_folder(), "history")
    files.mkdir(0o700, parents=True, exist_ok=True)
    number = next(n for n in itertools.count(1) if folder.take_lock(f"{files}/{n}.lock"))
    os.umask(0o077)
    return f"{files}/{number}.sqlite"
