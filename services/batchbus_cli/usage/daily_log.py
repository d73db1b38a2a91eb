"""The accounting log a day at a time: printed, or kept in a folder with a file for each day, as PBS keeps it."""

from __future__ import annotations

import datetime
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from batchbus_admin.console import note
from batchbus_cli.gate import Gate
from batchbus_cli.usage.pbs_log import Records, log_lines, records_of

if TYPE_CHECKING:
    from batchbus_cli.gate import Json

_DAY = datetime.timedelta(days=1)


def ended_in(gate: Gate, since: float, until: float) -> Iterator[Json]:
    return (job for page in gate.pages("history", {"since": since, "until": until}) for job in page["jobs"])


def print_log(gate: Gate, server: str, since: float, until: float) -> None:
    live = _live_records(gate, server)
    for day in _days(since, until):
        start, end = max(_start_of(day), since), min(_start_of(day + _DAY), until)
        sys.stdout.writelines(log_lines(_records(gate, server, live.pop(day, {}), start, end)))


def days_to_write(folder: Path, since: float | None, until: float, kept_since: float) -> list[datetime.date]:
    """Those from `since`, and any before it that an outage has left out or unfinished."""
    names = sorted(path.name for path in folder.glob("[0-9]" * 8))
    first_kept = datetime.date.fromtimestamp(kept_since)
    if names and names[-1] < _name(first_kept):
        note(f"the log has nothing between {names[-1]} and {_name(first_kept)}, and history no longer has those days")
    days = []
    for day in _days(kept_since, until):
        path, end = folder / _name(day), _start_of(day + _DAY)
        if path.exists() and _start_of(day) < kept_since:
            continue  # History has only a part of it by now.
        # A copy has a later time, so the newest file is never taken for finished.
        finished = path.exists() and path.stat().st_mtime >= end and path.name != names[-1]
        asked = since is not None and end > since
        belongs = since is None or (bool(names) and path.name >= names[0])
        if asked or (belongs and not finished):
            days.append(day)
    return days


def write_days(gate: Gate, server: str, folder: Path, days: list[datetime.date]) -> None:
    """A file is always of a whole day, or of today so far, so a later run never shortens it."""
    live = _live_records(gate, server)
    for day in days:
        if records := _records(gate, server, live.pop(day, {}), _start_of(day), _start_of(day + _DAY)):
            folder.mkdir(parents=True, exist_ok=True)
            fresh = folder / f".{_name(day)}.{os.getpid()}"
            fresh.write_text("".join(log_lines(records)), "utf-8")
            fresh.replace(folder / _name(day))


def _live_records(gate: Gate, server: str) -> dict[datetime.date, Records]:
    """Read these first: a job that ends meanwhile is then in history too, and never in neither."""
    queries = {"full": True}, {"full": True, "members": True, "states": "RE"}
    jobs = (job for query in queries for page in gate.pages("jobs", query) for job in page["jobs"])
    live: defaultdict[datetime.date, Records] = defaultdict(dict)
    for key, text in records_of(jobs, 0, math.inf, server).items():
        live[datetime.date.fromtimestamp(key[0])][key] = text
    return live


def _records(gate: Gate, server: str, live: Records, start: float, end: float) -> Records:
    records = {key: text for key, text in live.items() if start <= key[0] < end}
    return records | records_of(ended_in(gate, max(start, 0), end), start, end, server)


def _days(since: float, until: float) -> Iterator[datetime.date]:
    day = datetime.date.fromtimestamp(since)
    while _start_of(day) < until:
        yield day
        day += _DAY


def _start_of(day: datetime.date) -> float:
    return datetime.datetime.combine(day, datetime.time()).timestamp()


def _name(day: datetime.date) -> str:
    return f"{day:%Y%m%d}"
