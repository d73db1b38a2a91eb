"""Nodes that run nothing: one process that speaks for many agents. A job ends at once, unless it is named long."""

import asyncio
import json
import secrets
import signal
import sys
from contextlib import contextmanager

import msgspec
import uvloop

from batchbus import subjects
from batchbus.bus import Bus
from batchbus.catalog import NodeScripts
from batchbus.credential import Credential
from batchbus.jobs import Outcome
from batchbus.orders import HEARTBEAT_SECONDS, Holding, Orders, Report
from tests.cluster import ROOT, Cluster, until

DONE = Outcome("exit", 0)
DECLARED = {"ncpus": "64", "mem": "256gb"}


@contextmanager
def simulated_cluster(folder, count, site=""):
    """Its one real node has no cpus."""
    with Cluster(folder, site, ["real:ncpus=0:mem=0"]) as cluster:
        credential = msgspec.structs.replace(cluster.credential("node-real"), user="many", password=secrets.token_hex())
        config = json.loads((path := cluster.folder / "nats/nats.conf").read_text())
        config["accounts"]["BATCHBUS"]["users"].append({"user": credential.user, "password": credential.password})
        path.write_text(json.dumps(config))
        (cluster.folder / "many.json").write_bytes(msgspec.json.encode(credential))
        cluster.process("nats-server").send_signal(signal.SIGHUP)
        command = [sys.executable, "-m", "tests.benchmarks.simulated", cluster.folder / "many.json", str(count)]
        cluster.simulator = cluster.spawn("simulated", command, PYTHONPATH=str(ROOT))

        def joined():
            return (
                json.loads(cluster.run("batchbus", "status", "--json", status=None).stdout)["nodes"]["usable"] > count
            )

        until(joined, 120)
        yield cluster


async def simulate(credential, count):
    bus, held = Bus(credential), {f"n{number:05}": {} for number in range(count)}
    orders_of, encode = msgspec.msgpack.Decoder(Orders).decode, msgspec.msgpack.Encoder().encode
    inbox = asyncio.Queue()
    await bus.connect()
    await bus.subscribe(subjects.node("*", "orders"), inbox.put_nowait)
    print("connected", file=sys.stderr, flush=True)

    async def obey():
        while True:
            message = await inbox.get()
            name, orders, results = message.subject.split(".")[2], orders_of(message.data), []
            for launch, entry in zip(orders.launches, orders.bundle.entries, strict=True):
                if entry.spec.name == "long":
                    held[name][launch.attempt] = Holding(launch.attempt, 0)
                else:
                    results.append((launch.attempt, DONE))
            for attempt, terms in orders.terms:
                if terms.stop and held[name].pop(attempt, None):
                    results.append((attempt, Outcome("stopped")))
            if results:
                await bus.publish(subjects.node(name, "results"), encode(Report(name, results)))

    async def beat():
        names, scripts = list(held), NodeScripts()
        while True:
            for part in range(30):
                for name in names[part::30]:
                    report = Report(name, [], list(held[name].values()), DECLARED, scripts, "")
                    await bus.publish(subjects.node(name, "heartbeat"), encode(report))
                await asyncio.sleep(HEARTBEAT_SECONDS / 30)

    await asyncio.gather(obey(), beat())


if __name__ == "__main__":
    uvloop.run(simulate(Credential.read(sys.argv[1]), int(sys.argv[2])))
