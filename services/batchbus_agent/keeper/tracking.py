"""Finds the processes of jobs, wherever they have gone.

With cgroups, a job's processes are those in its group. Without, they are those in its session, and those of its owner
with its tracking id: a number kept as the soft limit on file locks, which Linux ignores and every child inherits,
through setsid, a double fork or an emptied environment. The keeper is also their reaper, so one that sheds both comes
to it as a stray when its parent ends.
"""

import ctypes
import os
import re
import resource
import secrets
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil
from msgspec import Struct

from batchbus_agent.cgroups import Cgroups

_RLIMIT_LOCKS = 10
_LOCKS_LINE = re.compile(rb"Max file locks +(\d+)")
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
# What the site's scripts start has this tracking id, and is left alone.
SITE_ID = 1


class Usage(Struct):
    cput: float = 0.0  # With that of children that have ended.
    mem: int = 0
    largest: int = 0  # The memory of any one process.


def become_reaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def hide_memory() -> None:
    """From the user that this process runs as: it holds other users' scripts."""
    _prctl(_PR_SET_DUMPABLE, 0)


def memory_file() -> int:
    """A file that needs no disk. Pythons that were built for an old C library, as conda's are, lack os.memfd_create."""
    descriptor: int = _libc.memfd_create(b"batchbus", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def new_tracking_id() -> int:
    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    return SITE_ID + 1 + secrets.randbelow(1 << 48 if hard == resource.RLIM_INFINITY else hard - SITE_ID)


@contextmanager
def tracked_as(tracking_id: int) -> Iterator[None]:
    """What is spawned inside has the tracking id."""
    before = resource.getrlimit(_RLIMIT_LOCKS)
    resource.setrlimit(_RLIMIT_LOCKS, (tracking_id, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, before)


class Tracker:
    def __init__(self, cgroups: Cgroups | None) -> None:
        self.uids = {SITE_ID: os.getuid()}  # Of each tracking id's owner.
        # The tracking id of each first process. A session's id is sure to be the job's only until its leader is reaped.
        self.leaders: dict[int, int] = {}
        self._cgroups = cgroups
        self._suspects: dict[int, set[int]] = {}  # For each stray with no tracking id, the jobs that it may be from.

    def processes(self, tracking_ids: Iterable[int]) -> dict[int, list[psutil.Process]]:
        """By tracking id, the live processes of each of these jobs that has any."""
        found: dict[int, list[psutil.Process]] = {}
        wanted = set(tracking_ids)
        for pid in psutil.pids() if wanted else ():
            if (tracking_id := self._owner(pid)) in wanted:
                with suppress(psutil.Error):
                    if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        found.setdefault(tracking_id, []).append(process)
        return found

    def strays(self, own: Iterable[int], running: Mapping[int, object]) -> set[int | None]:
        """The tracking ids of the orphans that have come to us. `own` has our other children.

        One with no tracking id is spared while any job that it may be from runs. Then it is killed, and counts as None.
        """
        owners = {pid: self._owner(pid) for pid in _children().difference(self.leaders, own)}
        untracked = [pid for pid, tracking_id in owners.items() if tracking_id is None]
        self._suspects = {
            pid: (self._suspects.get(pid) or self._suspected(pid, running)) & running.keys() for pid in untracked
        }
        for pid, suspects in self._suspects.items():
            if suspects:
                del owners[pid]
                continue
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                del owners[pid]  # It is out of our reach, and must not hold up every job's end.
        return set(owners.values())

    def _suspected(self, pid: int, running: Mapping[int, object]) -> set[int]:
        """Its user's jobs. One that has changed its user may be from any."""
        if pid in self._suspects:
            return set()
        with suppress(psutil.Error):
            if (uid := psutil.Process(pid).uids().real) in (self.uids[m] for m in self.uids if m != SITE_ID):
                return {tracking_id for tracking_id in running if self.uids[tracking_id] == uid}
        return set(running)

    def _owner(self, pid: int) -> int | None:
        with suppress(OSError, psutil.Error):
            if (session := os.getsid(pid)) == 0:
                return None  # One of the kernel's many threads.
            if self._cgroups:
                return self._cgroups.tracking_id_of(pid) or SITE_ID
            if (tracking_id := self.leaders.get(session)) is not None:
                return tracking_id
            # Even root may lack the right to ask the kernel for another user's limits, and anyone can read this.
            with open(f"/proc/{pid}/limits", "rb", buffering=0) as file:
                tracking_id = int(match[1]) if (match := _LOCKS_LINE.search(file.read(4096))) else 0
            # Anyone can copy a tracking id too, to run up another's job's usage.
            if tracking_id in self.uids and psutil.Process(pid).uids().real == self.uids[tracking_id]:
                return tracking_id
        return None


def _children() -> set[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb") as file:
            return set(map(int, file.read().split()))
    except FileNotFoundError:
        # Some kernels are built without that list, and the whole table must be walked.
        return {child.pid for child in psutil.Process().children()}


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
            memory = process.memory_info().rss
            # A process can hide the exact figure, and must not gain by it.
            with suppress(psutil.AccessDenied):
                memory = process.memory_full_info().pss if exact else memory
            used.mem, used.largest = used.mem + memory, max(used.largest, memory)
    return used
