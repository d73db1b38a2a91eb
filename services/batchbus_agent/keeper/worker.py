"""A worker's process: it does, one after another, the tasks that could hang the keeper.

It takes a ticket from a pipe before it begins a task, and another at the task's point of no return. The keeper can take
the rest back at any time. It then knows just how far the worker has got, and that it will get no further.
"""

import array
import os
import select
import signal
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from batchbus_agent.keeper import adoption, output_files
from batchbus_agent.keeper.connection import frame, take_frames
from batchbus_agent.keeper.core.events import Answer, Done, Found, NotStarted, Prepared, Probed
from batchbus_agent.keeper.core.instructions import Deliver, Prepare, Probe, Search, Start, Task, Tidy
from batchbus_agent.keeper.core.record import Owner
from batchbus_agent.keeper.files import Files, NodeTrouble
from batchbus_agent.keeper.reaping import reap_children
from batchbus_agent.keeper.spawning import spawn
from batchbus_agent.keeper.tracking import end_with_parent, hide_memory
from batchbus_agent.keeper.users import CannotStart, become, find_owner

TICKETS_A_TASK = 2
MOST_TASKS = 128  # At a time. A message takes at most 253 descriptors.
_READ_BYTES = 128 << 10
_TASKS: msgspec.msgpack.Decoder[Task] = msgspec.msgpack.Decoder(Task)
_ENCODER = msgspec.msgpack.Encoder()


def runs_as(task: Task) -> Owner | str | None:
    """Whom a task's worker must become. None stands for the keeper's own user."""
    if not isinstance(task, Start | Search | Deliver):
        return None
    owner = task.owner
    if isinstance(owner, Owner) and owner.uid == os.getuid() and (owner.gid == os.getgid() or owner.uid != 0):
        return None
    return owner


class Worker:
    """All of its tasks have the same `runs_as`."""

    def __init__(self, keeper: socket.socket, tickets: int, files: Files) -> None:
        self._keeper = keeper
        self._tickets = tickets
        self._files = files
        self._cgroups: deque[int] = deque()  # The entrance for each Start.
        self._became: Owner | None = None
        self._committed = False
        self._has_spawned = False
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # At a shutdown it must live to say how its jobs ended.
        signal.signal(signal.SIGTERM, _do_nothing)

    def run(self) -> None:
        for task in self._tasks():
            self._take_ticket()
            self._committed = False
            opened: list[int] = []
            answer = self._attempt(task, opened)
            self._commit()
            self._tell([answer, *reap_children()] if self._has_spawned else [answer])
            for descriptor in opened:
                with suppress(OSError):
                    os.close(descriptor)

    def _attempt(self, task: Task, opened: list[int]) -> Answer:
        try:
            return self._do(task, opened)
        except NodeTrouble as trouble:
            return (
                Probed(str(trouble)) if task.attempt is None else NotStarted(task.attempt, "turned_away", str(trouble))
            )
        except (CannotStart, OSError, ValueError) as error:
            match task:
                case Prepare() | Start():
                    return NotStarted(task.attempt, "start_failed", str(error))
                case Search():
                    return Found(task.attempt, task.tracking_id)
                case Probe():
                    return Probed(str(error))
            return Done(task.attempt)

    def _do(self, task: Task, opened: list[int]) -> Answer:
        match task:
            case Prepare():
                owner = find_owner(task.user, task.group)
                if not task.name:
                    return Prepared(task.attempt, owner)
                self._commit()
                self._files.make(task, owner)
                return Prepared(task.attempt, owner, self._files.start_of_paths(task.name, owner.uid))
            case Start():
                cgroup = self._cgroups.popleft() if self._files.cgroups else None
                if cgroup is not None:
                    opened.append(cgroup)
                self._become(task)
                self._has_spawned = True
                return spawn(task, cgroup, self._commit, opened)
            case Search():
                self._become(task)
                return adoption.search(task, self._files)
            case Deliver():
                output_files.deliver(task, self._become(task).home)
                return Done(task.attempt)
            case Tidy():
                self._files.remove(task)
                return Done(task.attempt)
            case Probe():
                uid = os.getuid()
                with suppress(CannotStart):
                    uid = find_owner(task.user).uid
                self._files.probe(uid)
                return Probed("")

    def _become(self, task: Start | Search | Deliver) -> Owner:
        """For good, and before it touches any path that a user named."""
        if self._became:
            return self._became
        owner = task.owner if isinstance(task.owner, Owner) else find_owner(task.owner)
        if runs_as(task) is not None:
            become(owner.uid, owner.gid, owner.groups)
            # A change of user has undone this.
            end_with_parent()
            hide_memory()
            self._became = owner
        return owner

    def _commit(self) -> None:
        if not self._committed:
            self._take_ticket()
            self._committed = True

    def _take_ticket(self) -> None:
        while True:
            try:
                if not os.read(self._tickets, 1):
                    os._exit(0)
                return
            except BlockingIOError:
                _wait_for(self._tickets)

    def _tasks(self) -> Iterator[Task]:
        buffer, size = bytearray(), array.array("i").itemsize
        while True:
            if self._has_spawned:
                self._reap_until_told()
            data, rights, _, _ = self._keeper.recvmsg(
                _READ_BYTES, socket.CMSG_SPACE(MOST_TASKS * size), socket.MSG_CMSG_CLOEXEC
            )
            for _, _, descriptors in rights:
                self._cgroups.extend(array.array("i", descriptors))
            if not data:
                return  # Its children pass to the keeper.
            buffer += data
            yield from map(_TASKS.decode, take_frames(buffer))

    def _reap_until_told(self) -> None:
        """SIGCHLD is handled only here, as it would interrupt a task's calls to some file systems."""
        signal.signal(signal.SIGCHLD, _do_nothing)
        while True:
            self._tell(list(reap_children()))
            if self._keeper.fileno() in _wait_for(self._keeper.fileno(), self._wakeups):
                break
            os.read(self._wakeups, 4096)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _tell(self, answers: list[Answer]) -> None:
        if answers:
            self._keeper.sendall(b"".join([frame(_ENCODER.encode(answer)) for answer in answers]))


def _wait_for(*descriptors: int) -> list[int]:
    """Not with select, which takes no descriptor above 1023."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll()]


def _do_nothing(*_: object) -> None:
    """Unlike SIG_IGN, jobs do not inherit this."""
