"""Jobs as they are stored in history and in snapshots, with what they share written once."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from batchbus.ids import WHOLE
from batchbus.model.index_set import IndexSet
from batchbus.model.job import Blob, Dependency, Job, Members, Origin, Outcome, Part, Past, Run, Spec, SystemHold
from batchbus.model.life_cycle import Phase
from batchbus.model.request import Request
from batchbus.model.setback import Retry

_Ranges = list[tuple[int, int, int]]


class _Members(Struct, array_like=True):
    every: _Ranges
    waiting: _Ranges
    requeued: dict[int, Past]
    began: float
    failed: int
    dropped: Outcome | None
    dropped_count: int
    given_up: bool
    unknown: int = 0


class _Row(Struct, array_like=True, gc=False):
    """Job's fields in Job's order. The numbers that stand for objects are positions in the table's lists."""

    id: int
    origin: int
    spec: Spec
    request: int
    script: int | None
    environment: int
    modified: float
    index: int
    holds: str
    revision: int
    attempts: int
    rerun: bool
    node_failures: int
    unmet: list[Dependency] | None
    impossible: Dependency | None
    members: _Members | None
    run: Run | None
    outcome: Outcome | None
    freed: float = 0.0
    system_hold: SystemHold | None = None
    phase: Phase | None = None  # Format 1 has none.
    retry: Retry | None = None


class JobTable(Struct):
    """An array's running members are not in it, unless they are put in as jobs of their own."""

    rows: list[_Row]
    origins: list[Origin]
    requests: list[Request]
    blobs: list[bytes]

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> "JobTable":
        origins: dict[Origin, int] = {}
        requests: dict[int, tuple[int, Request]] = {}
        blobs = {b"{}": 0}
        rows = [
            _Row(
                job.id,
                origins.setdefault(job.origin, len(origins)),
                job.spec,
                requests.setdefault(id(job.request), (len(requests), job.request))[0],
                blobs.setdefault(job.script.data, len(blobs)) if job.script else None,
                # A member has its array's.
                blobs.setdefault(job.environment.data, len(blobs)) if job.index == WHOLE else 0,
                job.modified,
                job.index,
                job.holds,
                job.revision,
                job.attempts,
                job.rerun,
                job.node_failures,
                None if job.unmet is None else list(job.unmet),
                job.impossible,
                _packed(job.members) if job.members else None,
                job.run,
                job.outcome,
                job.freed,
                job.system_hold,
                job.phase,
                job.retry,
            )
            for job in jobs
        ]
        return cls(rows, list(origins), [request for _, request in requests.values()], list(blobs))

    def jobs(
        self, shared: Callable[[Request], Request] = lambda request: request, blob: Callable[[bytes], Blob] = Blob
    ) -> Iterator[Job]:
        requests, blobs = list(map(shared, self.requests)), list(map(blob, self.blobs))
        for row in self.rows:
            yield Job(
                row.id,
                self.origins[row.origin],
                row.spec,
                requests[row.request],
                None if row.script is None else blobs[row.script],
                blobs[row.environment],
                row.modified,
                row.index,
                row.holds,
                row.revision,
                row.attempts,
                row.rerun,
                row.node_failures,
                None if row.unmet is None else set(row.unmet),
                row.impossible,
                _unpacked(row.members) if row.members else None,
                row.run,
                row.outcome,
                row.freed,
                row.system_hold,
                row.phase or _migrated(row),
                row.retry,
            )


def _migrated(row: _Row) -> Phase:
    """Gives a row of format 1 its parts, and tells its phase."""
    run = row.run
    if run:
        run.parts = {slot.node: Part(Phase.ENDED if row.outcome else Phase.RUNNING) for slot in run.slots}
    if row.outcome:
        return Phase.ENDED
    if run is None:
        return Phase.WAITING
    return Phase.STOPPING if run.stop else Phase.RUNNING


def _packed(m: Members) -> _Members:
    every, waiting = ([(r.start, r.stop, r.step) for r in part.ranges] for part in (m.every, m.waiting))
    return _Members(
        every, waiting, dict(m.requeued), m.began, m.failed, m.dropped, m.dropped_count, m.given_up, m.unknown
    )


def _unpacked(m: _Members) -> Members:
    every, waiting = (IndexSet(range(*part) for part in ranges) for ranges in (m.every, m.waiting))
    return Members(every, waiting, {}, m.requeued, m.began, m.failed, m.dropped, m.dropped_count, m.given_up, m.unknown)
