"""Which of its limits a part has passed."""

import math

from batchbus.model.job import LIMIT_STATUSES, Cause, Outcome
from batchbus.units import format_size
from batchbus_agent.keeper.core.events import Usage
from batchbus_agent.keeper.core.record import Record


def killed_for_memory(record: Record) -> Outcome:
    return _over("memory", "mem", f"reached limit {format_size(record.terms.mem)}")


def usage_passed(record: Record, used: Usage, cgroups: bool) -> Outcome | None:
    terms = record.terms
    if used.out_of_memory:
        return killed_for_memory(record)
    # A cgroup's limit is the kernel's to keep.
    for name, amount, limit in (("mem", used.mem, 0 if cgroups else terms.mem), ("pmem", used.largest, terms.pmem)):
        if limit and amount > limit:
            return _over("memory", name, f"{amount // 1024}kb exceeded limit {format_size(limit)}")
    if 0 < terms.cput < record.cput:
        return _over("cput", "cput", f"{math.ceil(record.cput)} exceeded limit {terms.cput}")
    return None


def walltime_passed(record: Record, now: float) -> Outcome | None:
    walltime, age = record.terms.walltime, now - record.started
    if walltime is None or age < walltime or record.terms.wait or not record.first:
        return None
    return _over("walltime", "walltime", f"{int(age)} exceeded limit {walltime}")


def _over(cause: Cause, resource: str, words: str) -> Outcome:
    return Outcome(cause, LIMIT_STATUSES[cause], f"{resource} {words}", resource=resource)
