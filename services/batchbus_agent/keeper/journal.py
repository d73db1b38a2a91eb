"""The keeper's memory on disk: every part, from before it is spawned until DECIDED has its result.

A note of a part needs no sync. It outlives any process, and a reboot changes the incarnation, so that no order from
before it counts. Only a result must reach the disk, and only if the negotiator is slow to take it.
"""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchbus.messages.formats import FORMAT, check_format
from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Attempt
from batchbus.model.life_cycle import Phase
from batchbus_agent.keeper.core.record import Head, Record
from batchbus_agent.keeper.format_1 import OldRecord, give_cpus

_COMPACT_BYTES = 4 << 20
_SYNC_SECONDS = 0.1
_RETRY_SECONDS = 1.0
_UNTIL_REBOOT = "/dev/shm"


class _Forget(Struct, tag=True):
    position: int
    attempts: list[Attempt]
    term: str = ""


_Line = Record | OldRecord | Head | _Forget
_LINES: msgspec.json.Decoder[_Line] = msgspec.json.Decoder(_Line)
_ENCODER = msgspec.json.Encoder()


def this_boot() -> str:
    """A container that starts again has lost its processes as surely as a machine that does."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError):
        boot += "/" + Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19]
    return boot


class Contents(Struct):
    head: Head
    records: dict[Attempt, Record] = {}
    seen: Mark = Mark()  # Of the latest orders that had a launch, or let a result be forgotten.

    @property
    def live(self) -> list[Record]:
        return [record for record in self.records.values() if record.phase is not Phase.ENDED]

    def forget(self, attempts: list[Attempt], seen: Mark) -> None:
        if seen.position >= self.seen.position:
            self.seen = seen
        for attempt in attempts:
            self.records.pop(attempt, None)

    def move_to_boot(self, boot: str) -> list[Record]:
        """Gives the parts that a reboot has swept away. One that already had its result only finishes its clean-up."""
        swept = [record for record in self.live if not record.outcome] if boot != self.head.boot else []
        for record in swept:
            del self.records[record.attempt]
        self.head = replace(self.head, boot=boot, format=FORMAT)
        return swept


def read_journal(path: Path, boot: str) -> Contents:
    """Of any format up to ours. With no file, it is a new one."""
    contents = Contents(Head(secrets.token_hex(8), boot))
    for line in path.read_bytes().split(b"\n") if path.exists() else ():
        # A line torn by a full disk or a power cut was never acted on.
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            match entry := _LINES.decode(line):
                case Head():
                    check_format(str(path), entry.format)
                    contents.head = entry
                case _Forget():
                    contents.forget(entry.attempts, Mark(entry.position, entry.term))
                case OldRecord():
                    contents.records[entry.attempt] = entry.migrated()
                case Record():
                    contents.records[entry.attempt] = entry
    if contents.head.format == 1:
        give_cpus(contents.live)
    return contents


class Journal:
    """While it cannot be written it goes on in memory, and `trouble` says why.

    A marker then shows that the file is behind. A keeper that finds one takes a new incarnation, since a late order
    could otherwise make it run a launch that was turned away, and has since run elsewhere.
    """

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path = path
        self.contents = contents
        self.trouble = ""
        self._descriptor = -1
        self._size = self._compact_at = 0
        self._retry_at = 0.0
        self._forgets: list[_Forget] = []
        self._notes: dict[Attempt, Record] = {}
        self._unsynced: dict[Attempt, float] = {}  # Results, and since when.
        self._sync_due = False
        self._abandoned = False
        if any(map(_is_ours, self._markers())):
            # At random, as the last keeper may have taken one that it could not write.
            contents.head = replace(contents.head, moves=contents.head.moves + 1 + secrets.randbelow(1 << 30))
        self.rewrite()

    @property
    def holds_results_in_memory(self) -> bool:
        return not self._abandoned and bool(self.contents.records if self.trouble else self._unsynced)

    def is_in_place(self) -> bool:
        """False if the file has been removed. One that could not be written is tried again anyway."""
        with suppress(OSError):
            return bool(self.trouble) or os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        return False

    def note(self, record: Record, sync: bool = False) -> None:
        self.contents.records[record.attempt] = self._notes[record.attempt] = record
        self._sync_due = self._sync_due or sync

    def forget(self, attempts: list[Attempt], seen: Mark) -> None:
        self.contents.forget(attempts, seen)
        self._forgets.append(_Forget(seen.position, attempts, seen.term))
        for attempt in attempts:
            self._notes.pop(attempt, None)
            self._unsynced.pop(attempt, None)

    def join(self, head: Head, forget: list[Attempt]) -> None:
        self.contents.forget(forget, Mark())
        self.contents.head, self.contents.seen = head, Mark()
        self.rewrite()

    def flush(self) -> None:
        if not self._forgets and not self._notes:
            return
        lines: list[_Line] = [*self._forgets, *self._notes.values()]
        for attempt, record in self._notes.items():
            if record.outcome:
                self._unsynced.setdefault(attempt, time.monotonic())
        self._forgets, self._notes = [], {}
        if self.trouble:
            return
        data = b"\n" + b"\n".join(map(_ENCODER.encode, lines))
        self._size += len(data)
        try:
            _write_all(self._descriptor, data)
        except OSError as error:
            self._fall_behind(error)
        if self._sync_due:
            self._sync()

    def tick(self) -> None:
        now = time.monotonic()
        if self.trouble:
            if now >= self._retry_at:
                self.rewrite()
        elif self._size > self._compact_at:
            self.rewrite()
        elif any(since < now - _SYNC_SECONDS for since in self._unsynced.values()):
            self._sync()

    def move(self, path: Path) -> None:
        """Onto another file, at once, so that there is never a doubt which of the two counts."""
        os.replace(self.path, path)
        self.path = path

    def abandon(self) -> None:
        """Its path is another keeper's now."""
        self._abandoned = True

    def rewrite(self) -> None:
        if self._abandoned:
            return
        contents, fresh = self.contents, Path(f"{self.path}.new")
        lines = [contents.head, _Forget(contents.seen.position, [], contents.seen.term), *contents.records.values()]
        data = b"\n".join(map(_ENCODER.encode, lines))
        descriptor = -1
        try:
            descriptor = os.open(fresh, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o600)
            _write_all(descriptor, data)
            os.fsync(descriptor)
            fresh.replace(self.path)
            descriptor, self._descriptor = self._descriptor, descriptor
            _sync_folder(self.path.parent)
        except OSError as error:
            with suppress(OSError):
                fresh.unlink()
            self._fall_behind(error)
            return
        finally:
            if descriptor >= 0:
                os.close(descriptor)
        self._size, self._compact_at = len(data), 2 * len(data) + _COMPACT_BYTES
        self._forgets, self._notes, self._unsynced, self.trouble = [], {}, {}, ""
        for marker in self._markers():
            with suppress(OSError):
                marker.unlink()

    def _sync(self) -> None:
        self._unsynced, self._sync_due = {}, False
        try:
            os.fdatasync(self._descriptor)
        except OSError as error:
            self._fall_behind(error)

    def _fall_behind(self, error: OSError) -> None:
        self.trouble = f"the keeper cannot write its journal in {self.path.parent}: {error.strerror}"
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        for marker in self._markers():
            with suppress(OSError):
                os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def _markers(self) -> list[Path]:
        """In two places, as the spool may not take even an empty file."""
        name = f"batchbus-journal-behind.{self.contents.head.journal}"
        return [Path(_UNTIL_REBOOT, name), self.path.parent / name]


def _is_ours(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_uid == os.getuid()
    return False


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
