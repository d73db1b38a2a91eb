"""Relays requests in the caller's name. A client writes a line `VERB JSON` and reads a line, as often as it likes."""

import asyncio
import os
import pwd
import re
import socket
import struct
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress

from batchbus import limits
from batchbus.bus.connection import Bus, NoReply
from batchbus.client.node_requests import NodeRequests, node_token_in
from batchbus.client.retry import REPLY_SECONDS
from batchbus.messages import subjects
from batchbus.messages.verbs import VERBS
from batchbus.refusal import Code, Refused
from batchbus.service.rpc import HOST_HEADER, failure, unknown_verb

_REPLY_SECONDS = 60
_LARGE_REQUESTS = 8
_VERB_BYTES = 300


class Relay:
    """No user can take all of its connections or its memory."""

    def __init__(self, bus: Bus, shared: bool) -> None:
        self._bus = bus
        self._nodes = NodeRequests(bus)
        self._shared = shared
        self._headers = None if bus.credential.name else {HOST_HEADER: os.uname().nodename}
        self._connections: Counter[int] = Counter()
        self._large: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LARGE_REQUESTS))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        uid = struct.unpack("iII", credentials)[1]
        self._connections[uid] += 1
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            if self._connections[uid] > limits.GATE_CONNECTIONS:
                cause = f"you have over {limits.GATE_CONNECTIONS:,} connections to the gate"
                writer.write(failure(Refused(Code.UNAVAILABLE, cause)) + b"\n")
            else:
                while not writer.is_closing():
                    await self._relay(uid, reader, writer)
        self._connections[uid] -= 1
        writer.close()

    async def _relay(self, uid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with AsyncExitStack() as held:
            try:
                line = await self._read_line(uid, reader, held)
                reply = await self._forward(self._subject(uid), line)
            except Refused as refused:
                reply = failure(refused)
        if not writer.is_closing():
            writer.write(reply + b"\n")
            await writer.drain()

    async def _read_line(self, uid: int, reader: asyncio.StreamReader, held: AsyncExitStack) -> bytes:
        parts: list[bytes] = []
        size = 0
        while True:
            try:
                parts.append(await reader.readuntil(b"\n"))
            except asyncio.LimitOverrunError as overrun:
                if not size:
                    await held.enter_async_context(self._large[uid])
                part = await reader.readexactly(overrun.consumed)
                size += len(part)
                # What is too much is read and dropped, so that a client that is still writing gets the refusal.
                if size <= limits.REQUEST_BYTES:
                    parts.append(part)
            else:
                size += len(parts[-1])
                limits.check("the request", size, limits.REQUEST_BYTES, fix="send fewer jobs at a time")
                return b"".join(parts)

    def _subject(self, uid: int) -> str:
        """Of this caller's requests, without the verb."""
        credential = self._bus.credential
        if not self._shared and uid not in (0, os.getuid()):
            raise Refused(Code.NOT_ALLOWED, "this cluster is private to another user")
        if credential.kind == "user":
            return credential.requests
        try:
            return f"{credential.requests}.{subjects.token(pwd.getpwuid(uid).pw_name)}"
        except KeyError:
            raise Refused(Code.NOT_ALLOWED, f"uid {uid} has no user name on this host") from None

    async def _forward(self, subject: str, line: bytes) -> bytes:
        word, _, body = line.strip().partition(b" ")
        verb = word[:_VERB_BYTES].decode(errors="replace")
        if node_token := node_token_in(verb):
            return await self._forward_to_node(subject, node_token, body)
        # A suffix names the replica that holds the rest of a reply.
        known = VERBS.get(re.sub(r"\.[0-9a-f]+\Z", "", verb))
        if known is None:
            raise unknown_verb(verb)
        if known.service == "agent":
            raise Refused(Code.BAD_MESSAGE, "the verb channel needs a node", "use the verb that logs gives")
        try:
            return await self._bus.request(f"{subject}.{verb}", body, _REPLY_SECONDS, self._headers)
        except NoReply as error:
            raise Refused(Code.UNAVAILABLE, f"the {known.service} did not answer: {error}") from None

    async def _forward_to_node(self, subject: str, node_token: str, body: bytes) -> bytes:
        try:
            reply = await self._nodes.request(subject, node_token, body, REPLY_SECONDS)
        except NoReply as error:
            raise Refused(Code.UNAVAILABLE, str(error)) from None
        # A node is trusted less than a service, and a second line would pass for the reply to the next request.
        return reply.partition(b"\n")[0]
