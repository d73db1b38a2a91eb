"""Keeps a node's channels: an aggregator grants each to one user, and only that user's requests reach it."""

import asyncio
from contextlib import suppress

import msgspec
import structlog

from batchbus import api
from batchbus.bus.connection import Bus, Message
from batchbus.messages import subjects
from batchbus.messages.channel_grant import Grant
from batchbus.refusal import Code, Refused
from batchbus.service.health import Vitals
from batchbus.service.rpc import Caller, serve_requests
from batchbus_agent.channel.process_channel import ProcessChannel

log = structlog.get_logger()
CHANNELS_PER_USER = 64
_GRANTS_PER_USER = 256
# A grant and its first request come by different ways, so either may be first.
_GRANT_WAIT_SECONDS = 1
_GRANT_SECONDS = 30
_READER = "batchbus_agent.channel.output_reader"
_GRANTS = msgspec.msgpack.Decoder(Grant)
_serving: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


class Channels:
    def __init__(self, node: str) -> None:
        self._node = node
        # Each by user, and then by the channel's name.
        self._granted: dict[str, dict[str, Grant]] = {}
        self._open: dict[str, dict[str, ProcessChannel]] = {}
        self._news = asyncio.Event()

    def on_grant(self, message: Message) -> None:
        try:
            grant = _GRANTS.decode(message.data)
        except msgspec.DecodeError as error:
            log.warning("a grant of a channel cannot be read", error=str(error))
            return
        granted = self._granted.setdefault(grant.output.owner, {})
        granted[grant.channel] = grant
        if len(granted) > _GRANTS_PER_USER:
            del granted[next(iter(granted))]
        asyncio.get_running_loop().call_later(_GRANT_SECONDS, granted.pop, grant.channel, None)
        self._news.set()

    async def exchange(self, caller: Caller, exchange: api.Exchange) -> api.Exchanged:
        if exchange.close:
            self._close(caller.name, exchange.channel)
            return api.Exchanged(b"", 0, ended=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRANT_WAIT_SECONDS):
                while (channel := self._find(caller.name, exchange.channel)) is None:
                    self._news.clear()
                    await self._news.wait()
        if channel is None:
            raise Refused(Code.WRONG_STATE, f"node {self._node} has no such channel for {caller.name}", "open another")
        return await channel.exchange(exchange)

    def _find(self, user: str, name: str) -> ProcessChannel | None:
        """The first request for a channel starts its process."""
        if channel := self._open.get(user, {}).get(name):
            return channel
        grant = self._granted.get(user, {}).get(name)
        if grant is None:
            return None
        channels = self._open.setdefault(user, {})
        if len(channels) >= CHANNELS_PER_USER:
            raise Refused(Code.UNAVAILABLE, f"{user} has {CHANNELS_PER_USER} channels open on node {self._node}")
        del self._granted[user][name]
        channel = channels[name] = ProcessChannel(_READER, msgspec.json.encode(grant.output))
        # It counts until its process is gone, so a folder that hangs cannot fill the node with them.
        channel.gone.add_done_callback(lambda _: channels.pop(name))
        return channel

    def _close(self, user: str, name: str) -> None:
        self._granted.get(user, {}).pop(name, None)
        if channel := self._open.get(user, {}).get(name):
            channel.close()


async def serve_channel(bus: Bus, node: str) -> None:
    """Returns once it has subscribed. It serves for as long as the loop runs."""
    channels, token = Channels(node), subjects.token(node)
    await bus.subscribe(subjects.node(token, "grants"), channels.on_grant)
    # Vitals of its own, as the agent's say whether it has a keeper.
    vitals = Vitals(bus)
    task = asyncio.create_task(serve_requests(bus, "agent", {subjects.channel_verb(token): channels.exchange}, vitals))
    _serving.add(task)
    task.add_done_callback(_serving.discard)
    while vitals.role != "active":
        await asyncio.sleep(0)
        if task.done():
            return task.result()
    return None
