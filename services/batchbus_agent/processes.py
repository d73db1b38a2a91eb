"""Finds the processes of jobs, wherever they have gone.

A job's processes are those in its session, and those with its mark: a number kept as the soft limit on file locks,
which Linux ignores and every child inherits, through setsid, a double fork or an emptied environment. The keeper is
also their reaper, so one that sheds both comes to it as a stray when its parent ends.
"""

import ctypes
import os
import resource
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil
from msgspec import Struct

_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36


class Usage(Struct):
    cput: float = 0.0  # With that of children that have ended.
    mem: int = 0
    largest: int = 0  # The memory of any one process.


def become_reaper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def new_mark() -> int:
    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    return secrets.randbelow(1 << 48 if hard == resource.RLIM_INFINITY else hard + 1)


@contextmanager
def marking(mark: int) -> Iterator[None]:
    """What is spawned inside has the mark."""
    before = resource.getrlimit(_RLIMIT_LOCKS)
    resource.setrlimit(_RLIMIT_LOCKS, (mark, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, before)


def children() -> set[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb") as file:
            return set(map(int, file.read().split()))
    except FileNotFoundError:
        # Some kernels are built without that list, and the whole table must be walked.
        return {child.pid for child in psutil.Process().children()}


def owner_of(pid: int, marks: Container[int], sessions: Mapping[int, int]) -> int | None:
    """The mark of the job that has this process. `sessions` gives the mark for each session."""
    with suppress(OSError):
        if (mark := sessions.get(os.getsid(pid))) is not None:
            return mark
        return mark if (mark := resource.prlimit(pid, _RLIMIT_LOCKS)[0]) in marks else None
    return None


def processes_of(marks: Mapping[int, int]) -> dict[int, list[psutil.Process]]:
    """By mark, the live processes of each job that has any. `marks` gives each one's session, or 0."""
    found: dict[int, list[psutil.Process]] = {}
    sessions = {session: mark for mark, session in marks.items() if session}
    for pid in psutil.pids() if marks else ():
        if (mark := owner_of(pid, marks, sessions)) is not None:
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    found.setdefault(mark, []).append(process)
    return found


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def usage(processes: Iterable[psutil.Process], exact: bool = False) -> Usage:
    """The quick figure for memory counts a shared page once for each process, so it can only be too high."""
    used = Usage()
    for process in processes:
        with suppress(psutil.Error):
            used.cput += sum(process.cpu_times()[:4])
            memory = process.memory_full_info().pss if exact else process.memory_info().rss
            used.mem, used.largest = used.mem + memory, max(used.largest, memory)
    return used
