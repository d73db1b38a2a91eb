"""batchbus usage"""

from __future__ import annotations

import csv
import datetime
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from batchbus.refusal import Code, Refused, printable, quoted
from batchbus.values import format_duration, parse_duration
from batchbus_cli.gate import Gate
from batchbus_cli.output import json_option, note, report, table
from batchbus_cli.usage.pbs_log import Records, log_lines, records_of
from batchbus_cli.usage.swf import trace_lines

if TYPE_CHECKING:
    from batchbus_cli.gate import Json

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
@click.option("--accounting", metavar="DIR", help="Write that log as PBS does, in a file for each day.")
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
    if found["until"] <= found["kept_since"]:
        raise Refused(Code.BAD_TIME, f"the period is over before history begins, at {_clock(found['kept_since'])}")
    if found["since"] < found["kept_since"]:
        note(f"history is kept only from {_clock(found['kept_since'])}")
    start, end = max(found["since"], found["kept_since"]), found["until"]
    if swf:
        nodes = (node for page in gate.pages("nodes", {}) for node in page["nodes"])
        cpus = sum(node["resources"].get("ncpus", 0) for node in nodes)
        sys.stdout.writelines(trace_lines(_ended(gate, start, end), start, found["server"], cpus))
    elif pbs or accounting:
        _write_logs(gate, found, Path(accounting) if accounting else None)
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


def _ended(gate: Gate, since: float, until: float) -> Iterator[Json]:
    return (job for page in gate.pages("history", {"since": since, "until": until}) for job in page["jobs"])


def _write_logs(gate: Gate, found: Json, folder: Path | None) -> None:
    """A day at a time. A file is always of a whole day, or of today so far, so a later run never shortens it."""
    since, until, kept = max(found["since"], found["kept_since"]), found["until"], found["kept_since"]
    # The live ones first: one that ends meanwhile is then in both, and never in neither.
    queries = {"full": True}, {"full": True, "members": True, "states": "RE"}
    jobs = (job for query in queries for page in gate.pages("jobs", query) for job in page["jobs"])
    live: defaultdict[datetime.date, Records] = defaultdict(dict)
    for key, text in records_of(jobs, 0, math.inf, found["server"]).items():
        live[datetime.date.fromtimestamp(key[0])][key] = text
    day = datetime.datetime.combine(datetime.date.fromtimestamp(since), datetime.time())
    while (start := day.timestamp()) < until:
        name, records = f"{day:%Y%m%d}", live.pop(day.date(), {})
        end = (day := day + datetime.timedelta(days=1)).timestamp()
        if folder is None:
            start, end = max(start, since), min(end, until)
        records = {key: text for key, text in records.items() if start <= key[0] < end}
        records |= records_of(_ended(gate, start, end), start, end, found["server"])
        if folder is None:
            sys.stdout.writelines(log_lines(records))
        elif records and (start >= kept or not (folder / name).exists()):
            folder.mkdir(parents=True, exist_ok=True)
            (fresh := folder / f".{name}.{os.getpid()}").write_text("".join(log_lines(records)), "utf-8")
            fresh.replace(folder / name)
