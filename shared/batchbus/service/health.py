"""How a service is doing: told to the aggregators each second, and to whatever probes its health."""

import asyncio
import os
import secrets
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from batchbus.bus.connection import Bus, JetStreamError, NoReply
from batchbus.bus.event_log import Stream
from batchbus.clock import Clock
from batchbus.faults import Faults, Part, Tally
from batchbus.messages import subjects
from batchbus.messages.formats import FORMAT
from batchbus.model.job import Count, Remark, Seconds
from batchbus.refusal import Code, Refused, quoted

Role = Literal["starting", "active", "standby", "stopped"]
PULSE_SECONDS = 1.0
BEACON_KINDS = ("planner", "negotiator")  # Few, as every client hears each of their replicas.
_TROUBLE_SECONDS = 3
COMMIT_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class Room(Struct):
    """Bytes, on the store's disk."""

    free: Count
    total: Count


class Pulse(Struct):
    replica: Remark
    host: Remark
    pid: Count
    role: Role
    lag: Count  # Stored batches that it has not yet acted on.
    lag_seconds: Seconds  # For how long the oldest of them has been known to wait.
    commits: Annotated[list[Count], Meta(max_length=len(COMMIT_BOUNDS) + 1)]  # How many took up to each bound.
    commit_seconds: Seconds
    clock: Seconds = 0.0  # Its machine's time of day.
    trouble: Remark = ""
    faults: dict[Part, Tally] = {}
    disk: Room | None = None
    format: Count = 1  # The newest that it can read.


class _Input(Struct):
    stream: Stream[Any]
    done: Callable[[], int]
    ends: deque[tuple[float, int]]  # When each end of the stream was seen that it has not yet reached.
    unanswered_since: float | None = None  # Of the looks at it that have failed in a row.


class Vitals:
    def __init__(self, bus: Bus, clock: Clock | None = None, faults: Faults | None = None) -> None:
        self.clock = clock or Clock()
        self.faults = faults or Faults()
        self.disk: Callable[[], Room | None] = lambda: None
        self._role: Role = "starting"
        self._news = asyncio.Event()
        self._bus = bus
        self._replica = secrets.token_hex(4)
        self._inputs: dict[str, _Input] = {}
        self._commits = [0] * (len(COMMIT_BOUNDS) + 1)
        self._commit_seconds = 0.0

    @property
    def role(self) -> Role:
        return self._role

    @role.setter
    def role(self, role: Role) -> None:
        self._role = role
        self._news.set()

    @property
    def trouble(self) -> str:
        """Empty if it is healthy."""
        if not self._bus.connected:
            return "the bus is not reachable"
        lately = time.monotonic() - _TROUBLE_SECONDS
        for name, item in self._inputs.items():
            if item.unanswered_since is not None and item.unanswered_since < lately:
                return f"stream {name} does not answer, as when most NATS servers are down"
            if item.stream.write_failure and item.stream.write_failure[0] < lately:
                return f"it cannot write to stream {name}: {item.stream.write_failure[1][:200]}"
        if self._bus.without_beacon:
            return "no planner or negotiator that can write is heard"
        return "starting" if self.role == "starting" else ""

    def watch(self, stream: Stream[Any], done: Callable[[], int] | None = None) -> None:
        """`done` gives how far it has acted, if that is not as far as it has read."""
        self._inputs[stream.name] = _Input(stream, done or (lambda: stream.position), deque(maxlen=100_000))
        stream.on_commit = self._committed

    def forget_streams(self) -> None:
        self._inputs = {}

    async def beat(self) -> None:
        if self._bus.credential.kind in ("node", "user"):
            await asyncio.Event().wait()
        await self._bus.subscribe(subjects.PULSE_CALL, lambda _: self._news.set())
        looking = asyncio.create_task(self._look_at_streams())
        try:
            while not looking.done():
                self._news.clear()
                await self._publish()
                with suppress(TimeoutError):
                    async with asyncio.timeout(PULSE_SECONDS):
                        await self._news.wait()
            await looking
        finally:
            looking.cancel()
            self.role = "stopped"
            await self._publish()

    async def _look_at_streams(self) -> None:
        """Apart from the pulse, which must go on while a stream has no leader."""
        signalled = False

        async def look(item: _Input) -> None:
            nonlocal signalled
            asked = time.monotonic()
            try:
                info = await item.stream.info()
            except (NoReply, JetStreamError):
                item.unanswered_since = item.unanswered_since or asked
                return
            item.unanswered_since = None
            if info.state.last_seq > item.done():
                item.ends.append((time.monotonic(), info.state.last_seq))
            if item.stream.name == subjects.DECIDED:
                self.clock.hear(info.ts.timestamp())
            if not signalled:
                signalled = True
                await self._bus.publish(subjects.BEACON, b"")

        while True:
            await asyncio.sleep(PULSE_SECONDS)
            signalled = not (self._bus.replicated and self._bus.credential.kind in BEACON_KINDS)
            await asyncio.gather(*map(look, self._inputs.values()))

    async def serve_health(self, address: str) -> None:
        from aiohttp import web

        async def health(_: web.Request) -> web.Response:
            return web.Response(status=503 if self.trouble else 200, text=f"{self.trouble or self.role}\n")

        application = web.Application()
        application.router.add_get("/healthz", health)
        await (runner := web.AppRunner(application, access_log=None)).setup()
        try:
            await web.TCPSite(runner, *host_and_port("BATCHBUS_HEALTH", address)).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    async def _publish(self) -> None:
        credential, now = self._bus.credential, time.monotonic()
        lag, oldest = 0, now
        for item in self._inputs.values():
            while item.ends and item.ends[0][1] <= item.done():
                item.ends.popleft()
            if item.ends:
                lag, oldest = lag + item.ends[-1][1] - item.done(), min(oldest, item.ends[0][0])
            # While a stream does not answer, nobody can say that nothing waits in it.
            oldest = min(oldest, item.unanswered_since or now)
        place = self._replica, os.uname().nodename, os.getpid()
        pulse = Pulse(*place, self.role, lag, now - oldest, self._commits, self._commit_seconds)
        pulse.clock, pulse.trouble, pulse.format = time.time(), self.trouble, FORMAT
        pulse.faults, pulse.disk = self.faults.tallies(), self.disk()
        subject = subjects.pulse(credential.kind, subjects.token(credential.user))
        await self._bus.publish(subject, msgspec.msgpack.encode(pulse))

    def _committed(self, seconds: float) -> None:
        self._commits[bisect_left(COMMIT_BOUNDS, seconds)] += 1
        self._commit_seconds += seconds


def host_and_port(setting: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdecimal() and int(port) < 1 << 16):
        raise Refused(Code.BAD_VALUE, f"{setting}: {quoted(address)} is not HOST:PORT or PORT")
    return host.strip("[]") or "127.0.0.1", int(port)
