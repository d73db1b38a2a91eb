"""Learns how processes ended. The keeper and its workers each reap their own children with this."""

import os
import resource
import signal

from batchbus_agent.keeper.core.events import Answer

# Positions in /proc/PID/stat, from the state on.
_STATE, _THREADS, _IGNORED, _CAUGHT, _EXIT_STATUS = 0, 17, 30, 31, 49
_SIGTERM_BIT = 1 << (signal.SIGTERM - 1)


class Exit(Answer):
    pid: int
    code: int | None  # Negative for a signal, and None if it is lost.
    cput: float = 0.0
    peak: int = 0
    handles_sigterm: bool = False


def reap_children() -> list[Exit]:
    exits = []
    while pid := _ended_child():
        # This can be read only until it is reaped.
        handles = handles_sigterm(pid)
        _, status, used = os.wait4(pid, 0)
        # A child's peak starts from ours, which it shared until its exec.
        peak = used.ru_maxrss * 1024 if used.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
        exits.append(Exit(pid, os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, peak, handles))
    return exits


def _ended_child() -> int:
    try:
        child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return 0
    return child.si_pid if child else 0


def is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def zombie_exit(pid: int) -> Exit | None:
    """Of a process that has ended, and whose parent hangs and so cannot reap it."""
    fields = _stat(pid)
    if not fields or fields[_STATE] != b"Z" or int(fields[_THREADS]) > 1:
        return None
    # Without the right to trace it, its status reads as 0. This link is refused in just that case.
    try:
        os.readlink(f"/proc/{pid}/exe")
    except PermissionError:
        return Exit(pid, None)
    except OSError:
        pass
    return Exit(pid, os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS])), handles_sigterm=handles_sigterm(pid))


def handles_sigterm(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields and (int(fields[_IGNORED]) | int(fields[_CAUGHT])) & _SIGTERM_BIT)


def is_runnable(pid: int) -> bool:
    return _stat(pid)[:1] == [b"R"]


def _stat(pid: int) -> list[bytes]:
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).rpartition(b")")[2].split()
        finally:
            os.close(descriptor)
    except OSError:
        return []
