"""The life of a node's attempts: noted, spawned, stopped when told or out of time, reaped, and remembered."""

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
from batchbus.jobs import LOST_STATUS, NOT_STARTED_STATUS, WALLTIME_STATUS, Outcome
from batchbus.orders import Attempt, Holding, Orders, Report, Terms
from batchbus_agent.journal import Journal, Record
from batchbus_agent.sessions import processes_of, send_signal, usage
from batchbus_agent.spawning import NODE_FILE, SCRIPT_FILE, CannotStart, Job, Spawner

log = structlog.get_logger()
GRACE_SECONDS = 10.0
_UNKNOWN_END = Outcome("lost", LOST_STATUS, "its keeper was killed while it ran, so its exit status is not known")


class _Live(Struct):
    record: Record
    process: subprocess.Popen[bytes] | None  # None for one that an earlier keeper spawned.
    kill_at: float = 0.0
    exited: Outcome | None = None  # Its first process has ended, and the rest may use what is left of the grace.


class Attempts:
    def __init__(self, journal: Journal, spool: str) -> None:
        self.live: dict[int, _Live] = {}  # By session.
        self._journal = journal
        self._files = os.path.join(spool, "jobs")
        os.makedirs(self._files, 0o700, exist_ok=True)
        self._spawner = Spawner()
        self._fresh: list[tuple[Attempt, Outcome]] = []
        self._unsynced: dict[Attempt, float] = {}
        self._ended_sessions: set[int] = set()
        self._tmp = tempfile.gettempdir()
        for record in journal.swept_away:
            _tidy(record)
        for record in list(journal.records.values()):
            if record.outcome is None:
                self._adopt(record)

    @property
    def quiet(self) -> bool:
        """Whether there is nothing to watch."""
        return not (self.live or self._unsynced or self._ended_sessions)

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
                self._start(Job(orders.server, launch, entry.spec, request, script, environment))
        self._follow([*((launch.attempt, launch.terms) for launch in orders.launches), *orders.terms])

    def reap(self) -> None:
        while self.live:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            live = self.live[pid]
            assert live.process
            live.process.returncode = code = os.waitstatus_to_exitcode(status)
            # A child's peak starts from ours, which it shared until its exec.
            if used.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
                live.record.mem = max(live.record.mem, used.ru_maxrss * 1024)
            cput = used.ru_utime + used.ru_stime
            if code >= 0:
                live.exited = Outcome("exit", code, cput=cput)
            else:
                live.exited = Outcome("signal", 128 - code, f"signal {-code} ({signal.strsignal(-code)})", cput=cput)
            if not live.record.stopping:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                self._ended_sessions.add(pid)
                self._end(self.live.pop(pid).record, live.exited)

    def tick(self) -> None:
        now = time.monotonic()
        overdue = [live for live in self.live.values() if _overdue(live.record, now)]
        watched = {s: live for s, live in self.live.items() if live.record.stopping or not live.process}
        processes = processes_of({*watched, *self._ended_sessions, *(live.record.session for live in overdue)})
        for session in self._ended_sessions:
            # If a process with the leader's id is there, the id has been given out again.
            if all(process.pid != session for process in processes.get(session, ())):
                send_signal(processes.get(session, ()), signal.SIGKILL)
        self._ended_sessions.clear()
        for live in overdue:
            self._stop(live, "walltime", processes.get(live.record.session, []))
        for session, live in watched.items():
            if session not in processes and (live.exited or not live.process):
                self._end(self.live.pop(session).record, live.exited or _UNKNOWN_END)
            elif live.record.stopping and now >= live.kill_at:
                send_signal(processes.get(session, ()), signal.SIGKILL)
        self._unsynced = {attempt: at for attempt, at in self._unsynced.items() if attempt in self._journal.records}
        if any(at < now - 0.1 for at in self._unsynced.values()):
            self._journal.sync()
            self._unsynced.clear()

    def news(self) -> Report | None:
        results, self._fresh = self._fresh, []
        return Report(self._journal.incarnation, results) if results else None

    def heartbeat(self) -> Report:
        now = time.monotonic()
        processes = processes_of({session for session, live in self.live.items() if live.record.started < now - 1})
        holding = []
        for session, live in self.live.items():
            cput, mem = usage(processes.get(session, ()))
            live.record.mem = max(live.record.mem, mem)
            holding.append(Holding(live.record.attempt, live.record.terms.version, session, cput, live.record.mem))
        results = [(attempt, record.outcome) for attempt, record in self._journal.records.items() if record.outcome]
        return Report(self._journal.incarnation, results, holding, declared={})

    def _start(self, job: Job) -> None:
        attempt = job.launch.attempt
        job_id = format_id(attempt.job, job.server, attempt.index)
        name = f"{attempt.job}.{secrets.token_hex(6)}"
        terms = Terms(walltime=job.launch.terms.walltime)
        record = Record(attempt, job_id, terms, time.monotonic(), remove=job.spec.remove)
        record.tmpdir, record.files = f"{self._tmp}/batchbus.{name}", f"{self._files}/{name}"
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
        self.live[process.pid] = _Live(record, process)
        self._renote(record)
        log.info("started", job=job_id, pid=process.pid)

    def _adopt(self, record: Record) -> None:
        """An earlier keeper may have spawned it, so it is never spawned again."""
        age = time.monotonic() - record.started
        processes = processes_of({record.session}).get(record.session, [])
        # A leader that is much younger than the attempt only has its id.
        if processes and all(p.pid != record.session or time.time() - p.create_time() > age - 30 for p in processes):
            self.live[record.session] = _Live(record, None, time.monotonic() + GRACE_SECONDS)
        else:
            self._end(record, _UNKNOWN_END)

    def _follow(self, changes: list[tuple[Attempt, Terms]]) -> None:
        records = self._journal.records
        newer = {
            record.session: terms
            for attempt, terms in changes
            if (record := records.get(attempt)) and not record.outcome and terms.version > record.terms.version
        }
        processes = processes_of(newer)
        for session, terms in newer.items():
            live = self.live[session]
            signals, live.record.terms = terms.signals[len(live.record.terms.signals) :], terms
            self._renote(live.record)
            for number in signals:
                send_signal(processes.get(session, ()), number)
            # One that has just ended by itself keeps its own result.
            if terms.stop and not live.record.stopping and session in processes:
                self._stop(live, "stopped", processes[session])

    def _stop(self, live: _Live, why: str, processes: list[psutil.Process]) -> None:
        record = live.record
        record.stopping, live.kill_at = why, time.monotonic() + GRACE_SECONDS
        self._renote(record)
        log.info("stopping", job=record.job_id, why=why)
        if why == "walltime":
            used = int(time.monotonic() - record.started)
            _tell_user(record, f"job killed: walltime {used} exceeded limit {record.terms.walltime}")
        send_signal(processes, signal.SIGTERM)
        send_signal(processes, signal.SIGCONT)

    def _end(self, record: Record, outcome: Outcome) -> None:
        now = time.monotonic()
        if record.stopping == "walltime":
            outcome = Outcome("walltime", WALLTIME_STATUS, cput=outcome.cput)
        elif record.stopping:
            outcome = Outcome("stopped", cput=outcome.cput)
        record.outcome = replace(outcome, walltime=now - record.started, mem=record.mem)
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


def _overdue(record: Record, now: float) -> bool:
    limit = record.terms.walltime
    return limit is not None and not record.stopping and now - record.started >= limit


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
