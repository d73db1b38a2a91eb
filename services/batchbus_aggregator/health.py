"""What is wrong with the cluster, as `batchbus status`, the web page and the metrics all show it."""

import asyncio
from collections.abc import Iterator

from batchbus import api, limits
from batchbus.api import Alert
from batchbus.bus import nats_version
from batchbus.bus.connection import Bus
from batchbus.clock import TOLERANCE_SECONDS
from batchbus.feasibility.pending_reasons import first_few
from batchbus.messages.formats import LostData
from batchbus.refusal import printable
from batchbus.state.cluster import State
from batchbus.units import format_duration
from batchbus_aggregator.bus_monitor import BusMonitor
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.replicas import Replica

_LOOK_SECONDS = 2
_FAULT_SECONDS = 86400  # For how long a fault is an alert.
_LOW_DISK = 0.05
_WITHOUT = {
    "router": "no job can be submitted or changed",
    "planner": "new jobs wait",
    "negotiator": "new jobs wait",
}


class HealthWatch:
    def __init__(self, bus: Bus, follower: Follower) -> None:
        self.latest = api.Health()  # For the page and the metrics.
        self._follower = follower
        self._monitor = BusMonitor(bus, follower.skew)
        self._on_the_bus: tuple[list[api.ServerView], list[api.StreamView]] = [], []

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.look()

    async def look(self) -> None:
        """A server that is down takes a time-out to be sure of, which no request should wait for."""
        try:
            self._on_the_bus = await self._monitor.look()
        except Exception as error:
            self._follower.model.on_fault("view", "the state of the NATS servers is out of date", error)
        self.current()

    def current(self) -> api.Health:
        try:
            self.latest = self._health(*self._on_the_bus)
        except Exception as error:
            self._follower.model.on_fault("view", "the cluster's health is not known", error)
            self.latest = api.Health([Alert("fault", True, "The cluster's health is not known: see the log.")])
        return self.latest

    def _health(self, servers: list[api.ServerView], streams: list[api.StreamView]) -> api.Health:
        model, replicas, ahead = (
            self._follower.model,
            self._follower.replica_set.replicas(),
            self._follower.skew.ahead(),
        )
        rooms = {item.pulse.host: item.pulse.disk for item in replicas if item.pulse.disk and not item.silent}
        disks = [api.DiskView(host, room.free, room.total) for host, room in rooms.items()]
        alerts = [
            *_of_servers(servers),
            *_of_streams(streams),
            *_of_services(replicas, model.services),
            *_of_disks(disks),
            *_of_replicas(replicas),
            *_of_clocks(ahead),
            *_of_formats(replicas, model.state),
        ]
        if model.state.loss:
            alerts.insert(0, Alert("loss", True, f"Nothing starts, as {LostData(model.state.loss)}."))
        if down := [node.name for node in model.state.nodes.values() if not node.up]:
            count = "1 node is" if len(down) == 1 else f"{len(down):,} nodes are"
            alerts.append(Alert("node", False, f"{count} down: {first_few(down, 10)}."))
        if sick := [node.name for node in model.state.nodes.values() if node.up and not (node.usable or node.offline)]:
            alerts.append(
                Alert("node", False, f"Out of service by themselves, as pbsnodes -l tells: {first_few(sick, 10)}.")
            )
        alerts = [Alert(alert.kind, alert.critical, printable(alert.message)) for alert in alerts]
        skew = round(max(map(abs, ahead.values()), default=0), 3)
        return api.Health(sorted(alerts, key=lambda alert: not alert.critical), servers, streams, disks, skew)


def _of_servers(servers: list[api.ServerView]) -> Iterator[Alert]:
    if down := [server for server in servers if not server.up]:
        names = ", ".join(server.name for server in down if server.name)
        critical = 2 * len(down) >= len(servers)
        text = f"{len(down)} of {len(servers)} NATS servers {'does' if len(down) == 1 else 'do'} not answer"
        yield Alert("nats", critical, f"{text}: {names}." if names else f"{text}.")
    for server in servers:
        if server.up and not nats_version.is_recent(server.version):
            fix = f"upgrade it to {nats_version.OLDEST} or newer"
            yield Alert("nats", False, f"NATS server {server.name} is {server.version}, and can lose jobs: {fix}.")


