"""JetStream's streams as numbered messages: created, read in order, stored and trimmed."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec import Struct

from batchbus.bus.connection import Bus, JetStreamError, Message, NoReply, status_of
from batchbus.messages import subjects
from batchbus.messages.formats import LostData

log = structlog.get_logger()
T = TypeVar("T")

STREAM_NOT_FOUND = 10059
_IDLE = "100"  # The status of a heartbeat, which the server sends when it has had nothing else for a second.
_RETRY_SECONDS = 0.1
_PULL_MESSAGES = 512
_SILENCE_SECONDS = 3
_LEASE_SECONDS = 3  # No follower stands for election until its leader has been silent for 4 s.
_LIST_SECONDS = 10  # The server waits 4 s for consumers on a server that is away, and then leaves them out.
# A replica that has just taken the lead, or come back, may briefly have less than another has delivered.
_SHORTFALL_SECONDS = 20
_PULL = msgspec.json.encode(
    {"batch": _PULL_MESSAGES, "max_bytes": 24 << 20, "expires": 20 * 10**9, "idle_heartbeat": 10**9}
)


class Extent(Struct):
    """`first_seq` is past `last_seq` if all has been trimmed, and 0 if nothing was ever stored."""

    first_seq: int
    last_seq: int
    first_ts: datetime
    last_ts: datetime
    bytes: int = 0
    subjects: dict[str, int] = {}


class _Follower(Struct):
    name: str = ""
    lag: int = 0
    active: int = 0  # Nanoseconds since it was heard from, or 0 if it never was.

    @property
    def heard(self) -> bool:
        return 0 < self.active < _LEASE_SECONDS * 10**9

    @property
    def keeps_up(self) -> bool:
        return self.heard and self.lag < _PULL_MESSAGES


class _Group(Struct):
    leader: str = ""
    replicas: list[_Follower] = []


class StreamInfo(Struct):
    created: str
    ts: datetime  # The server's time.
    state: Extent
    cluster: _Group | None = None

    @property
    def current(self) -> bool:
        """A replica with no leader answers too, and so does a leader that has been cut off. Both may be behind."""
        if not (self.cluster and (followers := self.cluster.replicas)):
            return True
        heard = sum(follower.heard for follower in followers)
        return bool(self.cluster.leader) and 2 * heard >= len(followers)


class NotDelivered(Exception):
    """The server counts messages that it does not send: they were trimmed just now, or its files are damaged."""


class Shortfall:
    """Tells data that is lost from data that a trim has overtaken, or that one replica does not have yet."""

    def __init__(self, bus: Bus) -> None:
        self._patience = _SHORTFALL_SECONDS if bus.replicated else 0
        self._first: tuple[int, float] | None = None

    def at(self, position: int, evidence: str) -> Exception:
        """What to raise. The caller looks again until it has been stuck at one position for too long."""
        if self._first is None or self._first[0] != position:
            self._first = position, time.monotonic()
        elif time.monotonic() - self._first[1] >= self._patience:
            return LostData(evidence)
        return NoReply(evidence)

    def clear(self) -> None:
        self._first = None


def hole(name: str, first: int, last: int) -> str:
    return f"stream {name} has a hole from {first} to {last}"


async def persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a JetStream call until it succeeds."""
    logged = None
    while True:
        try:
            return await call()
        except NoReply:
            pass
        except JetStreamError as error:
            if error.code not in (logged, STREAM_NOT_FOUND):
                log.error("JetStream refuses a request; trying again", error=str(error))
            logged = error.code
        await asyncio.sleep(_RETRY_SECONDS)


async def call(bus: Bus, operation: str, **body: object) -> Any:
    return await bus.jetstream(f"$JS.API.{operation}", msgspec.json.encode(body) if body else b"")


async def stream_info(bus: Bus, name: str, **query: object) -> StreamInfo:
    info = msgspec.convert(await call(bus, f"STREAM.INFO.{name}", **query), StreamInfo)
    if not info.current:
        raise NoReply("the server that answered is not with a majority")
    return info


async def exists(bus: Bus, name: str) -> bool:
    async def look() -> bool:
        try:
            await stream_info(bus, name)
        except JetStreamError as error:
            if error.code != STREAM_NOT_FOUND:
                raise
            return False
        return True

    return await persistently(look)


