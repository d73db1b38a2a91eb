"""A stream of batches: followed without a gap, and appended to behind a fence."""

import asyncio
import heapq
import itertools
import secrets
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from batchbus.bus.connection import Bus, JetStreamError, Message, NoReply
from batchbus.bus.jetstream import NotDelivered, Shortfall, StreamInfo, consume, hole, persistently, stream_info
from batchbus.messages import subjects
from batchbus.messages.formats import OLDEST_WRITTEN, LostData, check_head

E = TypeVar("E")

_BYTES_WORTH_PACKING = 500  # For each event.
_WRITER_BYTES = 8
_LONGEST_REST = 0.05
_LATELY_SECONDS = 0.5
_WRONG_SEQUENCE = (10071, 10164)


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
    compressed: bool = False  # The parts' data together, with zlib.


class FellBehind(Exception):
    """What the reader needs next has been trimmed away. It must start again from a snapshot."""


def as_message(batch: Batch[Any]) -> bytes:
    """Of a batch that is small enough for one."""
    return msgspec.msgpack.encode(_Frame(OLDEST_WRITTEN, bytes(_WRITER_BYTES), 0, 1, msgspec.msgpack.encode(batch)))


async def store_at(bus: Bus, name: str, sequence: int, data: bytes) -> bool:
    """False if that place is taken. The fence lets only one message in, however often this one is sent."""
    try:
        await bus.jetstream(subjects.stream(name), data, {"Nats-Expected-Last-Sequence": str(sequence - 1)})
    except JetStreamError as error:
        if error.code not in _WRONG_SEQUENCE:
            raise
        return False
    return True


