"""Reads a job's output from its node, and follows it from one attempt to the next.

The reader keeps its place in the file, so a channel that is lost costs nothing: the next one goes on from there.
"""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from batchbus import api
from batchbus.client.channel import Channel
from batchbus.client.requests import Requests
from batchbus.client.retry import FOR_EVER
from batchbus.messages.api.logs import CHECKED_BYTES
from batchbus.refusal import Code, Refused

# These cost the channel, and another may work.
_PASSING = (Code.UNAVAILABLE, Code.WRONG_STATE)


class JobOutput:
    def __init__(self, requests: Requests, query: api.LogQuery, follow: bool, note: Callable[[str], None]) -> None:
        self._requests = requests
        self._query = query
        self._follow = follow
        self._note = note
        self._last_note = ""
        self._offset = 0
        self._tail = b""  # The bytes before the offset, by which a node knows that it has the same file.
        self._patience = requests.patience()  # With the node. It starts afresh whenever that gives something.
        self._complete = False

    async def read(self) -> AsyncGenerator[bytes]:
        source = await self._requests.ask("logs", self._query, api.LogSource)
        while True:
            if source.channel:
                try:
                    async with aclosing(self._read_channel(source)) as chunks:
                        async for data in chunks:
                            yield data
                except Refused as refused:
                    await self._recover(source, refused)
            else:
                await self._without_a_node(source)
            if self._complete:
                return
            source = await self._ask(self._query)

    async def _without_a_node(self, source: api.LogSource) -> None:
        if source.stage.state == "finished":
            raise Refused(Code.FINISHED, f"no node has the output of job {source.id}: {source.comment}")
        self._say(f"job {source.id} is waiting: {source.comment}")
        if self._follow:
            await self._next_stage(source.stage)
        else:
            self._complete = True

    async def _read_channel(self, source: api.LogSource) -> AsyncGenerator[bytes]:
        stage = source.stage
        following = self._follow and stage.state == "running"
        moved_on = asyncio.create_task(self._next_stage(stage)) if following else None
        try:
            async with Channel(self._requests, source.verb, source.channel) as channel:
                channel.write(msgspec.json.encode(self._position()) + b"\n")
                while not channel.ended:
                    if moved_on and not moved_on.done():
                        data = await _read_unless(channel, moved_on)
                    else:
                        channel.end_input()
                        data = await self._read_rest(channel, source)
                    if data:
                        self._advance(data)
                        yield data
            # Any other stage means another attempt, which may have added to the output.
            self._complete = moved_on is None or await moved_on == api.JobStage("finished", stage.attempt)
        finally:
            if moved_on:
                moved_on.cancel()
                await asyncio.gather(moved_on, return_exceptions=True)

    async def _read_rest(self, channel: Channel, source: api.LogSource) -> bytes:
        """No more is going to be written, so silence means that the node cannot read the file."""
        data = await channel.read()
        if not data and not channel.ended:
            cause = f"its folder, or the look-up of its owner, hangs on node {source.node}"
            self._patience.pause_after(Refused(Code.UNAVAILABLE, cause))
        return data

    async def _recover(self, source: api.LogSource, refused: Refused) -> None:
        """Returns once it is worth asking again, or else raises."""
        if refused.code == Code.STALE and self._follow:
            self._say(f"{refused.cause}; showing the new file from its start")
            self._offset, self._tail = 0, b""
        elif refused.code == Code.PENDING:
            if not self._follow:
                self._say(refused.cause)
                self._complete = True
        elif refused.code not in _PASSING:
            raise refused
        elif self._follow and source.stage.state == "running":
            if refused.code == Code.UNAVAILABLE:
                self._say(f"{refused.cause}; still trying")
            self._patience = self._requests.patience()
            await asyncio.sleep(0.5)
        elif source.node_up or self._follow or self._offset:
            cause = f"cannot read the output of job {source.id}: {refused.cause}"
            await asyncio.sleep(self._patience.pause_after(Refused(Code.UNAVAILABLE, cause)))
        else:
            cause = f"the output of job {source.id} is read on node {source.node}, which is away"
            raise Refused(Code.UNAVAILABLE, cause, "try again once it is back, or see the file's path with qstat -xf")

    async def _next_stage(self, stage: api.JobStage) -> api.JobStage:
        query = msgspec.structs.replace(self._query, after=stage)
        while (source := await self._ask(query)).stage == stage:
            pass
        return source.stage

    async def _ask(self, query: api.LogQuery) -> api.LogSource:
        """Jobs go on through an outage, so following one does too."""
        return await self._requests.ask("logs", query, api.LogSource, FOR_EVER if self._follow else None)

    def _position(self) -> api.LogPosition:
        return api.LogPosition(offset=self._offset, checksum=zlib.crc32(self._tail))

    def _advance(self, data: bytes) -> None:
        self._offset += len(data)
        self._tail = (self._tail + data[-CHECKED_BYTES:])[-CHECKED_BYTES:]
        self._patience, self._last_note = self._requests.patience(), ""

    def _say(self, text: str) -> None:
        if text != self._last_note:
            self._note(text)
        self._last_note = text


async def _read_unless(channel: Channel, other: asyncio.Task[api.JobStage]) -> bytes:
    """Gives nothing if the other task ends first."""
    reading = asyncio.create_task(channel.read())
    try:
        await asyncio.wait([reading, other], return_when=asyncio.FIRST_COMPLETED)
        return reading.result() if reading.done() else b""
    finally:
        reading.cancel()
