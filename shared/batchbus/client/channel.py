"""The user's end of a channel to a process on a node."""

import asyncio
from contextlib import suppress
from typing import Self

from batchbus import api
from batchbus.client.requests import Requests
from batchbus.messages.api.channel import CHUNK_BYTES
from batchbus.refusal import Refused

_CLOSE_SECONDS = 1


class Channel:
    """Use it with `async with`. What is written goes to the node with the next read."""

    def __init__(self, requests: Requests, verb: str, name: str) -> None:
        self.ended = False
        self._requests = requests
        self._verb = verb
        self._name = name
        self._received = 0
        self._sent = 0
        self._unsent = b""
        self._input_ends = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # If this is lost, the node closes the channel once it has been idle for a while.
        with suppress(Refused, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._exchange(api.Exchange(channel=self._name, close=True))

    def write(self, data: bytes) -> None:
        self._unsent += data

    def end_input(self) -> None:
        self._input_ends = True

    async def read(self) -> bytes:
        """The next bytes, or none if the node has had none for a second. If it fails or is cancelled, none are lost."""
        data = self._unsent[:CHUNK_BYTES]
        end = self._input_ends and data == self._unsent
        reply = await self._exchange(
            api.Exchange(channel=self._name, received=self._received, sent=self._sent, data=data, end=end)
        )
        self._unsent, self._sent = self._unsent[reply.taken - self._sent :], reply.taken
        self._received += len(reply.data)
        self.ended = reply.ended
        return reply.data

    async def _exchange(self, exchange: api.Exchange) -> api.Exchanged:
        return await self._requests.ask(self._verb, exchange, api.Exchanged, seconds=0)
