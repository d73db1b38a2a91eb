"""Keeps a note of how far DECIDED has got outside DECIDED, and holds a new term to it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from batchbus.bucket import Progress, has_catalog, read_progress, write_progress
from batchbus.bus import Bus, JetStreamError, NoReply
from batchbus.events import Decision
from batchbus.formats import LostData
from batchbus.state import State
from batchbus.streams import Stream

_NOTE_SECONDS = 1


async def catch_up_whole(bus: Bus, decided: Stream[Decision], state: State) -> None:
    """Raises unless DECIDED, which is being folded into `state`, has all that an earlier negotiator had stored."""
    noted, was_led = await read_progress(bus), await has_catalog(bus)
    decided.expect(noted.mark.position if noted else int(was_led))
    await decided.catch_up()
    if noted and (noted.store != state.store or state.lineage.lacks(noted.mark, decided.position)):
        raise LostData(f"stream DECIDED no longer has what was at position {noted.mark.position}")
    if state.loss:
        raise LostData(state.loss)


async def keep_note(bus: Bus, progress: Callable[[], Progress]) -> None:
    """Not with every batch, which would double the syncs. Nodes and history vouch for the last second."""
    noted = None
    while True:
        with suppress(NoReply, JetStreamError):
            if (latest := progress()) != noted:
                await write_progress(bus, latest)
                noted = latest
        await asyncio.sleep(_NOTE_SECONDS)
