"""Hands tasks to workers, so that one which hangs holds up no other and can be given up for certain.

A fork of Python costs several spawns, so a worker lives for as long as its kind of task keeps coming. When one stalls,
the tasks behind it are taken back and spread over new workers. A worker reaps the jobs that it has spawned, and when it
exits those that still run pass to the keeper.
"""

import itertools
import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct

from batchbus.messages.node_protocol import Attempt
from batchbus_agent.keeper.connection import Connection, Loop
from batchbus_agent.keeper.core.events import Abandoned, NotStarted, Started, TaskAnswer
from batchbus_agent.keeper.core.instructions import Deliver, Prepare, Probe, Start, Task, Tidy
from batchbus_agent.keeper.core.record import Owner
from batchbus_agent.keeper.files import Files
from batchbus_agent.keeper.reaping import Exit, is_child, is_runnable, zombie_exit
from batchbus_agent.keeper.subprocesses import cannot_fork, detach, kill_group
from batchbus_agent.keeper.worker import MOST_TASKS, TICKETS_A_TASK, Worker, runs_as

_STALLED_SECONDS = 0.3
_IDLE_SECONDS = 1.0
_EXIT_SECONDS = 5.0
_UNAWAITED_SECONDS = 600.0  # For a task that no part will give up on.
_MOST_SPREAD = 32
# A worker spends much of its time waiting for an exec, so a backlog of jobs' tasks is shared.
_SHARED_BACKLOG, _WORKERS_A_BACKLOG = 4, 2
_MOST_DEATHS = 10  # Of workers, at one task. A job can kill all of its owner's processes.
_ANSWERS: msgspec.msgpack.Decoder[TaskAnswer | Exit] = msgspec.msgpack.Decoder(TaskAnswer | Exit)
_ENCODER = msgspec.msgpack.Encoder()
# Whom its worker becomes, its kind of task, and a number. Tidying and probes must delay no job.
_Lane = tuple[Owner | str | None, str, int]
_KINDS: dict[type, str] = {Prepare: "job", Start: "job", Deliver: "job", Tidy: "tidy"}


class _Entry(Struct, eq=False, gc=False):
    task: Task
    deadline: float = math.inf
    deaths: int = 0


class _Handle(Struct, eq=False):
    """The keeper's side of a worker."""

    pid: int
    connection: Connection
    tickets: int
    ticket_slot: int | None  # The end of that pipe that we write to. None once it is to get no more tasks.
    progressed: float
    entries: deque[_Entry]  # Those that it has not answered.
    user: str = ""  # Whom it has become, if not the keeper's own.
    children: set[int] = set()
    killed: bool = False


