"""batchbus init and batchbus credentials"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from batchbus import paths
from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus_admin.console import note
from batchbus_cli.output import clock, json_option, report, table

if TYPE_CHECKING:
    from batchbus.messages.credential import Credential, Kind

_KINDS = ("user", "node", "gate", "router", "planner", "negotiator", "aggregator")


@click.command()
@click.option("--server", "servers", multiple=True, required=True, metavar="HOST[:PORT]", help="One, or three or more.")
@json_option
def init(servers: tuple[str, ...], as_json: bool) -> None:
    """Make the certificates, credentials and NATS configuration of a shared cluster whose parts you start yourself.

    They go in $BATCHBUS_DIR. A second run keeps every secret that is there.
    """
    from batchbus_admin.access.home import Home
    from batchbus_admin.access.servers import Layout, parse_address

    addresses = dict.fromkeys(map(parse_address, servers))
    hosts, ports = [host for host, _ in addresses], {port for _, port in addresses}
    if len(hosts) == 2 or len(ports) > 1:
        raise Refused(Code.BAD_VALUE, "give one server, or three or more with the same port: two cannot outvote a loss")
    home = Home()
    home.create()
    if (last := home.layout()) and last.launched:
        raise Refused(Code.WRONG_STATE, f"{home.path} is the folder of a batchbus up", "set BATCHBUS_DIR to a new one")
    home.lay_out(Layout(hosts, ports.pop()))
    found = {"nats": str(home.nats), "credentials": str(home.path / "credentials")}
    report(as_json, found, f"for each NATS server: {found['nats']}\nfor each service: {found['credentials']}")


@click.group()
def credentials() -> None:
    """Give remote clients, nodes and services a way in. Run it as the owner of the cluster's folder."""


@credentials.command()
@click.argument("kind", type=click.Choice(_KINDS, case_sensitive=False))
@click.argument("name")
@click.option("--label", default="", help="Tells several of one user's apart, such as laptop.")
@click.option("--managers", is_flag=True, help="For a gate: let managers, root included, act as such through it.")
@click.option("--offline", is_flag=True, help="The NATS servers are not running yet.")
@click.option("--out", metavar="FILE", help="Also write a copy here, to carry to its host.")
@json_option
def issue(kind: Kind, name: str, label: str, managers: bool, offline: bool, out: str | None, as_json: bool) -> None:
    """Make a credential for the user, node, gate or service NAME, and print its file's path. It works at once."""
    from batchbus_admin.access.home import Home, as_text
    from batchbus_admin.private_files import write_private

    for text in filter(None, (label, name or " ")):
        if not re.fullmatch(r"\w[\w.@-]{0,63}", text, re.ASCII) or (kind != "user" and "@" in text):
            raise Refused(Code.BAD_VALUE, f"{quoted(text)} cannot name a credential", "use letters, digits and _.-")
    if managers and kind != "gate":
        raise click.UsageError("--managers is for a gate; the site file says which users are managers")
    if out and (os.path.lexists(out) or not Path(out).parent.is_dir()):
        raise Refused(
            Code.BAD_VALUE, f"--out: {out} " + ("exists" if os.path.lexists(out) else "is in no folder that exists")
        )
    home = Home()
    with home.changing() as known:
        new = home.new_credential(kind, name, label, managers)
        if new.user in known:
            raise Refused(Code.REPEATED, f"{new.user} exists", "revoke it first, or give the new one a --label")
        if out:
            write_private(Path(out), as_text(new))
        known[new.user] = new
    if not offline:
        _put_in_force(known["admin"], new, wanted=True)
    if new.servers[0].startswith("tls://127.0.0.1:"):
        note("the cluster listens on loopback alone; for other hosts, start it with: batchbus up --listen HOST")
    path = out or paths.credential_file(new.user)
    report(as_json, _shown(new) | {"file": path}, path)


@credentials.command()
@click.argument("name")
@json_option
def revoke(name: str, as_json: bool) -> None:
    """End a credential, named as `list` shows it. Whoever is using it is cut off at once."""
    from batchbus_admin.access.home import Home

    with Home().changing() as known:
        if name not in known:
            fix = did_you_mean(name, known) or did_you_mean(f"user-{name}", known) or "see batchbus credentials list"
            raise Refused(Code.BAD_VALUE, f"there is no credential {quoted(name)}", fix)
        if name in ("admin", "backup"):
            raise Refused(Code.NOT_ALLOWED, f"{name} never leaves this folder, and cannot be revoked")
        revoked = known.pop(name)
    _put_in_force(known["admin"], revoked, wanted=False)
    if revoked.kind != "user":
        note(
            "what used it stays cut off until it is restarted with a new one; batchbus up renews its own when restarted"
        )
    report(as_json, _shown(revoked), f"{name} is revoked")


@credentials.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the credentials, without their secrets."""
    from batchbus_admin.access.home import Home

    known = Home().credentials().values()
    rows = [[item.user, item.kind, clock(item.issued), "vouches for managers" * item.managers] for item in known]
    report(as_json, list(map(_shown, known)), table(["credential", "kind", "issued", ""], rows, 4))


def _shown(credential: Credential) -> dict[str, object]:
    return {"credential": credential.user} | {
        key: getattr(credential, key) for key in ("kind", "name", "managers", "issued")
    }


def _put_in_force(admin: Credential, changed: Credential, wanted: bool) -> None:
    from batchbus_admin.access.reloading import reload_servers

    verdicts = reload_servers(admin, changed)
    for server in (server for server, admitted in verdicts.items() if admitted is None):
        note(f"{server} did not answer; the change takes effect there when it starts or gets SIGHUP")
    if stale := [server for server, admitted in verdicts.items() if admitted == (not wanted)]:
        fix = f"copy {paths.cluster_folder()}/nats/nats.conf there, and send the server SIGHUP"
        raise Refused(Code.PENDING, f"{changed.user} is changed here, but not yet at {', '.join(stale)}", fix)
