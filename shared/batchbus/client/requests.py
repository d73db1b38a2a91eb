"""Sends the Client's requests: again while the cluster is unavailable, and a page at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import msgspec

from batchbus import api, limits
from batchbus.bus.connection import NoReply
from batchbus.client.node_requests import node_token_in
from batchbus.client.paging import Pager
from batchbus.client.retry import REPLY_SECONDS, Patience
from batchbus.client.transports import ByBus, ByGate
from batchbus.refusal import Code, Refused, not_utf8

T = TypeVar("T")


class Requests:
    """Where a method takes `seconds`, that is how long an outage it outlasts, in place of `timeout`."""

    def __init__(self, transport: ByBus | ByGate, timeout: float | None) -> None:
        self._transport = transport
        self._timeout = timeout

    def patience(self, seconds: float | None = None) -> Patience:
        return Patience(self._timeout if seconds is None else seconds)

    async def ask(self, verb: str, message: object, reply: type[T], seconds: float | None = None) -> T:
        return await self.ask_afresh(verb, lambda: message, reply, seconds)

    async def ask_afresh(self, verb: str, compose: Callable[[], object], reply: type[T], seconds: float | None) -> T:
        """For a message that depends on when it is sent."""
        patience = self.patience(seconds)
        while True:
            message = compose()
            data = _encoded(message)
            try:
                return await self._try(verb, data, reply, REPLY_SECONDS + _time_to_wait(verb, message))
            except Refused as refused:
                await asyncio.sleep(patience.pause_after(refused, changes=b'"key":' in data))

    async def pages(self, verb: str, query: object, reply: type[T], seconds: float | None = None) -> AsyncIterator[T]:
        pager = Pager(verb, msgspec.to_builtins(query))
        while not pager.done:
            page = await self.ask(pager.verb, pager.query, reply, seconds)
            pager.turn(partial(getattr, page))
            yield page

    async def _try(self, verb: str, data: bytes, reply: type[T], seconds: float) -> T:
        try:
            answer = await self._transport.ask(verb, data, seconds)
        except NoReply as error:
            cause = str(error) if node_token_in(verb) else f"the cluster did not answer: {error}"
            raise Refused(Code.UNAVAILABLE, cause) from None
        if answer.startswith(b'{"error"'):
            raise msgspec.json.decode(answer, type=api.Failure).error.refused()
        return msgspec.json.decode(answer, type=reply)


def _encoded(message: object) -> bytes:
    try:
        data = msgspec.json.encode(message)
    except UnicodeEncodeError as error:
        raise not_utf8("the name or value", error.object) from None
    limits.check("the request", len(data), limits.REQUEST_BYTES, fix="send fewer jobs at a time")
    return data


def _time_to_wait(verb: str, message: object) -> float:
    """For how long the service may hold the request on purpose."""
    if isinstance(message, api.Wait | api.Watch):
        return message.timeout
    return api.Wait().timeout if verb in ("wait", "logs") else 0
