"""The stream HISTORY, which has the archive's pages once DECIDED no longer has their events."""

import itertools
import os
import zlib
from functools import cache
from pathlib import Path

import msgspec
import structlog
from msgspec import Struct

from batchbus import paths
from batchbus.bus.connection import Bus, Message
from batchbus.bus.jetstream import call, hole, persistently, read_stored, stream_info
from batchbus.faults import OnFault
from batchbus.messages import subjects
from batchbus.messages.formats import BrokenStore, LostData, check_head
from batchbus.messages.subjects import DECIDED, HISTORY
from batchbus_aggregator.archive import Archive, Damaged, serial_of

log = structlog.get_logger()
_MESSAGE_BYTES = 2 << 20
_INDEX_LAYOUT = 1  # An index with another is built again.


class _Pages(Struct, array_like=True):
    format: int
    last: int  # The serial of its last record.
    pages: list[bytes]


async def open_archive(bus: Bus, position: int, on_fault: OnFault) -> Archive:
    """This replica's own, with all that ended up to that position of DECIDED.

    Damage to HISTORY costs the records that were there, and no job, so it is named and passed over.
    """
    decided = await persistently(lambda: stream_info(bus, DECIDED))
    archive = _local_archive(f"{_INDEX_LAYOUT} {decided.created}")
    expected = 0

    def lost(error: Exception) -> None:
        on_fault("history", "some finished jobs are missing from history", error)

    def take(sequence: int, message: Message) -> None:
        nonlocal expected
        if expected and sequence != expected:
            lost(BrokenStore(hole(HISTORY, expected, sequence - 1)))
        expected = sequence + 1
        try:
            check_head(f"stream {HISTORY}", message.data)
            found = msgspec.msgpack.decode(message.data, type=_Pages)
            for page in found.pages:
                zlib.decompress(page)
        except (msgspec.DecodeError, zlib.error) as error:
            lost(BrokenStore(f"message {sequence} of stream {HISTORY} is damaged: {error}"))
        else:
            if found.last >= serial_of(archive.position + 1):
                archive.flush(found.pages)

    if archive.position < position:
        log.info("building the index of finished jobs")
        try:
            await read_stored(bus, HISTORY, take)
        except LostData as error:
            lost(BrokenStore(*error.args))
        except Damaged:
            archive.close()
            discard_index()
            return await open_archive(bus, position, on_fault)
        archive.position, archive.marks["term"] = position, ""
    return archive


async def publish_history(bus: Bus, archive: Archive, after: int, through: int, format: int) -> None:
    """What ended between these positions of DECIDED. Replicas may overlap, and a reader keeps each record once."""
    last, end = serial_of(after + 1) - 1, serial_of(through + 1)
    while pages := archive.pages(last, end, _MESSAGE_BYTES):
        last = pages[-1][0]
        message = _Pages(format, last, [data for _, data in pages])
        await bus.jetstream(subjects.stream(HISTORY), msgspec.msgpack.encode(message))


async def expire_history(bus: Bus, before: float) -> None:
    """A message is stored after the last of its jobs ended."""
    while True:
        extent = (await stream_info(bus, HISTORY)).state
        if not 0 < extent.first_seq <= extent.last_seq:
            return
        if extent.first_ts.timestamp() >= before:
            return
        await call(bus, f"STREAM.PURGE.{HISTORY}", seq=extent.first_seq + 1)


def discard_index() -> None:
    for suffix in ("-wal", "-shm", ""):
        Path(_own_file() + suffix).unlink(missing_ok=True)


def _local_archive(store: str) -> Archive:
    """One that is damaged, or is of another store, is only a copy, and is started afresh."""
    try:
        archive = Archive(_own_file())
        if archive.marks.setdefault("store", store) == store:
            return archive
        archive.close()
    except Damaged as damage:
        log.warning(str(damage))
    discard_index()
    (archive := Archive(_own_file())).marks["store"] = store
    return archive


@cache
def _own_file() -> str:
    """Replicas that share a folder take a file each."""
    files = Path(paths.cluster_folder(), "history")
    files.mkdir(0o700, parents=True, exist_ok=True)
    number = next(n for n in itertools.count(1) if paths.take_lock(f"{files}/{n}.lock"))
    os.umask(0o077)
    return f"{files}/{number}.sqlite"
