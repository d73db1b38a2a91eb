"""The life of a node's attempts: noted, spawned, stopped when told or over a limit, reaped, and remembered."""

import math
import os
import signal
import time
from contextlib import suppress
from typing import Any

import psutil
import structlog
from msgspec import Struct
from msgspec.structs import replace

from batchbus.ids import format_id
from batchbus.messages.formats import FORMAT
from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Attempt, AttemptStatus, Orders, Report, RunLimits
from batchbus.model.job import GRACE_SECONDS, LOST_STATUS, NOT_STARTED_STATUS, Outcome
from batchbus.model.life_cycle import Phase
from batchbus.service import logs
from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.files import Files
from batchbus_agent.keeper.journal import Journal, Record
from batchbus_agent.keeper.limits import limit_passed, measure, note_exit
from batchbus_agent.keeper.prologue_epilogue import PrologueEpilogue
from batchbus_agent.keeper.site_scripts import Health
from batchbus_agent.keeper.spawning import Job, Spawned
from batchbus_agent.keeper.starter import Starter
from batchbus_agent.keeper.subprocesses import Subprocesses
from batchbus_agent.keeper.tracking import Tracker, become_reaper, new_tracking_id, send_signal
from batchbus_agent.keeper.users import CannotStart, find_user

log = structlog.get_logger()
_SAMPLE_SECONDS = 0.5
_UNKNOWN_END = Outcome("unknown", None, "its keeper was killed while it ran, so its exit status is not known")


class _Running(Struct):
    """An attempt that has processes."""

    record: Record
    # Set once its first process has ended, or cannot be waited for. Its slot is kept until the rest have ended.
    exited: Outcome | None = None
    kill_at: float = math.inf


