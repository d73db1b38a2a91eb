"""The services' replicas, as their pulses describe them."""

import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from batchbus import api
from batchbus.bus.connection import Message
from batchbus.service.health import PULSE_SECONDS, Pulse
from batchbus_aggregator.skew import Skew

_SILENT_SECONDS = 3 * PULSE_SECONDS
_FORGET_SECONDS = 86400
_MOST_FOR_A_CREDENTIAL = 100
_ORDER = ("router", "planner", "negotiator", "aggregator", "gate")
_PULSES = msgspec.msgpack.Decoder(Pulse)


class Replica(Struct):
    service: str
    pulse: Pulse
    first_heard: float
    last_heard: float
    has_replaced: bool = False

    @property
    def silence(self) -> float:
        return time.monotonic() - self.last_heard

    @property
    def silent(self) -> bool:
        return self.silence > _SILENT_SECONDS

    def view(self) -> api.ReplicaView:
        pulse = self.pulse
        role, trouble = ("silent", "") if self.silent else (pulse.role, pulse.trouble)
        faults = {str(part): tally.count for part, tally in pulse.faults.items()}
        lag = pulse.lag, round(pulse.lag_seconds, 3)
        return api.ReplicaView(
            self.service, pulse.replica, pulse.host, pulse.pid, role, *lag, trouble, faults, pulse.format
        )


class ReplicaSet:
    """A replica that falls silent without a farewell stays as missing until another starts in its place."""

    def __init__(self, skew: Skew) -> None:
        self._skew = skew
        self._heard: dict[str, dict[str, Replica]] = {}  # By subject, which names the credential, and by replica.

    def hear(self, message: Message) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pulse, now = _PULSES.decode(message.data), time.monotonic()
            replicas, service = self._heard.setdefault(message.subject, {}), message.subject.split(".")[2]
            replica = replicas.pop(pulse.replica, None) or Replica(service, pulse, now, now)
            if pulse.role != "stopped":
                replica.pulse, replica.last_heard = pulse, now
                replicas[pulse.replica] = replica
                self._skew.hear(f"the {service} on {pulse.host}", pulse.clock)
            if len(replicas) > _MOST_FOR_A_CREDENTIAL:
                del replicas[next(iter(replicas))]

    def replicas(self) -> list[Replica]:
        for replicas in self._heard.values():
            _forget_replaced(replicas)
        found = (replica for replicas in self._heard.values() for replica in replicas.values())
        return sorted(found, key=lambda item: (_ORDER.index(item.service), item.pulse.host, item.pulse.pid))

    def views(self) -> list[api.ReplicaView]:
        return [replica.view() for replica in self.replicas()]


def _forget_replaced(replicas: dict[str, Replica]) -> None:
    for name, old in [item for item in replicas.items() if item[1].silent]:
        newer = (new for new in replicas.values() if new.first_heard > old.last_heard and not new.has_replaced)
        if successor := next(newer, None):
            successor.has_replaced = True
        if successor or old.silence > _FORGET_SECONDS:
            del replicas[name]
