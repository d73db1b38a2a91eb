"""The life of a node's attempts: noted, spawned, stopped when told or out of time, reaped, and remembered."""

import math
import os
import resource
import secrets
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

import psutil
import structlog
from msgspec import Struct
from msgspec.structs import replace

from batchbus.ids import format_id
from batchbus.jobs import LIMIT_STATUSES, LOST_STATUS, NOT_STARTED_STATUS, Cause, Outcome
from batchbus.orders import Attempt, Holding, Orders, Report, Terms
from batchbus.values import format_size
from batchbus_agent.journal import Journal, Record
from batchbus_agent.processes import (
    Usage,
    become_reaper,
    children,
    new_mark,
    owner_of,
    processes_of,
    send_signal,
    usage,
)
from batchbus_agent.spawning import NODE_FILE, SCRIPT_FILE, CannotStart, Job, Spawner

log = structlog.get_logger()
GRACE_SECONDS = 10.0
_SAMPLE_SECONDS = 0.5
_UNKNOWN_END = Outcome("lost", LOST_STATUS, "its keeper was killed while it ran, so its exit status is not known")


class _Live(Struct):
    record: Record
    process: subprocess.Popen[bytes] | None  # None for one that an earlier keeper spawned.
    kill_at: float = math.inf
    exited: Outcome | None = None  # Its first process has ended, and its slot is kept until the rest have.


