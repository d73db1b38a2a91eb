"""A stream of batches: followed without a gap, and appended to behind a fence."""

import asyncio
import heapq
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import msgspec
import structlog
from msgspec import Struct

from batchbus import subjects
from batchbus.bus import Bus, JetStreamError, Message, NoReply, status_of

log = structlog.get_logger()
E = TypeVar("E")
T = TypeVar("T")

FORMAT = 1
_WRONG_SEQUENCE = (10071, 10164)
_STREAM_NOT_FOUND = 10059
_RETRY_SECONDS = 0.1
_PULL_SECONDS = 4
_PULL_MESSAGES = 512
_PULL = msgspec.json.encode({"batch": _PULL_MESSAGES, "max_bytes": 24 << 20, "expires": _PULL_SECONDS * 10**9})


class Batch(Struct, Generic[E], omit_defaults=True):
    """Events that are stored together, with how far their writer had read. That is what makes each pass once."""

    time: float
    events: list[E]
    admitted: int = 0
    planned: int = 0


class _Frame(Struct, array_like=True):
    """One message. A batch too large for one is cut up, and counts only once its last part is stored."""

    format: int
    batch: bytes
    part: int
    parts: int
    data: bytes


class BrokenStream(Exception):
    """The stream cannot be trusted, so its reader must stop."""


async def persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a JetStream call until it succeeds."""
    logged = None
    while True:
        try:
            return await call()
        except NoReply:
            pass
        except JetStreamError as error:
            if error.code not in (logged, _STREAM_NOT_FOUND):
                log.error("JetStream refuses a request; trying again", error=str(error))
            logged = error.code
        await asyncio.sleep(_RETRY_SECONDS)


async def create_stream(bus: Bus, name: str, **config: object) -> None:
    """Creates the stream, unless it exists. An administrator's own settings for it are left alone."""

    async def create() -> None:
        try:
            await bus.jetstream(f"$JS.API.STREAM.INFO.{name}")
        except JetStreamError as error:
            if error.code != _STREAM_NOT_FOUND:
                raise
            body = {"name": name, "subjects": [subjects.stream(name)], "storage": "file", "deny_delete": True} | config
            await bus.jetstream(f"$JS.API.STREAM.CREATE.{name}", msgspec.json.encode(body))

    await persistently(create)


