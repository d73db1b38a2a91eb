"""batchbus status, watch and web"""

import json
import sys

import click

from batchbus.refusal import Code, Refused, printable
from batchbus_cli.gate import Gate
from batchbus_cli.output import clock, json_option, note, report, table

_CORE = ("router", "planner", "negotiator", "aggregator")
_STATES = {"Q": "queued", "H": "held", "W": "waiting", "R": "running", "E": "exiting", "B": "begun", "F": "finished"}


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show each service's replicas, which are active, and their lag. Exits 1 if a service has none at work."""
    found = Gate().ask("status", {})
    replicas, nodes = found["replicas"], found["nodes"]
    # A replica that was killed a moment ago has not yet fallen silent.
    active = {item["service"] for item in replicas if item["role"] == "active"}
    down = [name for name in _CORE if name not in active or not found["services"].get(name, True)]
    rows = [
        [r["service"], r["role"], printable(r["host"]), str(r["pid"]), str(r["lag"]), f"{r['lag_seconds']:.1f}"]
        for r in replicas
    ]
    rows += [[name, "down", "-", "-", "-", "-"] for name in down]
    jobs = {word: sum(queue["states"].get(letter, 0) for queue in found["queues"]) for letter, word in _STATES.items()}
    lines = [
        f"cluster {found['server']}, site version {found['catalog_version']}",
        "nodes: " + (", ".join(f"{count:,} {word}" for word, count in nodes.items() if count) or "none"),
        "jobs: " + (", ".join(f"{count:,} {word}" for word, count in jobs.items() if count) or "none"),
        table(["service", "role", "host", "pid", "lag, batches", "lag, s"], rows, 3),
    ]
    report(as_json, found, "\n".join(lines))
    sys.exit(bool(down))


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