class Attempts:
    def __init__(self, journal: Journal, spool: str) -> None:
        become_reaper()
        self.live: dict[int, _Live] = {}  # By mark.
        self._leaders: dict[int, int] = {}  # The mark of each first process that has not been reaped.
        self._suspects: dict[int, set[int]] = {}  # For each stray with no mark, the jobs that it may be from.
        self._sampled = 0.0
        self._journal = journal
        self._files = os.path.join(spool, "jobs")
        os.makedirs(self._files, 0o700, exist_ok=True)
        self._spawner = Spawner()
        self._fresh: list[tuple[Attempt, Outcome]] = []
        self._unsynced: dict[Attempt, float] = {}
        self._tmp = tempfile.gettempdir()
        for record in journal.swept_away:
            _tidy(record)
        for record in list(journal.records.values()):
            if record.outcome is None:
                self._adopt(record)

    @property
    def quiet(self) -> bool:
        """Whether there is nothing to watch."""
        return not (self.live or self._unsynced)

    def obey(self, orders: Orders) -> None:
        journal, bundle = self._journal, orders.bundle
        if orders.incarnation != journal.incarnation or orders.position < journal.position:
            log.warning("late orders ignored", position=orders.position)
            return
        if done := [attempt for attempt in orders.forget if (r := journal.records.get(attempt)) and r.outcome]:
            journal.forget(done, orders.position)
        for launch, entry in zip(orders.launches, bundle.entries, strict=True):
            if launch.attempt not in journal.records:
                script = None if entry.script is None else bundle.blobs[entry.script]
                request, environment = bundle.requests[entry.request], bundle.blobs[entry.environment]
                self._start(Job(orders.server, launch, entry.spec, request, script, environment), orders.gpus)
        self._follow([*((launch.attempt, launch.terms) for launch in orders.launches), *orders.terms])

    def reap(self) -> None:
        exited = []
        with suppress(ChildProcessError):
            while (waited := os.wait4(-1, os.WNOHANG))[0]:
                if (mark := self._leaders.pop(waited[0], None)) is not None:
                    exited.append(live := self.live[mark])
                    _note_exit(live, *waited[1:])
        # Whatever a job has left behind is now our child, or is below one.
        strays = self._strays() if exited else set()
        for live in exited:
            if not live.record.stopping:
                live.kill_at = 0
            if live.exited and not strays & {None, live.record.mark}:
                self._end(self.live.pop(live.record.mark).record, live.exited)

    def tick(self) -> None:
        now = time.monotonic()
        if sample := now - self._sampled >= _SAMPLE_SECONDS:
            self._sampled = now
        watched = [live for live in self.live.values() if _needs_a_look(live, now, sample)]
        processes, strays = self._processes(watched), self._strays()
        for live in watched:
            record, own = live.record, processes.get(live.record.mark, [])
            if not own and (live.exited or not live.process) and None not in strays:
                self._end(self.live.pop(record.mark).record, live.exited or _UNKNOWN_END)
            elif now >= live.kill_at:
                send_signal(own, signal.SIGKILL)
            elif own and not record.stopping and (passed := _limit_passed(record, own, now)):
                self._stop(live, *passed, own)
        self._unsynced = {attempt: at for attempt, at in self._unsynced.items() if attempt in self._journal.records}
        if any(at < now - 0.1 for at in self._unsynced.values()):
            self._journal.sync()
            self._unsynced.clear()

    def news(self) -> Report | None:
        results, self._fresh = self._fresh, []
        return Report(self._journal.incarnation, results) if results else None

    def heartbeat(self) -> Report:
        now = time.monotonic()
        processes = self._processes([live for live in self.live.values() if live.record.started < now - 1])
        holding = []
        for record in (live.record for live in self.live.values()):
            _note_usage(record, usage(processes.get(record.mark, ())))
            holding.append(Holding(record.attempt, record.terms.version, record.session, record.cput, record.mem))
        results = [(attempt, record.outcome) for attempt, record in self._journal.records.items() if record.outcome]
        return Report(self._journal.incarnation, results, holding, declared={})

    def _processes(self, attempts: list[_Live]) -> dict[int, list[psutil.Process]]:
        # A session's id is sure to be the job's only until its leader is reaped.
        records = ((live.record, live.record.session in self._leaders) for live in attempts)
        return processes_of({record.mark: record.session if led else 0 for record, led in records})

    def _strays(self) -> set[int | None]:
        """The marks of the orphans that have come to us.

        One with no mark is spared while any job that it may be from runs. Then it is killed, and counts as None.
        """
        owners = {pid: owner_of(pid, self.live, self._leaders) for pid in children() - self._leaders.keys()}
        unmarked = [pid for pid, mark in owners.items() if mark is None]
        running = set(self._leaders.values()) if unmarked else set()
        self._suspects = {pid: self._suspects.get(pid, running) & running for pid in unmarked}
        for pid, suspects in self._suspects.items():
            if suspects:
                del owners[pid]
                continue
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                owners[pid] = -1  # It is out of our reach, and must not hold up every job's end.
        return set(owners.values())

    def _start(self, job: Job, node_gpus: int) -> None:
        taken = {index for live in self.live.values() for index in live.record.gpus}
        free, wanted = [index for index in range(node_gpus) if index not in taken], job.here.get("ngpus", 0)
        if wanted > len(free) and taken:
            return  # A job that was deleted by force still has them. The order will come again.
        attempt = job.launch.attempt
        job_id = format_id(attempt.job, job.server, attempt.index)
        name = f"{attempt.job}.{secrets.token_hex(6)}"
        terms = replace(job.launch.terms, version=0, stop=False, signals=())
        record = Record(attempt, job_id, terms, time.monotonic(), remove=job.spec.remove)
        record.tmpdir, record.files = f"{self._tmp}/batchbus.{name}", f"{self._files}/{name}"
        record.mark, record.gpus, record.node_gpus = new_mark(), tuple(free[:wanted]), node_gpus
        self._journal.note(record)
        if job.launch.terms.stop:
            self._end(record, Outcome("stopped"))
            return
        try:
            process = self._spawner.spawn(job, record)
        except CannotStart as error:
            self._end(record, Outcome("not_started", NOT_STARTED_STATUS, str(error)[:500]))
            _tell_user(record, f"job could not start: {error}")
            return
        record.session = process.pid
        self.live[record.mark], self._leaders[process.pid] = _Live(record, process), record.mark
        self._renote(record)
        log.info("started", job=job_id, pid=process.pid)

    def _adopt(self, record: Record) -> None:
        """An earlier keeper may have spawned it, so it is never spawned again."""
        if processes_of({record.mark: 0}):
            self.live[record.mark] = _Live(
                record, None, time.monotonic() + GRACE_SECONDS if record.stopping else math.inf
            )
        else:
            self._end(record, _UNKNOWN_END)

    def _follow(self, changes: list[tuple[Attempt, Terms]]) -> None:
        records = self._journal.records
        newer = {
            record.mark: terms
            for attempt, terms in changes
            if (record := records.get(attempt)) and not record.outcome and terms.version > record.terms.version
        }
        processes = self._processes([self.live[mark] for mark in newer])
        for mark, terms in newer.items():
            live = self.live[mark]
            signals, live.record.terms = terms.signals[len(live.record.terms.signals) :], terms
            self._renote(live.record)
            for number in signals:
                send_signal(processes.get(mark, ()), number)
            # One that has just ended by itself keeps its own result.
            if terms.stop and not live.record.stopping and not live.exited and mark in processes:
                self._stop(live, "stopped", "", processes[mark])

    def _stop(self, live: _Live, cause: Cause, detail: str, processes: list[psutil.Process]) -> None:
        record = live.record
        # Given a grace, a job that is over its memory could take the whole node's.
        grace = 0 if cause == "memory" else GRACE_SECONDS
        record.stopping, live.kill_at = Outcome(cause, LIMIT_STATUSES.get(cause), detail), time.monotonic() + grace
        self._renote(record)
        log.info("stopping", job=record.job_id, cause=cause)
        if detail:
            _tell_user(record, f"job killed: {detail}")
        send_signal(processes, signal.SIGTERM if grace else signal.SIGKILL)
        send_signal(processes, signal.SIGCONT)

    def _end(self, record: Record, outcome: Outcome) -> None:
        now, outcome = time.monotonic(), record.stopping or outcome
        record.outcome = replace(outcome, walltime=now - record.started, cput=record.cput, mem=record.mem)
        self._renote(record)
        self._unsynced[record.attempt] = now
        self._fresh.append((record.attempt, record.outcome))
        log.info("ended", job=record.job_id, cause=outcome.cause, exit_status=outcome.exit_status)
        _tidy(record)
        for letter, path in (("o", record.stdout), ("e", record.stderr)):
            if letter in record.remove and outcome.succeeded and os.path.isfile(path):
                with suppress(OSError):
                    os.unlink(path)

    def _renote(self, record: Record) -> None:
        """Once an attempt is noted it cannot be repeated, so a full disk need not stop its keeper."""
        try:
            self._journal.note(record)
        except OSError as error:
            log.error("cannot write the journal", job=record.job_id, error=str(error))


