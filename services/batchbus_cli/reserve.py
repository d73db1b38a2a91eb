"""batchbus reserve and batchbus reservations"""

from __future__ import annotations

import os
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import click

from batchbus.pbs.options import fields_of
from batchbus.refusal import Code, Refused, printable, quoted
from batchbus.units import parse_duration, parse_integer
from batchbus_admin.console import note
from batchbus_cli.gate import Gate, refusal_in
from batchbus_cli.output import json_option, report
from batchbus_cli.zones import local_zone

if TYPE_CHECKING:
    from batchbus_cli.gate import Json


@click.command()
@click.option("--stage", "stages", multiple=True, metavar="LIST", help="Like select=4:ncpus=8,duration=2h[,count=16].")
@click.option(
    "--start", metavar="TIME", help="The start, or with --deadline the earliest one. Default: as soon as can be."
)
@click.option("--deadline", metavar="TIME", help="The latest end.")
@click.option("--order", type=click.Choice(["all", "any", "ordered", "no_gap"]), default="all", help="Of the stages.")
@click.option("--prefer", type=click.Choice(["earliest", "latest", "spread"]), default="earliest")
@click.option("--repeat", default="", metavar="RULE", help="Like 'FREQ=WEEKLY;COUNT=10'.")
@click.option("--timezone", metavar="ZONE", help="Of the times given, and of --repeat. Default: this host's.")
@click.option("--name", default="")
@click.option("--users", default="", metavar="USER,...", help="Who may submit to it, beside you.")
@click.option("--queue", default="", help="The reservable queue whose share it uses.")
@click.option(
    "--maintenance", metavar="NODE,...", help="Book these nodes whole, or `all`, for --duration. Managers only."
)
@click.option("--duration", help="Of maintenance, or of stages that give none.")
@click.option(
    "--update", "replaced", default="", metavar="ID", help="Replace that reservation, which stays if this is denied."
)
@click.option("--dry-run", is_flag=True, help="Show what would be booked, and store nothing.")
@json_option
def reserve(
    stages: tuple[str, ...],
    start: str | None,
    deadline: str | None,
    repeat: str,
    timezone: str | None,
    users: str,
    maintenance: str | None,
    duration: str | None,
    replaced: str,
    as_json: bool,
    **plain: object,
) -> None:
    """Reserve nodes ahead of time. Jobs then go in with qsub -q R12.

    A stage is one gang, written as for qsub -l, with its duration. `count` asks for more chunks in all, which may come
    in waves of whole gangs. A TIME is like 2035-01-02T15:00, or +2h from now.
    """
    if not stages and maintenance is None:
        raise click.UsageError("give at least one --stage, or --maintenance")
    zone = timezone or local_zone()
    request = plain | {
        "stages": [_stage(text, duration) for text in stages or ("",)],
        "arrival": _moment(start, zone),
        "deadline": _moment(deadline, zone),
        "recurrence": repeat,
        "timezone": zone,
        "users": [user for user in users.split(",") if user],
        "maintenance": None if maintenance is None else [] if maintenance == "all" else maintenance.split(","),
        "id": replaced,
        "host": os.uname().nodename,
    }
    reply = Gate().ask("reserve", request) if plain["dry_run"] else Gate().change("reserve", request)
    verdict = ("would be " if plain["dry_run"] else "") + ("confirmed" if reply["granted"] else "denied")
    report(as_json, reply, "\n".join([f"{reply['id'] or 'It'} {verdict}", *_booking_lines(reply["bookings"])]))
    for text in filter(None, [*reply["notes"], reply["cause"]]):
        note(text)
    sys.exit(0 if reply["granted"] else 1)


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "finished", is_flag=True, help="Those that are over too.")
@json_option
def reservations(ids: tuple[str, ...], finished: bool, as_json: bool) -> None:
    """Show reservations with their nodes, and what has happened to them and why. pbs_rdel deletes one."""
    items, lines = [], []
    for page in Gate().pages("reservations", {"ids": list(ids) or None, "finished": finished}):
        if page["refusals"]:
            raise refusal_in(page["refusals"][0])
        items += page["reservations"]
    for item in items:
        lines.append(
            f"{item['id']} {item['name']} of {item['owner']}: {item['state'].replace('_', ' ')}".replace("  ", " ")
        )
        lines += _booking_lines(item["bookings"])
        lines += [f"  at {_clock(happening['time'])}: {happening['text']}" for happening in item["history"]]
    report(as_json, items, "\n".join(map(printable, lines)))


def _stage(text: str, duration: str | None) -> Json:
    resources = fields_of([("l", text)])["resources"] if text else {}
    count = resources.pop("count", None)
    if (duration := resources.pop("duration", None) or resources.pop("walltime", None) or duration) is None:
        raise click.UsageError("give a duration: --duration 2h, or duration=2h in each stage")
    return {"resources": resources, "duration": duration, "count": None if count is None else parse_integer(count)}


def _moment(text: str | None, zone: str) -> int | None:
    if text is None:
        return None
    if text.startswith("+"):
        return int(time.time()) + 1 + parse_duration(text[1:])
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.replace(tzinfo=moment.tzinfo or _zone(zone))
        if datetime.fromtimestamp(moment.timestamp(), moment.tzinfo).time() != moment.time():
            raise Refused(Code.BAD_TIME, f"the clocks of {zone} skip {text}")
        return int(moment.timestamp())
    except (ValueError, OverflowError):
        raise Refused(
            Code.BAD_TIME, f"{quoted(text)} is not a time", "write it like 2035-01-02T15:00, or +2h"
        ) from None


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise Refused(Code.BAD_TIME, f"there is no time zone {quoted(name)}", "write it like Europe/Prague") from None


def _clock(moment: float) -> str:
    return time.strftime("%F %T %Z", time.localtime(moment))


def _booking_lines(bookings: list[Json]) -> list[str]:
    def held(node: str, amounts: Json) -> str:
        return ":".join([node, *(f"{name}={amount}" for name, amount in amounts.items())])

    lines = ((item, " + ".join(held(*node) for node in item["nodes"].items())) for item in bookings)
    return [f"  {_clock(item['start'])} to {_clock(item['end'])}  {nodes}" for item, nodes in lines]