class Stream(Generic[E]):
    """`on_batch` gets every batch once and in order, this process's own included, while `follow` runs."""

    def __init__(self, bus: Bus, name: str, event: Any, on_batch: Callable[[Batch[E]], None], after: int = 0) -> None:
        self.name = name
        self.position = after
        self.on_commit: Callable[[float], None] = lambda seconds: None
        self.write_failure: tuple[float, str] | None = None  # Since when the append in flight has failed, and why.
        self.writer = secrets.token_bytes(_WRITER_BYTES)  # Our name in what we append.
        self._last_write = self.writer, 0.0  # Whose batch was the last, and its time.
        self._bus = bus
        self._on_batch = on_batch
        self._frames = msgspec.msgpack.Decoder(_Frame)
        self._batches: msgspec.msgpack.Decoder[Batch[E]] = msgspec.msgpack.Decoder(Batch[event])
        self._parts: list[_Frame] = []
        self._writing: tuple[bytes, Batch[E]] | None = None
        self._written = 0
        self._crowded_commit = 0.0
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._ties = itertools.count()
        self._looking = asyncio.Lock()
        self._looks = 0
        self._last = 0
        self._expected = 0
        self._shortfall = Shortfall(bus)

    @property
    def whole(self) -> int:
        """The position of the last whole batch. A writer that dies may leave parts of another behind it."""
        return self.position - len(self._parts)

    def expect(self, position: int) -> None:
        """Someone has read this far, so a stream that ends sooner has lost data."""
        self._expected = max(self._expected, position)

    def rival(self) -> bytes | None:
        """Another writer, if the last batch is theirs and was stored lately."""
        writer, when = self._last_write
        return writer if writer != self.writer and 0 <= time.time() - when < _LATELY_SECONDS else None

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

    async def append(self, batch: Batch[E], format: int = OLDEST_WRITTEN) -> bool:
        """Stores the batch right after `position`. False means that another writer got there first."""
        data, name = msgspec.msgpack.encode(batch), self.writer + secrets.token_bytes(8)
        # Many small submits repeat one environment, which every reader would have to receive and decrypt.
        if compressed := len(batch.events) > 1 and len(data) > _BYTES_WORTH_PACKING * len(batch.events):
            data = zlib.compress(data, 1)
        size = self._bus.max_payload * 15 // 16
        starts = range(0, len(data), size)
        self._writing, began = (name, batch), time.monotonic()
        try:
            for sequence, start in enumerate(starts, self.position + 1):
                await self._store(
                    _Frame(format, name, start // size, len(starts), data[start : start + size], compressed), sequence
                )
                if self._written != sequence:
                    return False
            self.on_commit(seconds := time.monotonic() - began)
            self._crowded_commit = seconds * (len(batch.events) > 1)
            return True
        finally:
            self._writing = self.write_failure = None

    async def let_gather(self, commits: float) -> None:
        """After a batch of several events, rests for that many times as long as its commit took.

        Every batch costs every reader, so under load fewer and larger ones are faster. A lone event never waits.
        """
        if seconds := min(commits * self._crowded_commit, _LONGEST_REST):
            await asyncio.sleep(seconds)

    async def _store(self, frame: _Frame, sequence: int) -> None:
        """Returns once some frame holds `sequence`."""
        payload, began = msgspec.msgpack.encode(frame), time.monotonic()

        async def send() -> None:
            while self.position < sequence:
                try:
                    stored = await store_at(self._bus, self.name, sequence, payload)
                except (NoReply, JetStreamError) as error:
                    self.write_failure = began, str(error)
                    raise
                if stored:
                    if self.position < sequence:
                        self._accept(frame)
                else:
                    # With replicas, a refusal may only mean that another write was in flight, which may yet fail.
                    with suppress(TimeoutError):
                        async with asyncio.timeout(0.2):
                            await self.reach(sequence)

        await persistently(send)

    async def info(self) -> StreamInfo:
        return await stream_info(self._bus, self.name)

    def read(self, sequence: int, data: bytes) -> None:
        """Takes the next message, from the bus or from a backup."""
        try:
            check_head(f"stream {self.name}", data)
            self._accept(self._frames.decode(data))
        except (msgspec.DecodeError, zlib.error) as error:
            raise LostData(f"message {sequence} of stream {self.name} is damaged ({error})") from None

    async def _look_up(self) -> None:
        known, extent = max(self.position, self._expected), (await self.info()).state
        if extent.first_seq > self.position + 1:
            raise FellBehind(self.name)
        if extent.last_seq < known:
            raise self._shortfall.at(known, f"stream {self.name} ends at {extent.last_seq}, yet {known} was read")
        if extent.last_seq == self.position:
            self._shortfall.clear()
        self._last = extent.last_seq

    async def _consume(self) -> None:
        await self._look_up()
        try:
            await consume(self._bus, self.name, self.position + 1, self._last, self._take)
        except NotDelivered:
            if self.position < self._last:
                raise self._hole_until(self._last) from None

    def _take(self, sequence: int, message: Message) -> None:
        if sequence > self.position + 1:
            raise self._hole_until(sequence - 1)
        if sequence > self.position:
            self.read(sequence, message.data)

    def _hole_until(self, last: int) -> Exception:
        return self._shortfall.at(self.position, hole(self.name, self.position + 1, last))

    def _accept(self, frame: _Frame) -> None:
        self.position += 1
        own = self._writing[1] if self._writing and self._writing[0] == frame.batch else None
        if own:
            self._written = self.position
        self._parts = [*self._parts, frame] if frame.part else [frame]
        if len(self._parts) == frame.parts:
            parts, self._parts = self._parts, []
            batch = own or self._decoded(b"".join(part.data for part in parts), frame.compressed)
            self._last_write = frame.batch[:_WRITER_BYTES], min(batch.time, time.time())
            self._on_batch(batch)
        while self._waiters and self._waiters[0][0] <= self.position:
            if not (future := heapq.heappop(self._waiters)[2]).done():
                future.set_result(None)

    def _decoded(self, data: bytes, compressed: bool) -> Batch[E]:
        return self._batches.decode(zlib.decompress(data) if compressed else data)
