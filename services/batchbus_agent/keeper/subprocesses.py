"""Work that the keeper gives to a child, as it needs another user's rights or may hang."""

import gc
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from msgspec import Struct

from batchbus_agent.keeper.tracking import end_with_parent, hide_memory, memory_file
from batchbus_agent.keeper.users import User

_MOST_OUTPUT = 64 << 20


class Done(Struct):
    status: int  # Negative for a signal.
    output: bytes
    timed_out: bool = False
    began: bool = True


class _Child(Struct):
    output: int
    deadline: float
    then: Callable[[Done], object]
    progress: Callable[[bytes], None] | None

    def read(self) -> bytes:
        return os.pread(self.output, min(os.fstat(self.output).st_size, _MOST_OUTPUT), 0)


class Subprocesses:
    def __init__(self) -> None:
        self.running: dict[int, _Child] = {}  # By pid.

    def start(
        self,
        work: Callable[[], object],
        then: Callable[[Done], object],
        *,
        user: User | None = None,
        gid: int | None = None,
        seconds: float = math.inf,
        keep: tuple[int, ...] = (),
        progress: Callable[[bytes], None] | None = None,
    ) -> None:
        """The child has no descriptor of ours but those in `keep`.

        `then` gets what it wrote to stdout and stderr, and `progress` gets all of that so far, at each tick.
        """
        output = -1
        try:
            os.fchmod(output := memory_file(), 0o600)
            pid = os.fork()
        except OSError as error:
            if output >= 0:
                os.close(output)
            then(Done(1, f"cannot start a process: {error.strerror}".encode(), began=False))
            return
        if pid == 0:
            try:
                _detach(output, keep)
                if user:
                    user.become(gid)
                hide_memory()
                end_with_parent()
                work()
                os._exit(0)
            except BaseException as error:
                os.write(2, f"\n{error}\n".encode(errors="replace"))
            finally:
                os._exit(1)
        self.running[pid] = _Child(output, time.monotonic() + seconds, then, progress)

    def reaped(self, pid: int, status: int) -> None:
        if pid in self.running:
            self._finish(pid, os.waitstatus_to_exitcode(status), timed_out=False)

    def tick(self) -> None:
        """One that is late is not waited for, as a hung file system may keep it from dying."""
        for child in list(self.running.values()):
            if child.progress:
                child.progress(child.read())
        for pid in [pid for pid, child in self.running.items() if child.deadline < time.monotonic()]:
            for kill in (os.killpg, os.kill):
                with suppress(OSError):
                    kill(pid, signal.SIGKILL)
            self._finish(pid, -signal.SIGKILL, timed_out=True)

    def _finish(self, pid: int, status: int, timed_out: bool) -> None:
        child = self.running.pop(pid)
        output = child.read()
        os.close(child.output)
        child.then(Done(status, output, timed_out))


def _detach(output: int, keep: tuple[int, ...]) -> None:
    # Neither a finaliser nor a signal may use a descriptor's number once it stands for a user's file.
    gc.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    edges = [2, *sorted(keep), os.sysconf("SC_OPEN_MAX")]
    for after, before in pairwise(edges):
        os.closerange(after + 1, before)
