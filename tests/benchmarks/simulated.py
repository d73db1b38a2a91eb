"""Nodes that run nothing: one process that speaks for many agents. A job ends at once, unless it is named long."""

import asyncio
import json
import secrets
import signal
import sys
from contextlib import contextmanager

import msgspec
import uvloop

from batchbus.bus.connection import Bus
from batchbus.messages import subjects
from batchbus.messages.credential import Credential
from batchbus.messages.formats import FORMAT
from batchbus.messages.node_protocol import HEARTBEAT_SECONDS, AttemptStatus, Orders, Report
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import Outcome
from tests.cluster import ROOT, Cluster, connected

DONE = Outcome("exit", 0)
DECLARED = {"ncpus": "64", "mem": "256gb"}


def admit_simulator(cluster):
    """One credential speaks for every node, which batchbus itself never issues."""
    config = json.loads((path := cluster.folder / "nats/nats.conf").read_text())
    credential = Credential.read(cluster.folder / "many.json")
    config["accounts"]["BATCHBUS"]["users"].append({"user": credential.user, "password": credential.password})
    path.write_text(json.dumps(config))
    cluster.process("nats-server").send_signal(signal.SIGHUP)


@contextmanager
def simulated_cluster(folder, count, site="", users=(), **env):
    """Its one real node has no cpus."""
    with Cluster(folder, site, ["real:ncpus=0:mem=0"], **env) as cluster:
        for user in users:
            cluster.run("batchbus", "credentials", "issue", "user", user)
        credential = msgspec.structs.replace(cluster.credential("node-real"), user="many", password=secrets.token_hex())
        (cluster.folder / "many.json").write_bytes(msgspec.json.encode(credential))
        admit_simulator(cluster)
        command = [sys.executable, "-m", "tests.benchmarks.simulated", cluster.folder / "many.json", str(count)]
        cluster.spawn("simulated", command, PYTHONPATH=str(ROOT))

        async def joined():
            async with cluster.client() as client:
                while (await client.status()).nodes["usable"] <= count:
                    await asyncio.sleep(0.2)

        asyncio.run(joined())
        yield cluster


class Users:
    """Many users' requests, sent as the gate would send them."""

    def __init__(self, cluster, count, prefix="user"):
        self._credential, self._names = cluster.credential("gate"), [f"{prefix}{number}" for number in range(count)]

    def requests(self, jobs_of):
        """Encoded beforehand, 1,000 jobs in each, with the users taking turns."""
        jobs = {name: jobs_of(number) for number, name in enumerate(self._names)}
        return [
            (name, msgspec.json.encode({"jobs": own[start : start + 1000], "workdir": "/"}))
            for start in range(0, len(jobs[self._names[0]]), 1000)
            for name, own in jobs.items()
        ]

    def submit(self, requests):
        self._ask("submit", requests, 4)

    def wait(self):
        self._ask("wait", [(name, b'{"timeout": 50}') for name in self._names], 1, b'"done":true')

    def settle(self):
        """Returns once the negotiator has taken all that was submitted, as a command follows the same streams."""
        self._ask("hold", [(self._names[0], b'{"ids": ["999999999"], "key": "settle"}')], 1, b"Unknown Job")

    def _ask(self, verb, requests, in_flight, wanted=b'"ids"'):
        async def send(bus, left):
            for name, data in left:
                while wanted not in (
                    reply := await bus.request(f"{self._credential.requests}.{name}.{verb}", data, 300)
                ):
                    assert verb != "submit", reply

        async def send_all():
            async with connected(self._credential) as bus:
                left = iter(requests)
                await asyncio.gather(*(send(bus, left) for _ in range(in_flight)))

        uvloop.run(send_all())


async def simulate(credential, count):
    bus, held = Bus(credential, quiet=True), {f"n{number:05}": {} for number in range(count)}
    orders_of, encode = msgspec.msgpack.Decoder(Orders).decode, msgspec.msgpack.Encoder().encode
    inbox, scripts = asyncio.Queue(), NodeScripts()
    first_nodes = {}  # Of the short jobs that wait for their other parts.
    await bus.connect()
    await bus.subscribe(subjects.node("*", "orders"), inbox.put_nowait)
    print("connected", file=sys.stderr, flush=True)

    async def obey():
        while True:
            message = await inbox.get()
            name, orders, results = message.subject.split(".")[2], orders_of(message.data), []
            ready = []
            for launch, entry in zip(orders.launches, orders.bundle.entries, strict=True):
                if entry.spec.name == "long" or launch.terms.wait:
                    held[name][launch.attempt] = status = AttemptStatus(launch.attempt, 0)
                    if launch.terms.wait:
                        ready.append(status)
                        if entry.spec.name != "long" and launch.slots[0].node == name:
                            first_nodes[launch.attempt] = name
                else:
                    results.append((launch.attempt, DONE))
            for attempt, terms in orders.terms:
                if terms.stop and held[name].pop(attempt, None):
                    results.append((attempt, Outcome("stopped")))
                elif not terms.wait and first_nodes.get(attempt) == name:
                    results.append((attempt, DONE))
                    del held[name][attempt], first_nodes[attempt]
                elif attempt in held[name]:
                    held[name][attempt] = AttemptStatus(attempt, terms.version)
            if results or ready:
                await bus.publish(subjects.node(name, "results"), encode(Report(name, results, ready)))
            if orders.challenge:
                await heartbeat(name, orders.challenge)

    async def heartbeat(name, answer=""):
        report = Report(name, [], list(held[name].values()), DECLARED, scripts, "", answer=answer, format=FORMAT)
        await bus.publish(subjects.node(name, "heartbeat"), encode(report))

    async def beat():
        names = list(held)
        while True:
            for part in range(30):
                for name in names[part::30]:
                    await heartbeat(name)
                await asyncio.sleep(HEARTBEAT_SECONDS / 30)

    await asyncio.gather(obey(), beat())


if __name__ == "__main__":
    uvloop.run(simulate(Credential.read(sys.argv[1]), int(sys.argv[2])))
