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
import signal
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.core.events import Usage
from batchbus_agent.keeper.core.record import Record

_RLIMIT_LOCKS = 10
_LOCKS_LINE = re.compile(rb"Max file locks +(\d+)")
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_MFD_CLOEXEC = 1
_DYING_SECONDS = 5.0
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
# What the site's scripts start has this tracking id, and is left alone.
SITE_ID = 1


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


def tracking_ids() -> range:
    """Those that a job can be given."""
    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    return range(SITE_ID + 1, 1 << 48 if hard == resource.RLIM_INFINITY else hard + 1)


@contextmanager
def tracked_as(tracking_id: int) -> Iterator[None]:
    """What is spawned inside has the tracking id."""
    before = resource.getrlimit(_RLIMIT_LOCKS)
    resource.setrlimit(_RLIMIT_LOCKS, (tracking_id, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, before)


def tracking_id_of(pid: int, cgroups: Cgroups | None) -> int:
    """As the process has it, which without cgroups proves nothing. 0 if it has none."""
    if cgroups:
        return cgroups.tracking_id_of(pid) or SITE_ID
    # Even root may lack the right to ask the kernel for another user's limits, and anyone can read this.
    with open(f"/proc/{pid}/limits", "rb", buffering=0) as file:
        match = _LOCKS_LINE.search(file.read(4096))
    return int(match[1]) if match else 0


def is_alive(process: psutil.Process) -> bool:
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


class Tracker:
    """`spawned` gives the parts that may have processes."""

    def __init__(self, cgroups: Cgroups | None, spawned: Callable[[], list[Record]]) -> None:
        # The part of each first process. A session's id is sure to be the job's only until its leader is reaped.
        self.leaders: dict[int, Record] = {}
        self._cgroups = cgroups
        self._spawned = spawned
        self._suspects: dict[int, set[int]] = {}  # For each stray with no tracking id, the jobs that it may be from.
        self._killed: dict[int, float] = {}  # When each of those first was.

    def processes(self, records: Iterable[Record], own: Container[int]) -> dict[int, list[psutil.Process]]:
        """By tracking id, the live processes of each of these parts that has any. `own` has our helpers."""
        found: dict[int, list[psutil.Process]] = {}
        uids = {record.tracking_id: record.uid for record in records}
        for pid in psutil.pids() if uids else ():
            tracking_id = self._owner(pid, uids)
            if tracking_id in uids and pid not in own:
                with suppress(psutil.Error):
                    if is_alive(process := psutil.Process(pid)):
                        found.setdefault(tracking_id, []).append(process)
        return found

    def strays(self, own: Iterable[int]) -> set[int | None]:
        """The tracking ids of the orphans that have come to us. `own` has our other children.

        One with no tracking id is spared while any job that it may be from runs. Then it is killed, and counts as None.
        """
        orphans = _children().difference(self.leaders, own)
        records = self._spawned() if orphans else []
        uids = {record.tracking_id: record.uid for record in records}
        running = {record.tracking_id for record in records if not record.session or record.session in self.leaders}
        owners = {pid: self._owner(pid, uids | {SITE_ID: os.getuid()}) for pid in orphans}
        untracked = [pid for pid, tracking_id in owners.items() if tracking_id is None]
        self._suspects = {pid: self._suspected(pid, uids) & running for pid in untracked}
        now = time.monotonic()
        self._killed = {pid: self._killed.get(pid, now) for pid in untracked if not self._suspects[pid]}
        for pid in untracked:
            # One that is out of our reach, or does not die, must not hold up every job's end.
            if pid not in self._killed or not _kill(pid) or now > self._killed[pid] + _DYING_SECONDS:
                del owners[pid]
        return set(owners.values())

    def _suspected(self, pid: int, uids: Mapping[int, int]) -> set[int]:
        """Its user's jobs. One that has changed its user may be from any."""
        if pid in self._suspects:
            return self._suspects[pid]
        with suppress(psutil.Error):
            uid = psutil.Process(pid).uids().real
            return {tracking_id for tracking_id in uids if uids[tracking_id] == uid} or set(uids)
        return set(uids)

    def _owner(self, pid: int, uids: Mapping[int, int]) -> int | None:
        with suppress(OSError, psutil.Error):
            if (session := os.getsid(pid)) == 0:
                return None  # One of the kernel's many threads.
            if self._cgroups:
                return tracking_id_of(pid, self._cgroups)
            if session in self.leaders:
                return self.leaders[session].tracking_id
            tracking_id = tracking_id_of(pid, None)
            # Anyone can copy a tracking id, to run up another's job's usage. An owner that is not known has the uid -1.
            if tracking_id in uids and uids[tracking_id] in (-1, psutil.Process(pid).uids().real):
                return tracking_id
        return None


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return False
    return True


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
