"""Keeps the bucket, with its note of how far DECIDED has got, and holds a new term to that note."""

import asyncio
from collections.abc import Callable

import structlog

from batchbus.bus.catalog_kv import (
    Progress,
    empty_bucket,
    has_catalog,
    is_readable,
    read_progress,
    write_catalog,
    write_progress,
)
from batchbus.bus.connection import Bus, JetStreamError, NoReply
from batchbus.bus.event_log import Stream
from batchbus.messages.events import Decision
from batchbus.messages.formats import LostData
from batchbus.model.catalog import Catalog
from batchbus.state.cluster import State

log = structlog.get_logger()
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


async def renew_bucket(bus: Bus, catalog: Catalog, format: int) -> None:
    """It is a copy, so one that is damaged is written again."""
    if not await is_readable(bus):
        log.warning("the catalog's bucket is damaged; writing it again")
        await empty_bucket(bus)
    await write_catalog(bus, catalog, format)


async def keep_note(bus: Bus, stored: Callable[[], tuple[Progress, Catalog, int]]) -> None:
    """Not with every batch, which would double the syncs. Nodes and history vouch for the last second."""
    noted = None
    while True:
        progress, catalog, format = stored()
        if progress != noted:
            try:
                await write_progress(bus, progress)
                noted = progress
            except (NoReply, JetStreamError):
                await renew_bucket(bus, catalog, format)
        await asyncio.sleep(_NOTE_SECONDS)