def _note_exit(live: _Live, status: int, used: resource.struct_rusage) -> None:
    assert live.process
    live.process.returncode = code = os.waitstatus_to_exitcode(status)
    # A child's peak starts from ours, which it shared until its exec.
    peak = used.ru_maxrss * 1024 if used.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
    _note_usage(live.record, Usage(used.ru_utime + used.ru_stime, peak))
    killed = Outcome("signal", 128 - code, f"signal {-code} ({signal.strsignal(-code)})") if code < 0 else None
    live.exited = killed or Outcome("exit", code)


def _note_usage(record: Record, used: Usage) -> None:
    record.cput, record.mem = max(record.cput, used.cput), max(record.mem, used.mem)


def _needs_a_look(live: _Live, now: float, sample: bool) -> bool:
    terms, age = live.record.terms, now - live.record.started
    if live.record.stopping or live.exited or not live.process or age >= (terms.walltime or math.inf):
        return True
    return sample and age >= _SAMPLE_SECONDS / 2 and bool(terms.mem or terms.pmem or terms.cput)


def _limit_passed(record: Record, processes: list[psutil.Process], now: float) -> tuple[Cause, str] | None:
    terms, used = record.terms, usage(processes)
    if used.mem > (terms.mem or math.inf) or used.largest > (terms.pmem or math.inf):
        used = usage(processes, exact=True)
    _note_usage(record, used)
    for name, amount, limit in (("mem", used.mem, terms.mem), ("pmem", used.largest, terms.pmem)):
        if limit and amount > limit:
            return "memory", f"{name} {amount // 1024}kb exceeded limit {format_size(limit)}"
    if terms.walltime is not None and (age := now - record.started) >= terms.walltime:
        return "walltime", f"walltime {int(age)} exceeded limit {terms.walltime}"
    return (
        ("cput", f"cput {math.ceil(record.cput)} exceeded limit {terms.cput}") if 0 < terms.cput < record.cput else None
    )


def _tell_user(record: Record, text: str) -> None:
    with suppress(OSError):
        descriptor = os.open(record.stderr, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
        with open(descriptor, "w") as file:
            file.write(f"=>> PBS: {text}\n")


def _tidy(record: Record) -> None:
    for suffix in (NODE_FILE, SCRIPT_FILE):
        with suppress(OSError):
            os.unlink(record.files + suffix)
    try:
        os.rmdir(record.tmpdir)
    except FileNotFoundError:
        pass
    except OSError:
        # It may hold a million files, and other jobs must not wait for that.
        threading.Thread(target=shutil.rmtree, args=(record.tmpdir, True)).start()