class WorkerPool:
    """`on_answer` hears once of each task."""

    def __init__(
        self,
        loop: Loop,
        files: Files,
        oom_score: int,
        on_answer: Callable[[TaskAnswer | Abandoned], None],
        on_exit: Callable[[Exit], None],
    ) -> None:
        self.workers: dict[int, _Handle] = {}  # By pid, until they are reaped.
        self._loop = loop
        self._files = files
        self._oom_score = oom_score
        self._on_answer = on_answer
        self._on_exit = on_exit
        self._current: dict[_Lane, _Handle] = {}
        self._waiting: dict[_Lane, deque[_Entry]] = {}
        self._turns = itertools.cycle(range(_WORKERS_A_BACKLOG))

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(worker.entries for worker in self.workers.values())

    @property
    def depth(self) -> int:
        """The most tasks, of those that a job waits for, that any worker which is not stalled has yet to do."""
        return max((len(worker.entries) for lane, worker in self._current.items() if lane[1] != "tidy"), default=0)

    @property
    def has_workers(self) -> bool:
        """But for those that were killed and have not died, unless a job's status is still to come from one."""
        return bool(self._waiting) or any(worker.children or not worker.killed for worker in self.workers.values())

    def submit(self, task: Task) -> None:
        deadline = math.inf if task.attempt else time.monotonic() + _UNAWAITED_SECONDS
        self._queue(_Entry(task, deadline))

    def flush(self) -> None:
        for lane, entries in list(self._waiting.items()):
            worker = self._current.get(lane) or self._fork_for(entries)
            if worker:
                self._current[lane] = worker
                self._give(worker, entries)
            if not entries:
                del self._waiting[lane]

    def give_up(self, attempt: Attempt) -> None:
        self._abandon(lambda entry: entry.task.attempt == attempt)

    def hear_all(self) -> None:
        for worker in list(self.workers.values()):
            self._hear(worker)

    def retire_idle(self) -> None:
        for worker in self.workers.values():
            if not worker.entries and worker.ticket_slot is not None:
                self._retire(worker)

    def dismiss(self, user: str) -> bool:
        """The idle workers that run as that user. True once they have gone, or should have."""
        now, gone = time.monotonic(), True
        for worker in self.workers.values():
            if worker.user == user and not worker.entries:
                if worker.ticket_slot is not None:
                    self._retire(worker)
                gone = gone and now > worker.progressed + 2 * _IDLE_SECONDS
        return gone

    def tick(self) -> None:
        now = time.monotonic()
        self._abandon(lambda entry: entry.deadline < now)
        for worker in list(self.workers.values()):
            quiet = now - worker.progressed
            if quiet < _STALLED_SECONDS:
                continue
            if worker.entries:
                # One that is only short of cpu would not be helped by more processes.
                if worker.ticket_slot is not None and not is_runnable(worker.pid):
                    self._spread(self._recall(worker))
            elif worker.ticket_slot is not None and quiet > _IDLE_SECONDS:
                self._retire(worker)
            elif quiet > _EXIT_SECONDS and not worker.killed:
                self._kill(worker)
            if worker.ticket_slot is None:
                self._look_for_zombies(worker, hopeless=worker.killed and now > worker.progressed + _EXIT_SECONDS)

    def reaped(self, exits: list[Exit]) -> None:
        """Of all children that the keeper has just reaped. A job may be among them before we have heard its pid."""
        self.hear_all()
        pids = {exit.pid for exit in exits}
        for pid in pids & self.workers.keys():
            worker = self.workers[pid]
            self._bury(worker)
            for child in worker.children - pids:
                if not is_child(child):
                    self._on_exit(Exit(child, None))  # It was killed between reaping this and telling us.

    def _queue(self, entry: _Entry) -> None:
        owner, kind = runs_as(entry.task), _KINDS.get(type(entry.task), "other")
        lane = owner, kind, 0
        if kind == "job" and self._backlog(lane) >= _SHARED_BACKLOG:
            lane = owner, kind, next(self._turns)
        if lane not in self._waiting:
            self._waiting[lane] = deque()
        self._waiting[lane].append(entry)

    def _backlog(self, lane: _Lane) -> int:
        worker = self._current.get(lane)
        return len(self._waiting.get(lane, ())) + (len(worker.entries) if worker else 0)

    def _fork_for(self, entries: deque[_Entry]) -> _Handle | None:
        """If there can be no worker, a start fails at once, and a clean-up stays in `entries` for a later try."""
        owner = runs_as(entries[0].task)
        try:
            return self._fork(owner.name if isinstance(owner, Owner) else owner or "")
        except OSError as error:
            for entry in list(entries):
                if not isinstance(entry.task, Deliver | Tidy):
                    entries.remove(entry)
                    self._on_answer(Abandoned(entry.task, False, cannot_fork(error)))
            return None

    def _fork(self, user: str) -> _Handle:
        ours, theirs = socket.socketpair()
        pipe: tuple[int, ...] = ()
        try:
            pipe = tickets, ticket_slot = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            pid = os.fork()
        except OSError:
            ours.close()
            theirs.close()
            for descriptor in pipe:
                os.close(descriptor)
            raise
        if pid == 0:
            try:
                # Not the keeper's log, which a job could name as /dev/stdout.
                detach(os.open(os.devnull, os.O_WRONLY), (theirs.fileno(), tickets), self._oom_score)
                Worker(theirs, tickets, self._files).run()
                os._exit(0)
            finally:
                os._exit(1)
        theirs.close()
        connection = Connection(self._loop, ours, lambda: self._hear(worker))
        worker = _Handle(pid, connection, tickets, ticket_slot, time.monotonic(), deque(), user)
        self.workers[pid] = worker
        return worker

    def _give(self, worker: _Handle, entries: deque[_Entry]) -> None:
        """As many as it has room for."""
        assert worker.ticket_slot is not None
        before = len(worker.entries)
        while entries and len(worker.entries) < MOST_TASKS:
            entry = entries.popleft()
            task, cgroup = entry.task, None
            if isinstance(task, Start) and self._files.cgroups:
                try:
                    cgroup = self._files.cgroups.entrance(task.record.tracking_id)
                except OSError as error:
                    self._on_answer(NotStarted(task.attempt, "turned_away", f"its cgroup cannot be opened: {error}"))
                    continue
            worker.connection.queue(_ENCODER.encode(task), cgroup)
            worker.entries.append(entry)
        if before == 0:
            worker.progressed = time.monotonic()
        os.write(worker.ticket_slot, bytes(TICKETS_A_TASK * (len(worker.entries) - before)))
        worker.connection.flush()

    def _hear(self, worker: _Handle) -> None:
        for data in worker.connection.receive():
            answer = _ANSWERS.decode(data)
            if isinstance(answer, Exit):
                if answer.pid in worker.children:
                    worker.children.remove(answer.pid)
                    self._on_exit(answer)
            elif worker.entries:  # Or else its task has been abandoned.
                worker.entries.popleft()
                worker.progressed = time.monotonic()
                if isinstance(answer, Started):
                    worker.children.add(answer.pid)
                self._on_answer(answer)

    def _recall(self, worker: _Handle) -> deque[_Entry]:
        """Takes back the tasks that it has not begun. It exits after the one that it is at."""
        recalled: deque[_Entry] = deque()
        if worker.ticket_slot is not None:
            unbegun, under_way = divmod(_take_tickets(worker), TICKETS_A_TASK)
            os.write(worker.ticket_slot, bytes(under_way))
            for _ in range(unbegun):
                recalled.appendleft(worker.entries.pop())
            self._retire(worker)
        self._hear(worker)
        return recalled

    def _retire(self, worker: _Handle) -> None:
        assert worker.ticket_slot is not None
        os.close(worker.ticket_slot)
        worker.ticket_slot = None
        worker.connection.finish_sending()
        self._current = {lane: other for lane, other in self._current.items() if other is not worker}

    def _spread(self, entries: deque[_Entry]) -> None:
        """Many may hang for the same reason, and should do so side by side."""
        count = min(len(entries), _MOST_SPREAD)
        for share in [deque(list(entries)[start::count]) for start in range(count)]:
            if worker := self._fork_for(share):
                self._give(worker, share)
            for entry in share:
                self._queue(entry)

    def _abandon(self, is_meant: Callable[[_Entry], bool]) -> None:
        for worker in list(self.workers.values()):
            if any(map(is_meant, worker.entries)):
                for entry in self._recall(worker):
                    self._queue(entry)
                if worker.entries and is_meant(worker.entries[-1]):
                    committed = _take_tickets(worker) == 0
                    self._kill(worker)
                    self._hear(worker)
                    if worker.entries:
                        self._on_answer(Abandoned(worker.entries.pop().task, committed))
        for lane, entries in list(self._waiting.items()):
            for entry in list(filter(is_meant, entries)):
                entries.remove(entry)
                self._on_answer(Abandoned(entry.task, False))
            if not entries:
                del self._waiting[lane]

    def _kill(self, worker: _Handle) -> None:
        kill_group(worker.pid)
        worker.killed, worker.progressed = True, time.monotonic()

    def _look_for_zombies(self, worker: _Handle, hopeless: bool) -> None:
        """A status that we may not read is waited for, until it is clear that the worker will neither tell nor die."""
        for pid in list(worker.children):
            exit = zombie_exit(pid)
            if exit and (exit.code is not None or hopeless):
                worker.children.remove(pid)
                self._on_exit(exit)

    def _bury(self, worker: _Handle) -> None:
        for entry in self._recall(worker):
            self._queue(entry)
        committed = _take_tickets(worker) == 0
        for entry in worker.entries:
            entry.deaths += 1
            repeatable = not committed or not isinstance(entry.task, Prepare | Start)
            if repeatable and entry.deaths < _MOST_DEATHS and not isinstance(entry.task, Probe):
                self._queue(entry)
            else:
                self._on_answer(Abandoned(entry.task, committed, "the keeper's worker was killed"))
        del self.workers[worker.pid]
        worker.connection.close()
        os.close(worker.tickets)


def _take_tickets(worker: _Handle) -> int:
    with suppress(BlockingIOError):
        return len(os.read(worker.tickets, TICKETS_A_TASK * MOST_TASKS))
    return 0
