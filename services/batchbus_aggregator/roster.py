"""The services' replicas, as their pulses describe them."""

import time
from contextlib import suppress

import msgspec

from batchbus import api
from batchbus.bus import Message
from batchbus.vitals import PULSE_SECONDS, Pulse

_SILENT_SECONDS = 3 * PULSE_SECONDS
_FORGET_SECONDS = 60
_MOST_FOR_A_CREDENTIAL = 100
_ORDER = ("router", "planner", "negotiator", "aggregator", "gate")
_PULSES = msgspec.msgpack.Decoder(Pulse)


class Roster:
    def __init__(self) -> None:
        self._heard: dict[str, dict[str, tuple[float, Pulse]]] = {}  # By subject and replica.

    def hear(self, message: Message) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pulse, now = _PULSES.decode(message.data), time.monotonic()
            others = self._heard.get(message.subject, {}).items()
            kept = [item for item in others if item[0] != pulse.replica and item[1][0] > now - _FORGET_SECONDS]
            own = [(pulse.replica, (now, pulse))] * (pulse.role != "stopped")
            self._heard[message.subject] = dict([*kept, *own][-_MOST_FOR_A_CREDENTIAL:])

    def pulses(self) -> list[tuple[str, float, Pulse]]:
        """Each with its service, and how long ago it came."""
        now = time.monotonic()
        found = [
            (subject.split(".")[2], now - heard, pulse)
            for subject, replicas in self._heard.items()
            for heard, pulse in replicas.values()
            if heard > now - _FORGET_SECONDS
        ]
        return sorted(found, key=lambda item: (_ORDER.index(item[0]), item[2].host, item[2].pid))

    def views(self) -> list[api.ReplicaView]:
        return [
            api.ReplicaView(
                service,
                p.replica,
                p.host,
                p.pid,
                "silent" if age > _SILENT_SECONDS else p.role,
                p.lag,
                round(p.lag_seconds, 3),
            )
            for service, age, p in self.pulses()
        ]
