"""The read model, each time that it is worth another look."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from batchbus_aggregator.read_model import ReadModel

Current = Callable[[], Awaitable[ReadModel]]
_TICK_SECONDS = 0.25


async def changes(
    current: Current, stale_seconds: float, also: Callable[[], object] = lambda: None
) -> AsyncIterator[ReadModel]:
    """At once, and then when it or `also` has changed. Time alone changes reasons and usage, if slowly."""
    seen, stale = None, 0.0
    while True:
        model = await current()
        version = model.position, model.last_id, tuple(model.services.values()), also()
        if version != seen or time.monotonic() > stale:
            yield model
            seen, stale = version, time.monotonic() + stale_seconds
        # All wake together, and so share one look-up of the streams' ends.
        await asyncio.sleep(_TICK_SECONDS - time.monotonic() % _TICK_SECONDS)