async def create_stream(bus: Bus, name: str, **config: object) -> None:
    """Creates the stream, unless it exists. An administrator's own settings for it are left alone."""
    body: dict[str, object] = {
        "name": name,
        "subjects": [subjects.stream(name), f"{subjects.stream(name)}.>"],
        "storage": "file",
    }
    settings = {"deny_delete": True, "num_replicas": 3 if bus.replicated else 1} | config

    async def create() -> None:
        if not await exists(bus, name):
            await call(bus, f"STREAM.CREATE.{name}", **(body | settings))

    await persistently(create)


async def consume(
    bus: Bus, name: str, first: int, stored: int, take: Callable[[int, Message], object], only: str = ""
) -> None:
    """Gives `take` each message from `first` on, with its number, until it answers True. `stored` is the last so far.

    It reads through one throwaway consumer, and raises NoReply as soon as anything is in doubt.
    """
    inbox: asyncio.Queue[Message | None] = asyncio.Queue()
    consumer, subject = secrets.token_hex(8), bus.new_inbox()
    config = {
        "name": consumer,
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": first,
        "filter_subject": only,
        "ack_policy": "none",
        "mem_storage": True,
        "num_replicas": 1,
        "inactive_threshold": 10 * 10**9,
    }
    await call(bus, f"CONSUMER.CREATE.{name}.{consumer}", stream_name=name, config=config)
    unsubscribe = await bus.subscribe(subject, inbox.put_nowait)
    bus.on_reconnect.append(interrupt := partial(inbox.put_nowait, None))
    delivered, heard, reached = itertools.count(1), True, first - 1

    async def watch_for_silence() -> None:
        nonlocal heard
        while heard:
            heard = False
            await asyncio.sleep(_SILENCE_SECONDS / 2)
            # Twice, as after a long spell of work the timer is due before the socket has been read.
            await asyncio.sleep(0 if heard else _SILENCE_SECONDS / 2)
        interrupt()

    watchdog = asyncio.create_task(watch_for_silence())
    try:
        while await bus.publish(f"$JS.API.CONSUMER.MSG.NEXT.{name}.{consumer}", _PULL, subject):
            left = _PULL_MESSAGES
            while left:
                message, heard = await inbox.get(), True
                if message is None or (status := status_of(message)) not in ("", _IDLE, "408", "409"):
                    raise NoReply("the stream stopped answering")
                if status == _IDLE and reached < stored:
                    raise NotDelivered
                if status:
                    left = left if status == _IDLE else 0
                    continue
                sequence, left = message.metadata.sequence, left - 1
                reached = sequence.stream
                if sequence.consumer != next(delivered):
                    raise NoReply("a message went astray")
                if take(sequence.stream, message) is True:
                    return
        raise NoReply("the bus is not reachable")
    finally:
        watchdog.cancel()
        bus.on_reconnect.remove(interrupt)
        await unsubscribe()


async def read_stored(
    bus: Bus, name: str, take: Callable[[int, Message], None], after: int = 0, only: str = ""
) -> None:
    """Gives `take` each message that is there now, once. It raises LostData if the last cannot be read."""
    end, shortfall = 0, Shortfall(bus)

    def once(sequence: int, message: Message) -> bool:
        nonlocal after
        take(after := sequence, message)
        return sequence >= end or message.metadata.num_pending == 0

    async def read() -> None:
        nonlocal end
        extent = (await stream_info(bus, name, **({"subjects_filter": only} if only else {}))).state
        end = extent.last_seq
        if (extent.subjects or not only) and end > max(after, extent.first_seq - 1):
            try:
                await consume(bus, name, after + 1, end, once, only)
            except NotDelivered:
                raise shortfall.at(after, hole(name, max(after + 1, extent.first_seq), end)) from None

    await persistently(read)


async def slowest_reader(bus: Bus, name: str) -> int | None:
    """How far the stream has been sent to the one that is furthest behind."""
    listed = await _consumers(bus, name)
    return min((consumer["delivered"]["stream_seq"] for consumer in listed), default=None)


async def has_readers(bus: Bus, name: str) -> bool:
    """Whether anyone is waiting for its next message. The consumer of one who has gone lingers, and asks for none."""
    if not await exists(bus, name):
        return False
    return any(consumer["num_waiting"] for consumer in await persistently(lambda: _consumers(bus, name)))


async def _consumers(bus: Bus, name: str) -> list[Any]:
    return (await bus.jetstream(f"$JS.API.CONSUMER.LIST.{name}", timeout=_LIST_SECONDS))["consumers"] or []
