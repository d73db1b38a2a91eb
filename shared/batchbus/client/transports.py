"""The two ways from a client to the services: over the bus with a credential, or through the host's gate."""

import asyncio

from batchbus import limits, paths
from batchbus.bus.connection import Bus, NoReply
from batchbus.client.node_requests import NodeRequests, node_token_in
from batchbus.messages.credential import Credential
from batchbus.refusal import Code, Refused

_GATE_CONNECTIONS = 256


class ByBus:
    def __init__(self, credential: Credential) -> None:
        if credential.kind != "user":
            raise Refused(Code.NOT_ALLOWED, f"{credential.user} is a credential for a {credential.kind}, not a user")
        self._bus = Bus(credential, quiet=True)
        self._nodes = NodeRequests(self._bus)

    async def open(self, seconds: float) -> None:
        await self._bus.connect_within(seconds)

    async def close(self) -> None:
        await self._bus.close()

    async def ask(self, verb: str, data: bytes, seconds: float) -> bytes:
        if self._bus.turned_away:
            raise Refused(Code.NOT_ALLOWED, f"the credential {self._bus.credential.user} has been revoked")
        if node_token := node_token_in(verb):
            return await self._nodes.request(self._bus.credential.requests, node_token, data, seconds)
        return await self._bus.request(f"{self._bus.credential.requests}.{verb}", data, seconds)


class ByGate:
    """A connection carries one request at a time."""

    def __init__(self) -> None:
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._room = asyncio.Semaphore(_GATE_CONNECTIONS)

    async def open(self, seconds: float) -> None:
        pass

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    async def ask(self, verb: str, data: bytes, seconds: float) -> bytes:
        writer = None
        try:
            async with self._room, asyncio.timeout(seconds):
                reader, writer = self._idle.pop() if self._idle else await _connect()
                writer.write(b"%b %b\n" % (verb.encode(), data))
                reply = await reader.readuntil(b"\n")
            self._idle.append((reader, writer))
            writer = None
        except (OSError, EOFError) as error:
            raise NoReply(f"the gate at {paths.nearest_gate()}: {str(error) or 'no answer came'}") from None
        finally:
            if writer:
                writer.close()
        return reply


async def _connect() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with paths.SocketAddress(paths.nearest_gate()) as address:
        return await asyncio.open_unix_connection(address, limit=limits.PAYLOAD_BYTES + 1)