def _of_streams(streams: list[api.StreamView]) -> Iterator[Alert]:
    if names := [stream.name for stream in streams if not stream.leader]:
        yield Alert("stream", True, f"Nothing can be stored in streams that have no leader: {', '.join(names)}.")
    short = (stream for stream in streams if stream.leader and stream.current < stream.replicas)
    if names := [f"{stream.name} ({stream.current} of {stream.replicas})" for stream in short]:
        yield Alert("stream", False, f"Streams are short of replicas: {', '.join(names)}.")


def _of_services(replicas: list[Replica], answering: dict[str, bool]) -> Iterator[Alert]:
    active = {item.service for item in replicas if item.pulse.role == "active" and not item.silent}
    for service, cost in _WITHOUT.items():
        # A replica that was killed a moment ago has not yet fallen silent.
        if service not in active or not answering.get(service, True):
            yield Alert("service", True, f"The {service} is not at work, so {cost}.")


def _of_disks(disks: list[api.DiskView]) -> Iterator[Alert]:
    for disk in disks:
        text = f"The store's disk on {disk.host} has {disk.free // limits.MIB:,} MiB left"
        if disk.free < limits.DISK_RESERVE_BYTES:
            yield Alert("disk", True, f"{text}, so new jobs are refused.")
        elif disk.free < max(_LOW_DISK * disk.total, 2 * limits.DISK_RESERVE_BYTES):
            yield Alert("disk", False, f"{text}.")


def _of_replicas(replicas: list[Replica]) -> Iterator[Alert]:
    troubled: dict[str, list[Replica]] = {}
    for replica in replicas:
        pulse = replica.pulse
        who = f"The {replica.service} on {pulse.host} (pid {pulse.pid})"
        if replica.silent:
            yield Alert("replica", False, f"{who} is missing: silent for {format_duration(int(replica.silence))}.")
        elif pulse.trouble and pulse.role != "starting":
            troubled.setdefault(pulse.trouble, []).append(replica)
        for tally in pulse.faults.values():
            if tally.age < _FAULT_SECONDS:
                count = "a fault" if tally.count == 1 else f"{tally.count:,} faults, the last"
                ago = format_duration(int(tally.age))
                yield Alert("fault", False, f"{who} contained {count} {ago} ago: {tally.last}.")
    for trouble, some in troubled.items():
        writes = any(item.service in _WITHOUT and item.pulse.role == "active" for item in some)
        names = first_few([f"{item.service} on {item.pulse.host}" for item in some])
        yield Alert("replica", writes, f"Not healthy, as {trouble}: {names}.")


def _of_formats(replicas: list[Replica], state: State) -> Iterator[Alert]:
    core = (item for item in replicas if item.service != "gate" and not item.silent)
    formats = {f"the {item.service} on {item.pulse.host}": item.pulse.format for item in core}
    formats |= {f"node {node.name}": node.format for node in state.nodes.values() if node.jobs or not node.silent}
    newest = max(formats.values(), default=0)
    if behind := [who for who, format in formats.items() if format < newest]:
        yield Alert("upgrade", False, f"Not yet upgraded to read format {newest}: {first_few(behind, 10)}.")


def _of_clocks(ahead: dict[str, float]) -> Iterator[Alert]:
    wrong = sorted((who for who in ahead if abs(ahead[who]) > TOLERANCE_SECONDS), key=lambda who: -abs(ahead[who]))
    if wrong:
        told = [f"{who} is {abs(ahead[who]):,.0f} s {'ahead' if ahead[who] > 0 else 'behind'}" for who in wrong]
        yield Alert("clock", False, f"Clocks differ: {first_few(told)}.")
