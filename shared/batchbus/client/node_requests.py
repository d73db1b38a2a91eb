"""Requests to a node's agent. Each reply comes by a subject that no other node may publish to."""

import asyncio
import itertools
import re
import secrets
from urllib.parse import unquote

from batchbus.bus.connection import Bus, Message, NoReply, status_of
from batchbus.messages import subjects

_CHANNEL_VERB = re.compile(re.escape(subjects.channel_verb("")) + r"([\w%~-]+)", re.ASCII)


def node_token_in(verb: str) -> str:
    """Empty unless a node answers this verb."""
    match = _CHANNEL_VERB.fullmatch(verb)
    return match[1] if match else ""


class NodeRequests:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._name = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Message | None]] = {}
        self._subscribed = False
        bus.on_reconnect.append(self._give_up)

    async def request(self, requests: str, node_token: str, data: bytes, seconds: float) -> bytes:
        """`requests` is the start of the caller's subjects."""
        if not self._subscribed:
            self._subscribed = True
            await self._bus.subscribe(self._reply_subject("*", "*"), self._on_reply)
        loop = asyncio.get_running_loop()
        reply = self._reply_subject(node_token, str(next(self._numbers)))
        future = self._waiting[reply] = loop.create_future()
        timer = loop.call_later(seconds, self._answer, reply, None)
        try:
            if not await self._bus.publish(f"{requests}.{subjects.channel_verb(node_token)}", data, reply):
                raise NoReply("the bus is not reachable")
            message = await future
        finally:
            timer.cancel()
            self._waiting.pop(reply, None)
        if message is None or status_of(message):
            raise NoReply(f"node {unquote(node_token)} does not answer")
        return bytes(message.data)

    def _reply_subject(self, node_token: str, number: str) -> str:
        return f"{subjects.channel_inbox(self._bus.credential.inbox, node_token)}.{self._name}.{number}"

    def _on_reply(self, message: Message) -> None:
        self._answer(message.subject, message)

    def _answer(self, reply: str, message: Message | None) -> None:
        future = self._waiting.pop(reply, None)
        if future and not future.done():
            future.set_result(message)

    def _give_up(self) -> None:
        """A reply that was sent while the connection was broken is lost."""
        for reply in list(self._waiting):
            self._answer(reply, None)
