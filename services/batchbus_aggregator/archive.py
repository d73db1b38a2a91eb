"""Finished jobs, and runs that were cut short, on disk for the site's history window.

They are kept in compressed pages, with a row of SQLite for each to search by. Every replica has its own file.
"""

import asyncio
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import starmap
from typing import Any

import msgspec
from msgspec import Struct

from batchbus import limits
from batchbus.api import Happening
from batchbus.ids import WHOLE
from batchbus.model.job import Job, JobKey
from batchbus.refusal import Code, Refused
from batchbus.state.job_rows import JobTable
from batchbus_aggregator.daily_totals import UsedRun

_PAGE_JOBS = 500
_ROWS_AT_ONCE = 1000
_SERIAL_BITS = 24
# These say that the disk or another process is in the way. Any other error says that the file is damaged.
_PASSING = frozenset(
    (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_CANTOPEN,
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
        sqlite3.SQLITE_LOCKED,
        sqlite3.SQLITE_NOMEM,
        sqlite3.SQLITE_READONLY,
    )
)
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 16000000;
CREATE TABLE IF NOT EXISTS marks (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS pages (
    page INTEGER PRIMARY KEY AUTOINCREMENT, first INTEGER, last INTEGER, ended REAL, data BLOB
);
CREATE INDEX IF NOT EXISTS pages_by_time ON pages (ended, first);
CREATE INDEX IF NOT EXISTS pages_by_serial ON pages (last);
CREATE TABLE IF NOT EXISTS records (
    serial INTEGER PRIMARY KEY, page INTEGER, place INTEGER, job INTEGER, member INTEGER, final INTEGER,
    user TEXT, project TEXT, queue TEXT, succeeded INTEGER, submitted REAL, started REAL, ended REAL,
    cpus INTEGER, gpus INTEGER, mem REAL, cput REAL
);
CREATE INDEX IF NOT EXISTS records_by_job ON records (job, member) WHERE final;
CREATE INDEX IF NOT EXISTS records_by_user ON records (user, job, succeeded) WHERE final AND member = -1;
"""
WHOLE_JOBS = "final AND member = -1"
# With a time for its parameter. It spares a look at what ended before.
_FIRST_SINCE = "SELECT min(first) FROM pages INDEXED BY pages_by_time WHERE ended >= :since"
ENDED_SINCE = f"serial >= ({_FIRST_SINCE}) AND ended >= :since"


class Record(Struct, gc=False):
    """`serial` orders all records, and is the same in every replica."""

    serial: int
    job: Job
    history: list[Happening]
    corrects: bool = False  # It has a result that came late, and stands in place of the job's earlier final record.

    @property
    def final(self) -> bool:
        """If not, the job was queued again."""
        return self.job.outcome is not None and self.job.outcome.cause != "stopped"

    def used(self) -> UsedRun | None:
        job, run, outcome = self.job, self.job.run, self.job.outcome
        if run is None or outcome is None:
            return None
        usage = run.usage
        times = job.origin.time, run.started, job.modified
        held = usage.get("ncpus", 0), usage.get("ngpus", 0), float(usage.get("mem", 0))
        return UsedRun(*job.payer, self.final, outcome.succeeded, *times, *held, outcome.cput)


class _Page(Struct):
    table: JobTable
    serials: list[int]
    histories: list[list[Happening]]
    corrections: list[int] = []  # Their places.


_PAGES = msgspec.msgpack.Decoder(_Page)


def serial_of(position: int, count: int = 0) -> int:
    """Of what comes after `count` others in that batch of DECIDED."""
    return position << _SERIAL_BITS | count


def cursor_of(serial: int) -> tuple[int, int]:
    return serial >> _SERIAL_BITS, serial & ((1 << _SERIAL_BITS) - 1)


class Damaged(Refused):
    """Clients ask again, by when it has been built anew."""

    def __init__(self, error: object) -> None:
        super().__init__(Code.UNAVAILABLE, f"the index of finished jobs is damaged, and is being built again: {error}")


class Archive:
    """Once anything has found it damaged, `damage` says how."""

    def __init__(self, path: str = ":memory:") -> None:
        self.path = path
        self.damage: Damaged | None = None
        with self._using():
            self._db = _connect(path)
            self._db.executescript(_SCHEMA)
            self.marks: dict[str, Any] = dict(self._db.execute("SELECT name, value FROM marks"))
        self.position: int = self.marks.get("position", 0)  # How much of DECIDED it has.
        self._pending: list[Record] = []
        self._pending_jobs: dict[JobKey, Record] = {}
        self._page = lru_cache(16)(self._read_page)

    @property
    def expired_before(self) -> float:
        """It has all that ended since then."""
        return float(self.marks.get("expired", 0))

    def note_expired(self, before: float) -> None:
        self.marks["expired"] = max(self.expired_before, before)

    def close(self) -> None:
        self._db.close()

    def add(self, position: int, term: str, records: list[Record]) -> None:
        """All of one batch of DECIDED."""
        if position > self.position:
            self.position, self.marks["term"] = position, term
            self._pending += records
            self._pending_jobs.update((record.job.key, record) for record in records if record.final)

    @property
    def backlog(self) -> int:
        return len(self._pending)

    def flush(self, pages: Iterable[bytes] = ()) -> None:
        """Stores what is pending, the marks, and any `pages` from another replica."""
        with self._writing():
            for start in range(0, len(self._pending), _PAGE_JOBS):
                for records, data in _paged(self._pending[start : start + _PAGE_JOBS]):
                    self._insert(records, data)
            for data in pages:
                self._insert(_decoded(data), data)
            marks = self.marks | {"position": self.position}
            self._db.executemany("REPLACE INTO marks VALUES (?, ?)", marks.items())
        self._pending, self._pending_jobs = [], {}

    def expire(self, before: float) -> None:
        """A little at a time, so that reads are not held up."""
        self.note_expired(before)
        with self._writing():
            old = self._db.execute("SELECT page, first, last FROM pages WHERE ended < ? LIMIT 100", [before]).fetchall()
            self._db.executemany("DELETE FROM records WHERE page = ? AND serial BETWEEN ? AND ?", old)
            self._db.executemany("DELETE FROM pages WHERE page = ?", [page[:1] for page in old])

    def pages(self, after: int, before: int, size: int) -> list[tuple[int, bytes]]:
        """The next that have records between these serials, up to about that size, each with its last serial."""
        self.flush()
        found: list[tuple[int, bytes]] = []
        query = "SELECT last, data FROM pages WHERE last > ? AND first < ? ORDER BY last, first"
        with self._using():
            for last, data in self._db.execute(query, [after, before]):
                if found and (size := size - len(data)) < 0:
                    break
                zlib.decompress(data)  # For its checksum: damage must not spread to the store.
                found.append((last, data))
        return found

    def find(self, number: int, index: int = WHOLE) -> Record | None:
        if record := self._pending_jobs.get((number, index)):
            return record
        query = "SELECT page, place FROM records WHERE final AND job = ? AND member = ?"
        with self._using():
            row = self._db.execute(query, [number, index]).fetchone()
        return self._page(row[0])[int(row[1])] if row else None

    def used_runs(self, through: int) -> Iterator[UsedRun]:
        """Those that ended up to that position of DECIDED."""
        query = f"SELECT {', '.join(UsedRun.__struct_fields__)} FROM records WHERE started IS NOT NULL AND serial < ?"
        with self._using():
            yield from starmap(UsedRun, self._db.execute(query, [serial_of(through + 1)]))

    async def check(self) -> None:
        """For damage that would make a query miss rows, and raise nothing."""
        ((verdict,),) = await self.slow_query("PRAGMA integrity_check(1)", {})
        if verdict != "ok":
            self.damage = Damaged(verdict)

    def first_since(self, moment: float) -> int | None:
        """The serial of the first record since then."""
        (first,) = self.query(f"SELECT min(serial) FROM records WHERE {ENDED_SINCE}", {"since": moment})[0]
        return None if first is None else int(first)

    def records(self, where: str, values: dict[str, Any], order: str = "serial", after: int = 0) -> Iterator[Record]:
        """Those that meet an SQL condition, by a unique column, which descends if it is written with a minus."""
        column, sign, way = (order[1:], "<", "DESC") if order[0] == "-" else (order, ">", "")
        query = f"SELECT page, place, {column} FROM records WHERE {column} {sign} :after AND {where} "
        query += f"ORDER BY {column} {way} LIMIT {_ROWS_AT_ONCE}"
        rows: Sequence[Any] = [(0, 0, after or (1 << 62 if way else 0))] * _ROWS_AT_ONCE
        while len(rows) == _ROWS_AT_ONCE:
            rows = self.query(query, values | {"after": rows[-1][2]})
            yield from (self._page(page)[place] for page, place, _ in rows)

    def query(self, sql: str, values: dict[str, Any]) -> list[Any]:
        if self._pending:
            self.flush()
        with self._using():
            return self._db.execute(sql, values).fetchall()

    async def slow_query(self, sql: str, values: dict[str, Any]) -> list[Any]:
        """For one that may read the whole history. Other reads go on meanwhile."""
        if self.path == ":memory:":
            return self.query(sql, values)
        self.flush()

        def read() -> list[Any]:
            with closing(_connect(self.path)) as db:
                return db.execute(sql, values).fetchall()

        with self._using():
            return await asyncio.to_thread(read)

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING:
                raise Refused(Code.UNAVAILABLE, f"the aggregator cannot use its history: {error}") from None
            self.damage = Damaged(error)
            raise self.damage from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._using(), self._db:
            yield

    def _insert(self, records: list[Record], data: bytes) -> None:
        head = records[0].serial, records[-1].serial, max(record.job.modified for record in records), data
        page = self._db.execute("INSERT INTO pages VALUES (NULL, ?, ?, ?, ?)", head).lastrowid
        rows = [_row(record, page, place) for place, record in enumerate(records)]
        self._db.executemany(f"REPLACE INTO records VALUES ({', '.join('?' * len(rows[0]))})", rows)
        stale = [(*record.job.key, record.serial) for record in records if record.corrects]
        self._db.executemany("DELETE FROM records WHERE final AND job = ? AND member = ? AND serial < ?", stale)

    def _read_page(self, page: int) -> list[Record]:
        with self._using():
            row = self._db.execute("SELECT data FROM pages WHERE page = ?", [page]).fetchone()
            return _decoded(row[0] if row else b"")


def _connect(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path)
    # A large sort would go to a temporary folder, and a container may have none.
    db.execute("PRAGMA temp_store = MEMORY")
    return db


def _row(record: Record, page: int | None, place: int) -> tuple[object, ...]:
    job, run, outcome = record.job, record.job.run, record.job.outcome
    assert outcome
    usage = run.usage if run else {}
    return (
        record.serial, page, place, job.id, job.index, outcome.cause != "stopped",
        *job.payer, outcome.exit_status == 0,
        job.origin.time, run and run.started, job.modified,
        usage.get("ncpus", 0), usage.get("ngpus", 0), float(usage.get("mem", 0)), outcome.cput,
    )  # fmt: skip


def _paged(records: list[Record]) -> Iterator[tuple[list[Record], bytes]]:
    """A page must fit in a message, whatever the jobs' environments."""
    page = _Page(JobTable.of(r.job for r in records), [r.serial for r in records], [r.history for r in records])
    page.corrections = [place for place, record in enumerate(records) if record.corrects]
    if len(plain := msgspec.msgpack.encode(page)) <= limits.MIB or len(records) == 1:
        yield records, zlib.compress(plain, 1)
    else:
        yield from _paged(records[: len(records) // 2])
        yield from _paged(records[len(records) // 2 :])


def _decoded(data: bytes) -> list[Record]:
    page = _PAGES.decode(zlib.decompress(data))
    records = list(map(Record, page.serials, page.table.jobs(), page.histories))
    for place in page.corrections:
        records[place].corrects = True
    return records
