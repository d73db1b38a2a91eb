"""The keeper's memory on disk: every attempt, from before it is spawned until DECIDED has its result.

A note of an attempt needs no sync. It outlives any process, and a reboot changes the incarnation, so that no order from
before it counts. Only a result must reach the disk, and only if the negotiator is slow to take it.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from batchbus.messages.formats import FORMAT, check_format
from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Attempt, RunLimits
from batchbus.model.job import Outcome

_COMPACT_BYTES = 4 << 20


class Epilogue(Struct):
    path: str
    timeout: int
    arguments: list[str]  # The prologue's.


class Record(Struct, tag=True, omit_defaults=True):
    """An attempt. Its last line in the journal is its state."""

    attempt: Attempt
    job_id: str
    terms: RunLimits
    user: str
    uid: int = -1
    started: float = 0.0  # On the monotonic clock, which all processes of one boot share.
    session: int = 0
    stdout: str = ""
    stderr: str = ""
    remove: str = ""
    tmpdir: str = ""
    files: str = ""  # The start of the paths of its script and its node file.
    tracking_id: int = field(default=0, name="mark")
    gpus: tuple[int, ...] = ()
    node_gpus: int = 0
    stopping: Outcome | None = None  # Why it has been told to go.
    cput: float = 0.0
    mem: int = 0
    rough_mem: int = 0  # With shared pages counted for each process, when `mem` was last measured without.
    in_prologue: bool = False
    epilogue: Epilogue | None = None
    ended: Outcome | None = None  # Its processes are gone. It becomes the outcome once the epilogue is over.
    outcome: Outcome | None = None


class _Head(Struct, tag=True):
    journal: str
    boot: str
    format: int = FORMAT
    store: str = ""
    moves: int = 0  # How often it has left one store for another.


class _Forget(Struct, tag=True):
    position: int
    attempts: list[Attempt]
    term: str = ""


_LINES: msgspec.json.Decoder[Record | _Head | _Forget] = msgspec.json.Decoder(Record | _Head | _Forget)


def this_boot() -> str:
    """A container that starts again has lost its processes as surely as a machine that does."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError):
        boot += "/" + Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19]
    return boot


class Journal:
    def __init__(self, spool: str, boot: str) -> None:
        self.records: dict[Attempt, Record] = {}
        self.seen = Mark()  # Of the latest orders that had a launch, or let a result be forgotten.
        self.swept_away: list[Record] = []  # By a reboot.
        self._path = Path(spool, "journal")
        self._descriptor = -1
        head = self._load() or _Head(secrets.token_hex(8), boot)
        if head.boot != boot:
            self.swept_away = [self.records.pop(r.attempt) for r in list(self.records.values()) if not r.outcome]
        self._begin(replace(head, boot=boot, format=FORMAT))

    def join(self, store: str, forget: list[Attempt]) -> None:
        """A move from another store makes a new incarnation, which voids that store's orders."""
        self._forget(forget, self.seen)
        self.seen = Mark()
        self._begin(replace(self._head, store=store, moves=self._head.moves + bool(self.store)))

    def _begin(self, head: _Head) -> None:
        self._head = head
        self._rewrite()
        self.store, self.incarnation = head.store, f"{head.journal} {head.boot}" + f" {head.moves}" * bool(head.moves)

    def note(self, record: Record) -> None:
        self._append(record)
        self.records[record.attempt] = record

    def forget(self, attempts: list[Attempt], seen: Mark) -> None:
        self._append(_Forget(seen.position, attempts, seen.term))
        self._forget(attempts, seen)
        if self._size > self._compact_at:
            self._rewrite()

    def sync(self) -> None:
        os.fdatasync(self._descriptor)

    def _forget(self, attempts: list[Attempt], seen: Mark) -> None:
        if seen.position >= self.seen.position:
            self.seen = seen
        for attempt in attempts:
            self.records.pop(attempt, None)

    def _load(self) -> _Head | None:
        head = None
        for line in self._path.read_bytes().split(b"\n") if self._path.exists() else ():
            # A line torn by a full disk or a power cut was never acted on.
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                match entry := _LINES.decode(line):
                    case _Head():
                        check_format(str(self._path), (head := entry).format)
                    case _Forget():
                        self._forget(entry.attempts, Mark(entry.position, entry.term))
                    case Record():
                        self.records[entry.attempt] = entry
        return head

    def _append(self, entry: Struct) -> None:
        data = b"\n" + msgspec.json.encode(entry)
        self._size += len(data)
        while data:
            data = data[os.write(self._descriptor, data) :]

    def _rewrite(self) -> None:
        seen = _Forget(self.seen.position, [], self.seen.term)
        data = b"\n".join(map(msgspec.json.encode, [self._head, seen, *self.records.values()]))
        fresh = self._path.with_suffix(".new")
        with open(fresh, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(self._path)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._size, self._compact_at = len(data), 2 * len(data) + _COMPACT_BYTES
        folder = os.open(self._path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
