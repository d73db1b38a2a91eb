"""batchbus status, watch and web"""

import json
import sys
from typing import Any

import click

from batchbus.refusal import Code, Refused, printable
from batchbus_admin.console import note
from batchbus_cli.gate import Gate
from batchbus_cli.output import clock, json_option, report, table

_MIB, _GIB = 1 << 20, 1 << 30
_CORE = ("router", "planner", "negotiator", "aggregator")
_STATES = {"Q": "queued", "H": "held", "W": "waiting", "R": "running", "E": "exiting", "B": "begun", "F": "finished"}


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the services, the NATS servers and the store, and what is wrong. Exits 1 if jobs cannot be taken or run."""
    found = Gate().ask("status", {})
    nodes, health = found["nodes"], found["health"]
    jobs = {word: sum(queue["states"].get(letter, 0) for queue in found["queues"]) for letter, word in _STATES.items()}
    lines = [
        f"cluster {found['server']}, site version {found['catalog_version']}",
        "nodes: " + (", ".join(f"{count:,} {word}" for word, count in nodes.items() if count) or "none"),
        "jobs: " + (", ".join(f"{count:,} {word}" for word, count in jobs.items() if count) or "none"),
        *map(printable, _store_lines(health)),
        _replica_table(found),
        *(f"{'CRITICAL' if alert['critical'] else 'warning'}: {alert['message']}" for alert in health["alerts"]),
    ]
    report(as_json, found, "\n".join(lines))
    sys.exit(any(alert["critical"] for alert in health["alerts"]))


def _store_lines(health: dict[str, Any]) -> list[str]:
    servers = (f"{server['name'] or '?'} {server['version'] or 'down'}" for server in health["servers"])
    streams = (f"{stream['name']} {stream['current']}/{stream['replicas']}" for stream in health["streams"])
    free = [f"{disk['free'] / _GIB:,.2f} GiB free on {disk['host']}" for disk in health["disks"]]
    size = sum(stream["bytes"] for stream in health["streams"])
    return [
        f"NATS servers: {', '.join(servers)}",
        f"stream replicas: {', '.join(streams)}",
        f"store: {size / _MIB:,.1f} MiB; {', '.join(free) or 'no router sees its disk'}",
    ]


def _replica_table(found: dict[str, Any]) -> str:
    rows, active = [], set()
    for replica in found["replicas"]:
        figures = replica["pid"], replica["lag"], f"{replica['lag_seconds']:.1f}", sum(replica["faults"].values())
        rows.append([replica["service"], replica["role"], printable(replica["host"]), *map(str, figures)])
        if replica["role"] == "active" and found["services"].get(replica["service"], True):
            active.add(replica["service"])
    rows += [[name, "down", "-", "-", "-", "-", "-"] for name in _CORE if name not in active]
    return table(["service", "role", "host", "pid", "lag, batches", "lag, s", "faults"], rows, 3)


@click.command()
@click.option("--after", metavar="CURSOR", help="Go on after the event with this cursor, as --json prints it.")
@json_option
def watch(after: str | None, as_json: bool) -> None:
    """Print a line whenever one of your jobs changes state, until Ctrl-C. It outlasts any outage, and misses no end."""
    try:
        cursor = after and [int(part) for part in after.strip("[] ").split(",")]
    except ValueError:
        raise click.UsageError("a cursor is two numbers, like 17,3") from None
    gate = Gate()
    cursor = cursor or gate.ask("watch", {"timeout": 0})["next"]
    if sys.stderr.isatty():
        note("watching your jobs")
    while True:
        watched = gate.ask_through_outages("watch", {"after": cursor}, note)
        cursor = watched["next"]
        for event in watched["events"]:
            words = clock(event["time"]), event["id"], event["name"], _STATES[event["state"]], event.get("comment", "")
            print(json.dumps(event) if as_json else printable("  ".join(words)).rstrip())
        sys.stdout.flush()


@click.command()
@json_option
def web(as_json: bool) -> None:
    """Print the address of the web page, with the token that opens it."""
    if not (page := Gate().ask("web", {}))["url"]:
        raise Refused(Code.WRONG_STATE, "the web page is off", "start the aggregator without BATCHBUS_WEB=off")
    report(as_json, page, page["url"])
