"""Starts every process of a cluster on one machine, says when it is ready, and stops it."""

import asyncio
import json
import math
import os
import pwd
import signal
import sys
from contextlib import suppress
from pathlib import Path

from batchbus import paths
from batchbus.api import WebPage
from batchbus.client.client import Client
from batchbus.model.catalog import Catalog
from batchbus.model.node import parse_declaration
from batchbus.refusal import Code, Refused
from batchbus.service.runtime import first_of, leaf
from batchbus_admin.access.home import CORE, Home
from batchbus_admin.console import note
from batchbus_admin.launcher.children import Child
from batchbus_admin.launcher.nats import lay_out_here, server_child
from batchbus_admin.launcher.progress import Progress
from batchbus_admin.private_files import write_private
from batchbus_agent.declaration import declare

_LAST_NODES = "nodes.json"


def run_cluster(site: Catalog | None, node_texts: list[str], multi_user: bool | None, listen: str | None) -> None:
    home, nodes = Home(), {}
    last_nodes = home.path / _LAST_NODES
    for text in node_texts or (json.loads(last_nodes.read_text()) if last_nodes.exists() else [""]):
        name, declared = declare(text)
        if name in nodes:
            raise Refused(Code.BAD_VALUE, f"node {name} is given twice")
        if site:
            parse_declaration(declared, site.resources)
        nodes[name] = name + text if text[:1] in ("", ":") else text
    owner = pwd.getpwuid(os.getuid()).pw_name
    home.create()
    if not home.take_launcher_lock():
        raise Refused(Code.WRONG_STATE, f"a cluster is already running in {home.path}", "set BATCHBUS_DIR for another")
    server, last = server_child(home), home.layout()
    if last and not last.launched:
        raise Refused(Code.WRONG_STATE, f"{home.path} is a deployment's, from batchbus init", "set BATCHBUS_DIR")
    if multi_user is None:
        multi_user = last is not None and not last.owner
    web_port = lay_out_here(home, listen, "" if multi_user else owner).web_port
    with home.changing() as credentials:
        for new in (home.new_credential("user", owner), *(home.new_credential("node", name) for name in nodes)):
            credentials.setdefault(new.user, new)
    try:
        asyncio.run(_run(server, site, nodes, owner, web_port))
    except* Refused as refusals:
        raise leaf(refusals) from None
    finally:
        with suppress(FileNotFoundError):
            os.unlink(paths.gate_socket())


def _service(name: str, label: str = "", **environment: str) -> Child:
    return Child(label or name, [sys.executable, "-m", "batchbus_cli", "serve", name], **environment)


async def _run(server: Child, site: Catalog | None, nodes: dict[str, str], owner: str, web_port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    core = [_service(name, BATCHBUS_WEB=os.environ.get("BATCHBUS_WEB") or str(web_port)) for name in CORE]
    edge = [_service("gate"), *(_service("agent", f"agent-{name}", BATCHBUS_NODE=text) for name, text in nodes.items())]
    everyone = [server, *core, *edge]

    progress = Progress(everyone)

    async def open_up() -> None:
        async with Client(paths.credential_file(f"user-{owner}"), timeout=math.inf) as client:
            # No job comes in, and none starts, before each service has found the store whole and the site is in force.
            await _await_core(client, progress)
            if site:
                progress.awaited = {"the site file to take effect": "negotiator"}
                await client.apply_site(site.source, site.condor_config)
            await first_of(*(child.keep_running() for child in edge), _announce(client, nodes, everyone, progress))

    try:
        await first_of(stop.wait(), open_up(), progress.tell(), *(child.keep_running() for child in (server, *core)))
    finally:
        for children in (edge, core, [server]):
            await asyncio.gather(*(child.stop() for child in children))


async def _await_core(client: Client, progress: Progress) -> None:
    progress.awaited = {"the aggregator": "aggregator"}
    while progress.awaited:
        status = await client.status()
        active = {replica.service for replica in status.replicas if replica.role == "active"}
        away = [name for name in CORE if name not in active or not status.services.get(name, True)]
        progress.awaited = {f"the {name}": name for name in away}
        await asyncio.sleep(0.05 if away else 0)


async def _announce(client: Client, names: dict[str, str], children: list[Child], progress: Progress) -> None:
    while True:
        up = [node for node in await client.nodes() if node.name in names and "down" not in node.state]
        away = names.keys() - {node.name for node in up}
        progress.awaited = {f"node {name}": f"agent-{name}" for name in sorted(away)}
        if not await _gate_listens():
            progress.awaited["the gate"] = "gate"
        if not progress.awaited:
            break
        await asyncio.sleep(0.05)
    status = await client.status()
    for node in up:
        if not node.resources:
            raise Refused(Code.BAD_VALUE, f"node {node.name}: {node.comment}")
    write_private(Path(paths.cluster_folder(), _LAST_NODES), json.dumps(list(names.values())))
    for node in await client.nodes():
        if node.jobs and node.name not in names:
            note(f"the jobs on {node.name} stay running until --node {node.name} collects them")
    cpus = sum(int(node.resources_available["ncpus"]) for node in up)
    nodes = "1 node" if len(up) == 1 else f"{len(up)} nodes"
    web = f"; web page at {url}" if (url := (await client.request("web", {}, WebPage)).url) else ""
    print(f"ready: cluster {status.server}, {nodes}, {cpus} cpus, in {paths.cluster_folder()}{web}", flush=True)
    for child in children:
        child.has_worked = True
    await asyncio.Event().wait()


async def _gate_listens() -> bool:
    with suppress(OSError), paths.SocketAddress(paths.gate_socket()) as address:
        (await asyncio.open_unix_connection(address))[1].close()
        return True
    return False