class Attempts:
    def __init__(self, journal: Journal, spool: str, tmpdir: str, cgroups: Cgroups | None = None) -> None:
        become_reaper()
        # Each is by tracking id. A live attempt is in its prologue, is being spawned, runs, or is in its epilogue.
        self.live: dict[int, Record] = {}
        self._running: dict[int, _Running] = {}
        self._active: dict[int, None] = {}  # Those whose first process may be alive.
        self._journal = journal
        self._position = journal.seen.position  # Of the latest orders.
        self._answer, self._heartbeat_due = "", False
        self._ready: dict[int, Job] = {}  # Those that wait for the other parts, or for their stop.
        self._moved: list[Record] = []
        self._cgroups = cgroups
        self._subprocesses = Subprocesses()
        self._tracker = Tracker(cgroups)
        self._files = Files(spool, tmpdir, self._subprocesses)
        self._health = Health(self._subprocesses)
        self._starter = Starter(self._subprocesses, self._files, cgroups, self._spawned)
        self._prologue_epilogue = PrologueEpilogue(self._subprocesses, self._files, cgroups)
        self._sampled = 0.0
        self._log: list[dict[str, Any]] = []
        self._fresh: list[tuple[Attempt, Outcome]] = []
        self._unsynced: dict[Attempt, float] = {}
        self._files.untidy += [*journal.swept_away, *(r for r in journal.records.values() if r.outcome)]
        for record in list(journal.records.values()):
            if record.outcome is None:
                self._adopt(record)

    @property
    def quiet(self) -> bool:
        """Whether there is nothing to watch."""
        return not (self.live or self._unsynced or self._subprocesses.running or self._files.untidy)

    @property
    def results_waiting(self) -> int:
        return len(self._fresh)

    def obey(self, orders: Orders) -> None:
        journal, bundle = self._journal, orders.bundle
        if orders.challenge:
            self._answer, self._heartbeat_due = orders.challenge, True
        if orders.incarnation != journal.incarnation:
            return
        if orders.store != journal.store:
            if journal.store:
                self._move(orders.store, orders.keep)
                return
            journal.join(orders.store, [])
        if orders.position < self._position:
            log.warning("late orders ignored", position=orders.position)
            return
        self._position = orders.position
        self._health.follow(orders.scripts)
        done = [attempt for attempt in orders.forget if (r := journal.records.get(attempt)) and r.outcome]
        # After a launch too, or the next keeper would obey a deposed negotiator that does not know the job.
        if done or orders.launches:
            journal.forget(done, Mark(orders.position, orders.term))
        ready = []
        try:
            for launch, entry in zip(orders.launches, bundle.entries, strict=True):
                if (attempt := launch.attempt) not in journal.records:
                    script = None if entry.script is None else bundle.blobs[entry.script]
                    request, environment = bundle.requests[entry.request], bundle.blobs[entry.environment]
                    name = format_id(attempt.job, orders.server, attempt.index)
                    record = Record(attempt, name, launch.terms, launch.origin.user, node_gpus=orders.gpus)
                    node = orders.node or launch.slots[0].node
                    job = Job(orders.server, launch, entry.spec, request, script, environment, record, node)
                    if self._take(job) and self._may_start(job):
                        ready.append(job)
        finally:
            self._start(ready)
        self._follow([*((launch.attempt, launch.terms) for launch in orders.launches), *orders.terms])

    def reap(self) -> None:
        waited = []
        with suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                waited.append(child)
        # Starters first, as they tell whose the other processes are.
        for pid, status, _ in waited:
            self._subprocesses.reaped(pid, status)
        exited = []
        for pid, status, used in waited:
            if (tracking_id := self._tracker.leaders.pop(pid, None)) is not None:
                exited.append(running := self._running[tracking_id])
                running.exited = note_exit(running.record, status, used)
                del self._active[tracking_id]
        # Whatever a job has left behind is now our child, or is below one.
        strays = self._strays() if exited else set()
        for running in exited:
            if not running.record.stopping:
                running.kill_at = 0
            if running.exited and not strays & {None, running.record.tracking_id}:
                self._close(running.record, running.exited)

    def tick(self) -> None:
        self._subprocesses.tick()
        self._health.tick()
        self._files.tick()
        now = time.monotonic()
        if sample := now - self._sampled >= _SAMPLE_SECONDS:
            self._sampled = now
        watched = {
            tracking_id: running
            for tracking_id, running in self._running.items()
            if _needs_a_look(running, now, sample)
        }
        processes, strays = self._tracker.processes(watched), self._strays()
        for tracking_id, running in watched.items():
            record, own = running.record, processes.get(tracking_id, [])
            if not own and running.exited:
                self._active.pop(tracking_id, None)
                if not strays & {None, tracking_id}:
                    self._close(record, running.exited)
            elif now >= running.kill_at:
                if self._cgroups:
                    self._cgroups.kill(tracking_id)
                send_signal(own, signal.SIGKILL)
            elif own and not record.stopping and (end := limit_passed(record, own, self._cgroups, now)):
                self._stop(running, end, own)
        self._unsynced = {attempt: at for attempt, at in self._unsynced.items() if attempt in self._journal.records}
        if any(at < now - 0.1 for at in self._unsynced.values()):
            self._journal.sync()
            self._unsynced.clear()

    def news(self) -> Report | None:
        logs.info_many(self._log)
        results, self._fresh, self._log = self._fresh, [], []
        # A job that a sick node turns away must not be sent straight back to it.
        if self._heartbeat_due or self._health.changed or (results and self._health.failure):
            return self.heartbeat()
        moved, self._moved = [self._status(record) for record in self._moved if not record.outcome], []
        return Report(self._journal.incarnation, results, moved) if results or moved else None

    def _status(self, record: Record) -> AttemptStatus:
        phase = Phase.SETUP if record.in_prologue else Phase.RUNNING
        idle = time.monotonic() - record.started if record.tracking_id in self._ready else 0.0
        version = record.terms.version
        return AttemptStatus(
            record.attempt, version, record.session, record.cput, record.mem, phase, (), record.gpus, idle
        )

    def heartbeat(self) -> Report:
        now, self._heartbeat_due, self._health.changed = time.monotonic(), False, False
        older = [tracking_id for tracking_id, running in self._running.items() if running.record.started < now - 1]
        for tracking_id, own in self._tracker.processes(older).items():
            measure(self.live[tracking_id], own, self._cgroups)
        return Report(
            self._journal.incarnation,
            [(attempt, record.outcome) for attempt, record in self._journal.records.items() if record.outcome],
            [self._status(record) for record in self.live.values()],
            declared={},
            scripts=self._health.scripts,
            health=self._health.failure,
            cgroups=self._cgroups is not None,
            answer=self._answer,
            format=FORMAT,
            store=self._journal.store,
            seen=self._journal.seen,
        )

    def _move(self, store: str, keep: list[tuple[Attempt, RunLimits]] | None) -> None:
        """To a restored store, which will give out again the numbers of attempts that it does not know."""
        if keep is None:
            return
        known, records = dict(keep), self._journal.records
        strange = [record for record in records.values() if record.attempt not in known]
        if alive := [record for record in strange if not record.outcome]:
            self._follow([(r.attempt, replace(r.terms, version=r.terms.version + 1, stop=True)) for r in alive])
            return
        for attempt in known.keys() & records.keys():
            # Its versions went further than the store remembers. From 0, whatever the store has is sent again.
            records[attempt].terms = replace(known[attempt], version=0)
        self._journal.join(store, [record.attempt for record in strange])
        self._position, self._fresh, self._heartbeat_due = 0, [], True
        log.warning("joined a new or restored store", store=store)

    def _strays(self) -> set[int | None]:
        return self._tracker.strays(self._subprocesses.running, self._active)

    def _take(self, job: Job) -> bool:
        """Notes the attempt. If it cannot be taken yet, the order will come again."""
        record, wanted = job.record, job.here.get("ngpus", 0) if job.record.node_gpus else 0
        taken = {index for other in self.live.values() for index in other.gpus} if wanted else set()
        free = [index for index in range(record.node_gpus) if index not in taken]
        # A job that was deleted by force may still have the GPUs.
        if (wanted > len(free) and taken) or self._health.failure is None:
            return False
        with suppress(CannotStart):
            record.uid = find_user(record.user).uid
        record.tracking_id, record.gpus, record.remove = new_tracking_id(), tuple(free[:wanted]), job.spec.remove
        record.started = time.monotonic()
        record.in_prologue = bool(self._health.scripts and self._health.scripts.prologue)
        self._files.name(record)
        self._journal.note(record)
        self.live[record.tracking_id], self._tracker.uids[record.tracking_id] = record, record.uid
        return True

    def _may_start(self, job: Job) -> bool:
        """At once, and not after a prologue."""
        record, scripts = job.record, self._health.scripts
        assert scripts

        def after_prologue(failure: str) -> None:
            if failure:
                self._close(record, Outcome("turned_away", detail=failure, fault=failure))
            elif record.terms.stop:
                self._close(record, Outcome("stopped"))
            else:
                record.in_prologue, record.started = False, time.monotonic()
                try:
                    self._journal.note(record)
                except OSError as error:
                    after_prologue(f"the keeper cannot write its journal: {error}")
                else:
                    self._start([job])

        if record.terms.stop:
            self._close(record, Outcome("stopped"))
        elif self._health.failure:
            self._close(record, Outcome("turned_away", detail=self._health.failure))
        else:
            return self._prologue_epilogue.open(job, scripts, after_prologue)
        return False

    def _start(self, jobs: list[Job]) -> None:
        due = []
        for job in jobs:
            record, slots = job.record, job.launch.slots
            if len({slot.node for slot in slots}) > 1 or (self._health.scripts and self._health.scripts.prologue):
                self._moved.append(record)
            if record.terms.wait or job.node != slots[0].node:
                self._ready[record.tracking_id] = job
            else:
                record.started = time.monotonic()
                due.append(job)
        self._active |= dict.fromkeys(job.record.tracking_id for job in due)
        self._starter.start(due)

    def _spawned(self, job: Job, spawned: Spawned) -> None:
        record, tracking_id = job.record, job.record.tracking_id
        record.stdout, record.stderr, record.session = spawned.stdout, spawned.stderr, spawned.pid
        if spawned.pid:
            self._running[tracking_id], self._tracker.leaders[spawned.pid] = _Running(record), tracking_id
            self._renote(record)
            self._log.append({"event": "started", "job": record.job_id, "pid": spawned.pid})
            # Its limits may have changed while it was on its way.
            if record.terms.version:
                self._carry_out(self._running[tracking_id], record.terms.signals)
            return
        del self._active[tracking_id]
        if spawned.unsure:
            detail = f"it was killed as it started, if it did: {spawned.error}"
            self._running[tracking_id] = _Running(record, Outcome("lost", LOST_STATUS, detail), kill_at=0)
        elif spawned.fault:
            self._close(record, Outcome("turned_away", detail=spawned.fault[:500], fault=spawned.fault[:500]))
        else:
            self._close(record, Outcome("not_started", NOT_STARTED_STATUS, spawned.error[:500]))

    def _adopt(self, record: Record) -> None:
        """An earlier keeper may have spawned it, so it is never spawned again."""
        self.live[record.tracking_id], self._tracker.uids[record.tracking_id] = record, record.uid
        if record.ended:
            self._close(record, record.ended)
        elif record.in_prologue:
            self._close(record, Outcome("turned_away", detail="its keeper was killed during the prologue"))
        elif self._tracker.processes([record.tracking_id]):
            kill_at = time.monotonic() + GRACE_SECONDS if record.stopping else math.inf
            self._running[record.tracking_id], self._active[record.tracking_id] = (
                _Running(record, _UNKNOWN_END, kill_at),
                None,
            )
        else:
            self._close(record, _UNKNOWN_END)

    def _follow(self, changes: list[tuple[Attempt, RunLimits]]) -> None:
        signals = {}
        for attempt, terms in changes:
            record = self._journal.records.get(attempt)
            if record and not record.outcome and terms.version > record.terms.version:
                signals[record.tracking_id], record.terms = terms.signals[len(record.terms.signals) :], terms
                self._renote(record)
                if job := self._ready.pop(record.tracking_id, None):
                    if terms.stop:
                        self._close(record, Outcome("stopped"))
                    else:
                        self._start([job])
        processes = self._tracker.processes(signals.keys() & self._running.keys())
        for tracking_id, own in processes.items():
            self._carry_out(self._running[tracking_id], signals[tracking_id], own)

    def _carry_out(self, running: _Running, signals: tuple[int, ...], own: list[psutil.Process] | None = None) -> None:
        record = running.record
        own = own or self._tracker.processes([record.tracking_id]).get(record.tracking_id, [])
        for number in signals:
            send_signal(own, number)
        if record.terms.kill:
            running.kill_at = 0
        # One that has just ended by itself keeps its own result.
        if record.terms.stop and own and not record.stopping and record.tracking_id in self._active:
            self._stop(running, Outcome("stopped"), own)

    def _stop(self, running: _Running, outcome: Outcome, processes: list[psutil.Process]) -> None:
        # Given a grace, a job that is over its memory could take the whole node's.
        grace = 0 if outcome.cause == "memory" or running.record.terms.kill else GRACE_SECONDS
        running.record.stopping, running.kill_at = outcome, time.monotonic() + grace
        self._renote(running.record)
        self._log.append({"event": "stopping", "job": running.record.job_id, "cause": outcome.cause})
        send_signal(processes, signal.SIGTERM if grace else signal.SIGKILL)
        send_signal(processes, signal.SIGCONT)

    def _close(self, record: Record, outcome: Outcome) -> None:
        """It has no process left."""
        self._running.pop(record.tracking_id, None)
        if record.ended is None:
            over = measure(record, [], self._cgroups) if self._cgroups else None
            outcome = record.stopping or over or outcome
            walltime = time.monotonic() - record.started
            record.ended = replace(outcome, walltime=walltime, cput=record.cput, mem=record.mem)
        self._prologue_epilogue.close(record, lambda outcome: self._end(record, outcome))
        if record.outcome is None:
            self._renote(record)

    def _end(self, record: Record, outcome: Outcome) -> None:
        del self.live[record.tracking_id], self._tracker.uids[record.tracking_id]
        record.ended, record.outcome = None, outcome
        self._renote(record)
        self._unsynced[record.attempt] = time.monotonic()
        self._fresh.append((record.attempt, outcome))
        line = {"event": "ended", "job": record.job_id, "cause": outcome.cause, "exit_status": outcome.exit_status}
        self._log.append(line)

    def _renote(self, record: Record) -> None:
        """Once an attempt is noted it cannot be repeated, so a full disk need not stop its keeper."""
        try:
            self._journal.note(record)
        except OSError as error:
            log.error("cannot write the journal", job=record.job_id, error=str(error))


def _needs_a_look(running: _Running, now: float, sample: bool) -> bool:
    terms, age = running.record.terms, now - running.record.started
    if running.record.stopping or running.exited or age >= (terms.walltime or math.inf):
        return True
    return sample and age >= _SAMPLE_SECONDS / 2
