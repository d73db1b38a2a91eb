"""batchbus node"""

import click

from batchbus_admin.console import note
from batchbus_cli.gate import Gate
from batchbus_cli.output import json_option, report

_names = click.argument("names", nargs=-1, required=True, metavar="NAME...")


@click.group()
def node() -> None:
    """Take nodes out of service, put them back, or remove them. pbsnodes -a lists them."""


@node.command()
@_names
@click.option("--reason", help="Shown by pbsnodes.")
@json_option
def offline(names: tuple[str, ...], reason: str | None, as_json: bool) -> None:
    """Start no more jobs on these nodes. Those that are running go on."""
    _mark(names, as_json, offline=True, comment=reason)


@node.command()
@_names
@json_option
def online(names: tuple[str, ...], as_json: bool) -> None:
    """Put nodes back in service."""
    _mark(names, as_json, offline=False)


@node.command()
@_names
@json_option
def remove(names: tuple[str, ...], as_json: bool) -> None:
    """Forget nodes that are down. Their rerunnable jobs are queued again, and the others fail.

    Be sure that the machine is off: a job that is still alive on it would run twice.
    """
    _mark(names, as_json, remove=True)


def _mark(names: tuple[str, ...], as_json: bool, **change: object) -> None:
    refusals = list(Gate().change_each("mark", {"nodes": names} | change))
    report(as_json, {"refusals": refusals}, "")
    for refusal in refusals:
        note(refusal["message"])
    raise SystemExit(1 if refusals else 0)
