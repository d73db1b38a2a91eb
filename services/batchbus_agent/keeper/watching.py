"""Looks at parts' processes and signals them, and turns what it finds into events."""

import math
import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil

from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.core.events import Exited, Seen, Usage
from batchbus_agent.keeper.core.instructions import Signal
from batchbus_agent.keeper.core.record import Record
from batchbus_agent.keeper.reaping import Exit, handles_sigterm
from batchbus_agent.keeper.tracking import Tracker, is_alive, send_signal, usage


class Watcher:
    """`helpers` gives the pids of the keeper's children that are no job's."""

    def __init__(
        self, cgroups: Cgroups | None, spawned: Callable[[], list[Record]], helpers: Callable[[], set[int]]
    ) -> None:
        self._cgroups = cgroups
        self._tracker = Tracker(cgroups, spawned)
        self._helpers = helpers
        # By tracking id: its memory with shared pages counted for each process, when it was last measured without.
        self._rough_mem: dict[int, int] = {}

    def expect_exit(self, record: Record) -> None:
        self._tracker.leaders[record.session] = record

    def forget(self, record: Record) -> None:
        self._rough_mem.pop(record.tracking_id, None)

    def kill_strays(self) -> None:
        self._tracker.strays(self._helpers())

    def exited(self, exits: list[Exit]) -> list[Exited]:
        leaders = self._tracker.leaders
        ended = [(leaders.pop(exit.pid), exit) for exit in exits if exit.pid in leaders]
        # Whatever a job has left behind is now our child, or is below one.
        strays = self._tracker.strays(self._helpers()) if ended else set()
        events = []
        for record, exit in ended:
            used = self._with_cgroup(record, Usage(exit.cput, exit.peak))
            empty = not strays & {None, record.tracking_id}
            events.append(Exited(record.attempt, exit.code, used, exit.handles_sigterm, empty))
        return events

    def look(self, records: Collection[Record]) -> list[Seen]:
        helpers = self._helpers()
        processes, strays = self._tracker.processes(records, helpers), self._tracker.strays(helpers)
        events = []
        for record in records:
            own = processes.get(record.tracking_id, [])
            alive = bool(own or strays & {None, record.tracking_id})
            leads = _leads_a_session(record.session)
            used = self._with_cgroup(record, self._measure(record, own))
            events.append(Seen(record.attempt, alive, leads, used, leads and handles_sigterm(record.session)))
        return events

    def signal(self, signals: list[Signal]) -> None:
        processes = self._tracker.processes([each.record for each in signals], self._helpers())
        for each in signals:
            for number in each.numbers:
                if number == signal.SIGKILL and self._cgroups:
                    self._cgroups.kill(each.record.tracking_id)
                send_signal(processes.get(each.record.tracking_id, []), number)

    def _measure(self, record: Record, processes: list[psutil.Process]) -> Usage:
        terms, used = record.terms, usage(processes)
        over = used.mem > (terms.mem or math.inf) or used.largest > (terms.pmem or math.inf)
        # The exact figure is slow to take, so for the peak it is taken only when the quick one has grown.
        if over or (len(processes) > 1 and used.mem > self._rough_mem.get(record.tracking_id, 0) * 1.02):
            self._rough_mem[record.tracking_id] = used.mem
            return usage(processes, exact=True)
        used.mem = used.largest
        return used

    def _with_cgroup(self, record: Record, used: Usage) -> Usage:
        if self._cgroups:
            used.cput = max(used.cput, self._cgroups.cput(record.tracking_id))
            used.out_of_memory = self._cgroups.ran_out_of_memory(record.tracking_id)
        return used


def _leads_a_session(pid: int) -> bool:
    with suppress(OSError, psutil.Error):
        return pid != 0 and os.getsid(pid) == pid and is_alive(psutil.Process(pid))
    return False
