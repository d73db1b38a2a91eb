"""batchbus usage"""

from __future__ import annotations

import csv
import datetime
import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from batchbus.refusal import Code, Refused, printable, quoted
from batchbus.units import format_duration, parse_duration
from batchbus_admin.console import note
from batchbus_cli.gate import Gate
from batchbus_cli.output import json_option, report, table
from batchbus_cli.usage.daily_log import days_to_write, ended_in, print_log, write_days
from batchbus_cli.usage.swf import trace_lines

if TYPE_CHECKING:
    from batchbus_cli.gate import Json

_MOMENT, _DAY = 60, 86400
_GROUPS = ("user", "project", "queue")
_FIGURES = ("jobs", "failed", "cpu_hours", "gpu_hours", "memory_gb_hours", "cpu_hours_used", "mean_wait_s")


@click.command()
@click.option("--by", multiple=True, metavar="user,project,queue", help="What to total by. Default: all three.")
@click.option(
    "--since", metavar="TIME", help="A date, a date and time, or how long ago, like 7d. Default: all history."
)
@click.option("--until", metavar="TIME", help="The first moment that is left out. Default: now.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--swf", is_flag=True, help="Print the jobs that ran, as a trace for batchbus replay.")
@click.option("--pbs", is_flag=True, help="Print a PBS accounting log.")
@click.option("--accounting", metavar="DIR", help="Write that log in a file for each day, with any that are missing.")
@json_option
def usage(
    by: tuple[str, ...],
    since: str | None,
    until: str | None,
    as_csv: bool,
    swf: bool,
    pbs: bool,
    accounting: str | None,
    as_json: bool,
) -> None:
    """Show what users, projects and queues have used over a period."""
    if sum(map(bool, (as_csv, swf, pbs, accounting, as_json))) > 1:
        raise click.UsageError("give only one of --csv, --json, --swf, --pbs and --accounting")
    groups = list(dict.fromkeys(word.strip().lower() for text in by for word in text.split(","))) or list(_GROUPS)
    if unknown := set(groups) - set(_GROUPS):
        raise click.UsageError(f"cannot total by {quoted(min(unknown))}; use {', '.join(_GROUPS)}")
    period = {name: _moment(f"--{name}", text) for name, text in (("since", since), ("until", until)) if text}
    if period.get("since", 0) >= min(period.get("until", math.inf), time.time()):
        raise Refused(Code.BAD_TIME, "the period is empty: --since must be before --until, and in the past")
    gate = Gate()
    found = gate.ask("usage", period | {"by": groups})
    kept_since = found["kept_since"]
    asked_since, asked_until = period.get("since") or kept_since, period.get("until") or found["until"]
    # Totals go further back than the jobs themselves.
    by_job = swf or pbs or accounting
    start, end = (
        (max(asked_since, kept_since), min(asked_until, time.time())) if by_job else (found["since"], found["until"])
    )
    if start >= end:
        raise Refused(Code.BAD_TIME, f"the period is over before history begins, at {_clock(start)}")
    if asked_since < start and (by_job or start >= kept_since or start - asked_since > _DAY):
        note(f"history is kept only from {_clock(start)}")
    elif not by_job and start < kept_since and (start != asked_since or abs(end - asked_until) > _MOMENT):
        note(f"only whole days are kept before {_clock(kept_since)}, so this is from {_clock(start)} to {_clock(end)}")
    if swf:
        nodes = (node for page in gate.pages("nodes", {}) for node in page["nodes"])
        cpus = sum(node["resources"].get("ncpus", 0) for node in nodes)
        sys.stdout.writelines(trace_lines(ended_in(gate, start, end), start, found["server"], cpus))
    elif pbs:
        print_log(gate, found["server"], start, end)
    elif accounting:
        days = days_to_write(Path(accounting), start if since else None, end, kept_since)
        write_days(gate, found["server"], Path(accounting), days)
    else:
        _show(found, groups, as_csv, as_json)


def _moment(option: str, text: str) -> float:
    try:
        if text.strip()[-1:].isalpha() and "-" not in text:
            return time.time() - parse_duration(text)
        return min(max(datetime.datetime.fromisoformat(text.strip().upper()).timestamp(), 1), time.time() + 1)
    except (ValueError, OverflowError, Refused):
        fix = "write it like 2027-01-31, '2027-01-31 08:00' or 7d"
        raise Refused(Code.BAD_TIME, f"{option}: {quoted(text)} is not a time", fix) from None


def _clock(moment: float) -> str:
    return time.strftime("%F %T", time.localtime(moment))


def _show(found: Json, groups: list[str], as_csv: bool, as_json: bool) -> None:
    rows = [row.pop("of") | row for row in found["rows"]]
    if as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*groups, *_FIGURES])
        # A spreadsheet would take these for formulas.
        names = [["'" * row[key].lstrip().startswith(tuple("=+-@")) + row[key] for key in groups] for row in rows]
        writer.writerows([*texts, *(row[key] for key in _FIGURES)] for texts, row in zip(names, rows, strict=True))
        return
    cells = [
        [
            *(printable(row[key]) or "-" for key in groups),
            *(f"{row[key]:,}" for key in _FIGURES[:2]),
            *(f"{row[key]:,.2f}" for key in _FIGURES[2:-1]),
            format_duration(round(row["mean_wait_s"])),
        ]
        for row in rows
    ]
    heads = [*groups, "jobs", "failed", "cpu hours", "GPU hours", "GB hours", "cpu hours used", "mean wait"]
    title = f"From {_clock(found['since'])} to {_clock(found['until'])}"
    report(as_json, found | {"rows": rows}, f"{title}\n{table(heads, cells, len(groups))}")
