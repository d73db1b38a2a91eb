"""Routers hand their commands to the one that wrote last, as one large batch costs far less than several that race.

The fence and the keys make it safe for either router to write such a command, at any time.
"""

import asyncio
from collections.abc import Callable

import msgspec

from batchbus import limits
from batchbus.bus.connection import Bus
from batchbus.bus.event_log import Stream
from batchbus.messages import subjects
from batchbus.messages.events import Command
from batchbus.messages.formats import OLDEST_WRITTEN

_PATIENCE_SECONDS = 0.5
_COMMANDS: msgspec.msgpack.Decoder[list[Command]] = msgspec.msgpack.Decoder(list[Command])
Take = Callable[[list[Command]], None]


class Handover:
    def __init__(self, bus: Bus, admitted: Stream[Command]) -> None:
        self._bus = bus
        self._admitted = admitted

    async def listen(self, take: Take) -> None:
        await self._bus.subscribe(_subject(self._admitted.writer), lambda message: take(_COMMANDS.decode(message.data)))

    async def give(self, commands: list[Command], take_back: Take) -> bool:
        """False if we should write them ourselves. `take_back` gets them once they ought to have been stored."""
        if not (writer := self._admitted.rival()):
            return False
        data = msgspec.msgpack.encode(commands)
        if len(data) > limits.MIB or not await self._bus.publish(_subject(writer), data):
            return False
        asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, take_back, commands)
        return True


def _subject(writer: bytes) -> str:
    """Routers of all releases since that format can share it, as each writes only the format that is in force."""
    return subjects.handover(f"{OLDEST_WRITTEN}-{writer.hex()}")
