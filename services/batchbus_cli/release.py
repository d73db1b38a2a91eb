"""batchbus release"""

import sys

import click

from batchbus_admin.console import note
from batchbus_cli.gate import Gate
from batchbus_cli.output import json_option, report


@click.command()
@click.option("--cause", required=True, type=click.Choice(["restore", "fault"], case_sensitive=False))
@json_option
def release(cause: str, as_json: bool) -> None:
    """Release every job that batchbus itself has held, after a restore or for a fault. For managers.

    Users' own holds and dependencies stay.
    """
    gate = Gate()
    jobs = (job for page in gate.pages("jobs", {"full": True}) for job in page["jobs"])
    ids = [job["id"] for job in jobs if job["detail"].get("held_for") == cause]
    refusals = list(gate.change_each("release", {"ids": ids, "holds": "s"})) if ids else []
    released = len(ids) - len(refusals)
    report(as_json, {"released": released, "refusals": refusals}, f"released {released:,} of {len(ids):,} jobs")
    for message in dict.fromkeys(refusal["message"] for refusal in refusals):
        note(message)
    sys.exit(bool(refusals))
