"""The keeper's children that run a program to its end, such as the site's scripts."""

import gc
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise

from msgspec import Struct

from batchbus_agent.keeper.oom_shield import set_score
from batchbus_agent.keeper.tracking import end_with_parent, memory_file

_MOST_OUTPUT = 64 << 10


class Finished(Struct):
    status: int  # Negative for a signal.
    output: bytes  # The end of it.
    timed_out: bool = False
    began: bool = True

    @property
    def last_line(self) -> str:
        return "".join(self.output.decode(errors="replace").strip().splitlines()[-1:])


class _Child(Struct):
    output: int
    deadline: float
    then: Callable[[Finished], None]


class Subprocesses:
    def __init__(self, oom_score: int) -> None:
        self.running: dict[int, _Child] = {}  # By pid.
        self._oom_score = oom_score

    def start(
        self, work: Callable[[], None], then: Callable[[Finished], None], seconds: float, keep: Iterable[int] = ()
    ) -> None:
        """The child has no descriptor of ours but those in `keep`. `then` gets what it wrote to stdout and stderr."""
        output = -1
        try:
            output = memory_file()
            os.fchmod(output, 0o600)
            pid = os.fork()
        except OSError as error:
            if output >= 0:
                os.close(output)
            then(Finished(1, cannot_fork(error).encode(), began=False))
            return
        if pid == 0:
            try:
                detach(output, keep, self._oom_score)
                work()
                os._exit(0)
            except BaseException as error:
                os.write(2, f"\n{error}\n".encode(errors="replace"))
            finally:
                os._exit(1)
        self.running[pid] = _Child(output, time.monotonic() + seconds, then)

    def reaped(self, pid: int, code: int) -> None:
        if pid in self.running:
            self._finish(pid, code, timed_out=False)

    def tick(self) -> None:
        """One that is late is not waited for, as a hung file system may keep it from dying."""
        for pid in [pid for pid, child in self.running.items() if child.deadline < time.monotonic()]:
            kill_group(pid)
            self._finish(pid, -signal.SIGKILL, timed_out=True)

    def _finish(self, pid: int, status: int, timed_out: bool) -> None:
        child = self.running.pop(pid)
        output = os.pread(child.output, _MOST_OUTPUT, max(os.fstat(child.output).st_size - _MOST_OUTPUT, 0))
        os.close(child.output)
        child.then(Finished(status, output, timed_out))


def cannot_fork(error: OSError) -> str:
    return f"the keeper cannot start a process: {error.strerror}"


def kill_group(pid: int) -> None:
    """The process may not have made its group yet."""
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


def detach(output: int, keep: Iterable[int], oom_score: int) -> None:
    """In a child that the keeper has just forked."""
    end_with_parent()
    # Neither a finaliser nor a signal may use a descriptor's number once it stands for a user's file.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    edges = [2, *sorted(keep), os.sysconf("SC_OPEN_MAX")]
    for after, before in pairwise(edges):
        os.closerange(after + 1, before)
    set_score(oom_score)