class Stream(Generic[E]):
    """`on_batch` gets every batch once and in order, this process's own included, while `follow` runs."""

    def __init__(self, bus: Bus, name: str, event: Any, on_batch: Callable[[Batch[E]], None], after: int = 0) -> None:
        self.name = name
        self.position = after
        self.on_commit: Callable[[float], None] = lambda seconds: None
        self._bus = bus
        self._on_batch = on_batch
        self._frames = msgspec.msgpack.Decoder(_Frame)
        self._batches: msgspec.msgpack.Decoder[Batch[E]] = msgspec.msgpack.Decoder(Batch[event])
        self._parts: list[_Frame] = []
        self._writing: tuple[bytes, Batch[E]] | None = None
        self._written = 0
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._ties = itertools.count()
        self._looking = asyncio.Lock()
        self._looks = 0
        self._last = 0

    async def follow(self) -> None:
        while True:
            await persistently(self._consume)

    async def reach(self, position: int) -> None:
        if position > self.position:
            future = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiters, (position, next(self._ties), future))
            await future

    async def catch_up(self) -> None:
        """Returns once all that was stored before the call has been read. Concurrent calls share a look-up."""
        # A look-up that is under way may have left before the write that the caller must see.
        needed = self._looks + 1 + self._looking.locked()
        async with self._looking:
            if self._looks < needed:
                await persistently(self._look_up)
                self._looks = needed
        await self.reach(self._last)

    async def append(self, batch: Batch[E]) -> bool:
        """Stores the batch right after `position`. False means that another writer got there first."""
        data, name = msgspec.msgpack.encode(batch), secrets.token_bytes(12)
        size = self._bus.max_payload * 15 // 16
        starts = range(0, len(data), size)
        self._writing, began = (name, batch), time.monotonic()
        try:
            for sequence, start in enumerate(starts, self.position + 1):
                await self._store(
                    _Frame(FORMAT, name, start // size, len(starts), data[start : start + size]), sequence
                )
                if self._written != sequence:
                    return False
            self.on_commit(time.monotonic() - began)
            return True
        finally:
            self._writing = None

    async def _store(self, frame: _Frame, sequence: int) -> None:
        """Returns once some frame holds `sequence`. The fence lets only one in, however often this one is sent."""
        payload, fence = msgspec.msgpack.encode(frame), {"Nats-Expected-Last-Sequence": str(sequence - 1)}

        async def send() -> None:
            while self.position < sequence:
                try:
                    await self._bus.jetstream(subjects.stream(self.name), payload, fence)
                except JetStreamError as error:
                    if error.code not in _WRONG_SEQUENCE:
                        raise
                    await self.catch_up()
                else:
                    if self.position < sequence:
                        self._accept(frame)

        await persistently(send)

    async def end(self) -> int:
        return int((await self._bus.jetstream(f"$JS.API.STREAM.INFO.{self.name}"))["state"]["last_seq"])

    async def _look_up(self) -> None:
        known = self.position
        self._last = await self.end()
        if self._last < known:
            raise BrokenStream(f"stream {self.name} ends at {self._last}, yet {known} was read: its store lost data")

    async def _consume(self) -> None:
        """Reads through one throwaway consumer, until anything is in doubt."""
        inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        name, subject = secrets.token_hex(8), self._bus.new_inbox()
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.position + 1,
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": 30 * 10**9,
        }
        await self._look_up()
        body = msgspec.json.encode({"stream_name": self.name, "config": config})
        await self._bus.jetstream(f"$JS.API.CONSUMER.CREATE.{self.name}.{name}", body)
        unsubscribe = await self._bus.subscribe(subject, inbox.put_nowait)
        self._bus.on_reconnect.append(interrupt := lambda: inbox.put_nowait(None))
        delivered = itertools.count(1)
        try:
            while await self._bus.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self.name}.{name}", _PULL, subject):
                for _ in range(_PULL_MESSAGES):
                    async with asyncio.timeout(_PULL_SECONDS + 2):
                        message = await inbox.get()
                    if message is None or status_of(message) not in ("", "408", "409"):
                        raise NoReply
                    if status_of(message):
                        break
                    sequence = message.metadata.sequence
                    if sequence.consumer != next(delivered):
                        raise NoReply
                    self._read(sequence.stream, message.data)
        except TimeoutError:
            pass
        finally:
            self._bus.on_reconnect.remove(interrupt)
            await unsubscribe()

    def _read(self, sequence: int, data: bytes) -> None:
        if sequence > self.position + 1:
            raise BrokenStream(f"stream {self.name} has a hole: {sequence} follows {self.position}")
        if sequence > self.position:
            try:
                self._accept(self._frames.decode(data))
            except msgspec.DecodeError as error:
                raise BrokenStream(f"message {sequence} of stream {self.name} is damaged: {error}") from None

    def _accept(self, frame: _Frame) -> None:
        if frame.format > FORMAT:
            raise BrokenStream(f"stream {self.name} has format {frame.format}, and this batchbus reads {FORMAT}")
        self.position += 1
        own = self._writing[1] if self._writing and self._writing[0] == frame.batch else None
        if own:
            self._written = self.position
        self._parts = [*self._parts, frame] if frame.part else [frame]
        if len(self._parts) == frame.parts:
            parts, self._parts = self._parts, []
            self._on_batch(own or self._batches.decode(b"".join(part.data for part in parts)))
        while self._waiters and self._waiters[0][0] <= self.position:
            if not (future := heapq.heappop(self._waiters)[2]).done():
                future.set_result(None)
