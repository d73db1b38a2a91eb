"""Looks at the NATS servers, and at the replicas of each stream."""

import asyncio
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct

from batchbus import api
from batchbus.bus import catalog_kv
from batchbus.bus.connection import Bus, JetStreamError, Message, NoReply
from batchbus.bus.jetstream import STREAM_NOT_FOUND, StreamInfo
from batchbus.messages import subjects
from batchbus_aggregator.skew import Skew

_STREAMS = (
    subjects.ADMITTED,
    subjects.PLANNED,
    subjects.DECIDED,
    subjects.SNAPSHOTS,
    subjects.HISTORY,
    catalog_kv.STREAM,
)
_ANSWER_SECONDS = 1.5


class _Server(Struct):
    name: str
    ver: str
    time: datetime


class _ServerAnswer(Struct):
    server: _Server


class BusMonitor:
    def __init__(self, bus: Bus, skew: Skew) -> None:
        self._bus = bus
        self._skew = skew
        self._names: dict[str, None] = {}  # Of every server that has answered or been named, the latest last.
        self._streams: dict[str, api.StreamView] = {}

    async def look(self) -> tuple[list[api.ServerView], list[api.StreamView]]:
        streams = asyncio.gather(*map(self._look_at_stream, _STREAMS))
        versions, _ = await asyncio.gather(self._call_servers(), streams)
        servers = [api.ServerView(name, True, version) for name, version in versions.items()]
        missing = len(self._bus.credential.servers) - len(servers)
        names = [name for name in reversed(self._names) if name not in versions] + [""] * missing
        servers += [api.ServerView(name, False) for name in names[: max(missing, 0)]]
        views = [self._streams[name] for name in _STREAMS if name in self._streams]
        return sorted(servers, key=lambda server: server.name), views

    async def _call_servers(self) -> dict[str, str]:
        """The version of each that answers."""
        versions: dict[str, str] = {}
        all_in = asyncio.Event()

        def hear(message: Message) -> None:
            with suppress(msgspec.DecodeError):
                server = msgspec.json.decode(message.data, type=_ServerAnswer).server
                versions[server.name] = server.ver
                self._note_name(server.name)
                self._skew.hear(f"NATS server {server.name}", server.time.timestamp())
            if len(versions) >= len(self._bus.credential.servers):
                all_in.set()

        if not self._bus.connected:
            return versions
        unsubscribe = await self._bus.subscribe(inbox := self._bus.new_inbox(), hear)
        try:
            await self._bus.publish(subjects.SERVER_CALL, b'{"include_unused": true}', inbox)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await all_in.wait()
        finally:
            await unsubscribe()
        return versions

    async def _look_at_stream(self, name: str) -> None:
        try:
            answer = await self._bus.jetstream(f"$JS.API.STREAM.INFO.{name}", timeout=_ANSWER_SECONDS)
        except (NoReply, JetStreamError) as error:
            if not (isinstance(error, JetStreamError) and error.code == STREAM_NOT_FOUND):
                last = self._streams.get(name) or api.StreamView(name, "", 3 if self._bus.replicated else 1, 0, 0)
                self._streams[name] = api.StreamView(name, "", last.replicas, 0, last.bytes)
            return
        info = msgspec.convert(answer, StreamInfo)
        followers = info.cluster.replicas if info.cluster else []
        for follower in followers:
            self._note_name(follower.name)
        leader = info.cluster.leader if info.cluster and info.current else ""
        current = 1 + sum(follower.keeps_up for follower in followers) if leader else 0
        self._streams[name] = api.StreamView(name, leader, answer["config"]["num_replicas"], current, info.state.bytes)

    def _note_name(self, name: str) -> None:
        # A server that has never been heard from is listed under a description with blanks in it.
        if " " not in name:
            self._names.pop(name, None)
            self._names[name] = None
