"""Jobs as a trace in the Standard Workload Format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchbus_cli.gate import Json

_UNKNOWN = -1


def trace_lines(jobs: Iterable[Json], since: float, server: str, cpus: int) -> Iterator[str]:
    """The last run of each job that was submitted in the period. Users, projects and queues become numbers."""
    ran = (job for job in jobs if "slots" in job["detail"] and job["cause"] != "stopped")
    rows = sorted(_row(job) for job in ran if job["detail"]["submitted"] >= since)
    first = int(rows[0][0]) if rows else int(since)
    header = {"Version": 2.2, "Computer": server, "MaxJobs": len(rows), "MaxProcs": cpus, "UnixStartTime": first}
    yield from (f"; {name}: {value}\n" for name, value in header.items())
    yield "; Note: times are rounded up to a second, and a job with no walltime is given its run time\n"
    numbers: list[dict[str, int]] = [{}, {}, {}]
    for number, (submitted, figures, names) in enumerate(rows, 1):
        user, project, queue = (
            known.setdefault(name, len(known) + 1) if name else _UNKNOWN
            for known, name in zip(numbers, names, strict=True)
        )
        columns = number, int(submitted) - first, *figures, user, project, _UNKNOWN, queue, *[_UNKNOWN] * 3
        yield " ".join(map(str, columns)) + "\n"


def _row(job: Json) -> tuple[float, tuple[int, ...], tuple[str, ...]]:
    detail, asked = job["detail"], job["detail"]["resources"]
    cpus, run = max(asked.get("ncpus", 0), 1), max(math.ceil(detail["modified"] - detail["started"]), 1)
    used, wanted = (size // 1024 // cpus or _UNKNOWN for size in (detail.get("mem", 0), asked.get("mem", 0)))
    status = 5 if job["cause"] == "deleted" else int(job.get("exit_status") == 0)
    wait = round(detail["started"] - detail["submitted"])
    figures = wait, run, cpus, job["cput"] // cpus, used, cpus, asked.get("walltime", run), wanted, status
    return detail["submitted"], figures, (job["owner"], detail.get("project", ""), job["queue"])
