"""The processes of jobs. Each job leads a session, and its processes are those in it."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil


def processes_of(sessions: Collection[int]) -> dict[int, list[psutil.Process]]:
    """The live processes of each session that has any, from one walk of the process table."""
    found: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids() if sessions else ():
        with suppress(OSError, psutil.Error):
            if (session := os.getsid(pid)) in sessions and session:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.setdefault(session, []).append(process)
    return found


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def usage(processes: Iterable[psutil.Process]) -> tuple[float, int]:
    """Seconds of cpu, with that of children that have ended, and bytes of memory."""
    seconds, memory = 0.0, 0
    for process in processes:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
    return seconds, memory
