"""What an attempt has used, and which of its limits it has passed."""

import math
import os
import resource
import signal

import psutil

from batchbus.model.job import LIMIT_STATUSES, Cause, Outcome
from batchbus.units import format_size
from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.journal import Record
from batchbus_agent.keeper.tracking import Usage, usage


def note_exit(record: Record, status: int, used: resource.struct_rusage) -> Outcome:
    """Of the attempt's first process."""
    # A child's peak starts from ours, which it shared until its exec.
    peak = used.ru_maxrss * 1024 if used.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
    _note(record, Usage(used.ru_utime + used.ru_stime, peak))
    if (code := os.waitstatus_to_exitcode(status)) < 0:
        return Outcome("signal", 128 - code, f"signal {-code} ({signal.strsignal(-code)})")
    return Outcome("exit", code)


def measure(record: Record, processes: list[psutil.Process], cgroups: Cgroups | None) -> Outcome | None:
    """Notes what it has used so far. Gives its end, if it is over its memory or its cpu time."""
    terms, used = record.terms, usage(processes)
    over = used.mem > (terms.mem or math.inf) or used.largest > (terms.pmem or math.inf)
    # The exact figure is slow to take, so for the peak it is taken only when the quick one has grown.
    if over or (len(processes) > 1 and used.mem > record.rough_mem * 1.02):
        record.rough_mem, used = used.mem, usage(processes, exact=True)
    else:
        used.mem = used.largest
    if cgroups:
        used.cput = cgroups.cput(record.tracking_id)
    _note(record, used)
    if cgroups and cgroups.ran_out_of_memory(record.tracking_id):
        record.mem = max(record.mem, terms.mem)
        return _over("memory", f"mem reached limit {format_size(terms.mem)}")
    for name, amount, limit in (("mem", used.mem, 0 if cgroups else terms.mem), ("pmem", used.largest, terms.pmem)):
        if limit and amount > limit:
            return _over("memory", f"{name} {amount // 1024}kb exceeded limit {format_size(limit)}")
    if processes and 0 < terms.cput < record.cput:
        return _over("cput", f"cput {math.ceil(record.cput)} exceeded limit {terms.cput}")
    return None


def limit_passed(
    record: Record, processes: list[psutil.Process], cgroups: Cgroups | None, now: float
) -> Outcome | None:
    over, walltime, age = measure(record, processes, cgroups), record.terms.walltime, now - record.started
    if not over and walltime is not None and age >= walltime:
        return _over("walltime", f"walltime {int(age)} exceeded limit {walltime}")
    return over


def _over(cause: Cause, detail: str) -> Outcome:
    return Outcome(cause, LIMIT_STATUSES[cause], detail)


def _note(record: Record, used: Usage) -> None:
    record.cput, record.mem = max(record.cput, used.cput), max(record.mem, used.mem)
