"""All that reads are answered from, and how to find jobs in it."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from batchbus import limits
from batchbus.api import Happening, SiteVersion
from batchbus.bus.snapshots import Snapshot
from batchbus.faults import OnFault, reraise
from batchbus.ids import WHOLE, format_id, parse_id
from batchbus.messages import events
from batchbus.messages.node_protocol import Attempt, AttemptStatus
from batchbus.model.index_set import Effort, IndexSet
from batchbus.model.job import Job, JobKey, Outcome
from batchbus.model.life_cycle import Phase
from batchbus.refusal import Code, Refused
from batchbus.state.dependencies import Fate
from batchbus.state.ownership import unknown_job
from batchbus_aggregator.archive import ENDED_SINCE, WHOLE_JOBS, Archive, Record, serial_of
from batchbus_aggregator.daily_totals import DailyTotals, TotalsImage
from batchbus_aggregator.job_history import Notable, happenings_of

_MOST_HAPPENINGS = 1000
_MOST_CHANGES = 100_000
_MOST_SITES = 100
# In a batch, the records come after the changes of state.
_FIRST_RECORD = 1 << 23
_REQUEUED = Outcome("stopped", detail="it was queued again")
_NOTABLE = frozenset(Notable.__args__)


class Change(msgspec.Struct, gc=False):
    """A job took a state. It has no more of the job than it needs, as it outlives it."""

    serial: int
    time: float
    letter: str
    owner: str
    name: str
    job: int
    index: int
    array: bool


class Site(msgspec.Struct):
    entry: SiteVersion
    source: str
    condor_config: str | None


class _Views(msgspec.Struct):
    sites: list[Site]
    happenings: dict[int, dict[int, list[Happening]]]
    totals: TotalsImage | None = None
    expired_before: float = 0.0  # HISTORY may lack what ended before this.


class ReadModel:
    def __init__(
        self, archive: Archive, now: float, snapshot: Snapshot | None = None, on_fault: OnFault = reraise
    ) -> None:
        snapshot = snapshot or Snapshot()
        views = msgspec.msgpack.decode(snapshot.views, type=_Views) if snapshot.views else _Views([], {})
        self.archive = archive
        self.state = snapshot.state()
        self.state.on_change = self._changed
        self.state.on_correction = self._corrected
        self.listeners: list[Callable[[Job], None]] = []  # They hear of every job that an event touches.
        self.on_fault = on_fault
        self.flawed = False  # An event could not be folded, so no snapshot may be taken of this.
        self.now = now
        self.position = snapshot.at.decided  # In DECIDED.
        self.undecided: dict[int, Job] = {}  # Acknowledged, and not yet in DECIDED.
        self.usage: dict[str, dict[Attempt, AttemptStatus]] = {}  # From each node's last heartbeat.
        self.services = {"planner": False, "negotiator": False}
        self.sites = views.sites
        # By number and index: what happened to a live job besides its submission and its last start.
        self.happenings = views.happenings
        self.changes: deque[Change] = deque(maxlen=_MOST_CHANGES)
        self._letters: dict[JobKey, str] = {}  # Of running jobs, as several phases have one letter.
        self._records: list[Record] = []
        self._serial = 0
        self._owned: dict[str, dict[int, Job]] | None = None  # Each user's live jobs, once someone has asked.
        archive.note_expired(views.expired_before)
        self.totals = DailyTotals(views.totals) if views.totals else self._first_totals()

    def apply(self, decisions: Iterable[events.Decision], time: float, position: int) -> None:
        """One batch of DECIDED."""
        state = self.state
        if not self.position:
            self.totals = DailyTotals.starting(time)
        self.position, self._serial = position, serial_of(position)
        for event in decisions:
            if type(event) in _NOTABLE or type(event) is events.CatalogChanged:
                try:
                    self._note(event, time)
                except Exception as error:
                    self.on_fault("view", f"history lacks an event {type(event).__name__}", error)
            if not state.follow(event, time, self.on_fault):
                self.flawed = True
        self.archive.add(position, state.lineage.term, self._records)
        self._records = []

    def views_image(self) -> bytes:
        """What a snapshot must hold besides the state."""
        views = _Views(self.sites, self.happenings, self.totals.image(), self.archive.expired_before)
        return msgspec.msgpack.encode(views)

    @property
    def kept_since(self) -> float:
        """History has every job that ended since then. That is the window, unless it has yet to be trimmed to it."""
        return max(self.archive.expired_before, min(self.now - self.state.catalog.history, self.totals.since))

    @property
    def last_id(self) -> int:
        return next(reversed(self.undecided), self.state.last_id)

    def job(self, number: int) -> Job | None:
        if job := self.state.jobs.get(number) or self.undecided.get(number):
            return job
        return record.job if (record := self.archive.find(number)) else None

    def member(self, array: Job, index: int) -> Job:
        """One that never started, or that history no longer has, gets a record made."""
        members = array.members
        assert members and index != WHOLE
        if member := members.running.get(index):
            return member
        waits = index in members.waiting
        if not waits and (record := self.archive.find(array.id, index)):
            return replace(record.job, environment=array.environment)
        member = array.member(index)
        member.holds, member.unmet = array.holds, array.unmet
        member.outcome = None if waits else members.dropped or Outcome("lost", detail="its record has expired")
        return member

    def named(self, text: str, effort: Effort | None = None) -> tuple[Job, IndexSet | None]:
        """The job that an id names, and which of its members, if it names any. A request's ids share `effort`."""
        server = self.state.catalog.name
        number, ranges = parse_id(text, server)
        job = self.job(number)
        if job is None and self.state.has_had(number):
            raise Refused(Code.UNKNOWN_JOB, f"Unknown Job Id {format_id(number, server)}", "history no longer has it")
        if job is None:
            raise unknown_job(number, server)
        if ranges is None:
            return job, None
        effort = effort or Effort(limits.RANGE_WORK)
        effort.allow(limits.RANGE_WORK_EACH * len(ranges))
        if not (job.members and (indices := job.members.every.among(ranges, effort))):
            raise unknown_job(number, server, ranges[0][0])
        return job, indices

    def live_jobs(self, first: int = 1) -> Iterator[Job]:
        """In the order of their numbers."""
        state, number = self.state, first - 1
        while (number := state.dependencies.fates.find(Fate.LIVE, number + 1)) >= 0:
            yield state.jobs[number]
        yield from (job for job in self.undecided.values() if job.id >= first)

    def live_jobs_of(self, users: list[str] | None, first: int = 1) -> Iterator[Job]:
        if users is None:
            return self.live_jobs(first)
        if self._owned is None:
            self._owned = {}
            for job in self.state.jobs.values():
                self._owned.setdefault(job.origin.user, {})[job.id] = job
        undecided = (job for job in self.undecided.values() if job.origin.user in users)
        owned = (self._owned.get(user, {}).values() for user in set(users))
        return (job for job in heapq.merge(*owned, undecided, key=attrgetter("id")) if job.id >= first)

    def all_jobs(self, first: int, users: list[str] | None = None, queue: str | None = None) -> Iterator[Job]:
        """The live ones, and the finished ones of these users and this queue."""
        where = WHOLE_JOBS + " AND user IN (SELECT value FROM json_each(:users))" * (users is not None)
        values = {"users": msgspec.json.encode(users).decode(), "queue": queue}
        records = self.archive.records(where + " AND queue = :queue" * (queue is not None), values, "job", first - 1)
        return heapq.merge((record.job for record in records), self.live_jobs_of(users, first), key=attrgetter("id"))

    def lately_finished(self, since: float, most: int) -> Iterator[Job]:
        """The latest first, with members of arrays as well as the arrays themselves."""
        records = self.archive.records(f"final AND {ENDED_SINCE}", {"since": since}, "-serial")
        return (record.job for record in islice(records, most))

    def history_of(self, job: Job) -> list[Happening]:
        found = []
        for index in dict.fromkeys((WHOLE, job.index)):
            if (live := self.happenings.get(job.id, {}).get(index)) is not None:
                found += live
            elif job.outcome and (record := self.archive.find(job.id, index)):
                found += record.history
        return found

    def status_on(self, node: str, job: Job) -> AttemptStatus | None:
        return self.usage.get(node, {}).get(Attempt(job.id, job.index, job.attempts))

    def held_by_node(self, job: Job) -> AttemptStatus | None:
        """The part that has its script."""
        return self.status_on(job.run.first_node, job) if job.run else None

    def used_so_far(self, job: Job) -> tuple[float, int]:
        """A running job's cpu time and memory, over all of its nodes."""
        assert job.run
        cput, mem = 0.0, 0
        for node, part in job.run.parts.items():
            used = part if part.phase is Phase.ENDED else self.status_on(node, job) or part
            cput, mem = cput + used.cput, mem + used.mem
        return cput, mem

    def _first_totals(self) -> DailyTotals:
        """A snapshot of format 1 has none, so they begin with what history still has."""
        if not self.position:
            return DailyTotals.starting(self.now)
        self.archive.note_expired(max(self.now - self.state.catalog.history, 0))
        totals = DailyTotals.starting(self.archive.expired_before)
        totals.since = totals.edge_after(self.archive.expired_before)
        for run in self.archive.used_runs(self.position):
            totals.add(run)
        return totals

    def _note(self, event: events.Decision, time: float) -> None:
        if isinstance(event, events.CatalogChanged):
            entry, catalog = SiteVersion(event.catalog.version, time, event.by), event.catalog
            self.sites = [*self.sites[1 - _MOST_SITES :], Site(entry, catalog.source, catalog.condor_config)]
            return
        assert isinstance(event, Notable)
        index = getattr(event, "index", WHOLE)
        job = self.state.running.get((event.job, index)) or self.state.jobs[event.job]
        history = self.happenings.setdefault(event.job, {}).setdefault(index, [])
        history[:] = [*history, *happenings_of(event, job, time)][-_MOST_HAPPENINGS:]
        if isinstance(event, events.Requeued):
            self._letters.pop(job.key, None)
        if isinstance(event, events.Requeued) and event.ran:
            assert job.run
            used = event.used or _REQUEUED
            outcome = replace(_REQUEUED, walltime=used.walltime, cput=used.cput, mem=used.mem)
            self._record(
                replace(job, script=None, modified=time, run=job.run.copy(), outcome=outcome, phase=Phase.ENDED), []
            )

    def _corrected(self, job: Job, before: Outcome) -> None:
        """Its new record takes the place of the old."""
        try:
            old = self.archive.find(job.id, job.index)
            if run := Record(0, replace(job, outcome=before), []).used():
                self.totals.add(run, -1)
            late = Happening(self.state.time, "its result became known")
            self._record(job.copy(), [*(old.history if old else ()), late], corrects=True)
            for listener in self.listeners:
                listener(job)
        except Exception as error:
            self.on_fault("view", f"the late result of job {job.id} may not be shown everywhere", error)

    def _changed(self, job: Job) -> None:
        """It is called in the middle of the fold, which must not be cut short."""
        try:
            self._follow_change(job)
            for listener in self.listeners:
                listener(job)
        except Exception as error:
            self.on_fault("view", f"a change of job {job.id} may not be shown everywhere", error)

    def _follow_change(self, job: Job) -> None:
        if self.undecided:
            self.undecided.pop(job.id, None)
        if self._owned is not None and job.index == WHOLE:
            if job.outcome:
                del self._owned[job.origin.user][job.id]
            elif not job.revision:
                self._owned.setdefault(job.origin.user, {})[job.id] = job
        shown = self._letters.pop(job.key, "")
        if job.outcome is None:
            self._serial += 1
            time, array = self.state.time, job.members is not None
            letter = job.letter(time)
            if job.run:
                self._letters[job.key] = letter
            if letter != shown:
                self.changes.append(
                    Change(self._serial, time, letter, job.origin.user, job.spec.name, job.id, job.index, array)
                )
        elif job.id not in self.happenings:
            self._record(job, [])
        elif job.index == WHOLE:
            self._record(job, self.happenings.pop(job.id).get(WHOLE, []))
        else:
            self._record(job, self.happenings[job.id].pop(job.index, []))

    def _record(self, job: Job, history: list[Happening], corrects: bool = False) -> None:
        if job.key in self.state.awaiting:
            job = job.copy()  # It will change again.
        record = Record(serial_of(self.position, _FIRST_RECORD + len(self._records)), job, history, corrects)
        self._records.append(record)
        if run := record.used():
            self.totals.add(run)
