"""The picture, each time that it is worth another look."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from batchbus_aggregator.picture import Picture

Current = Callable[[], Awaitable[Picture]]
_TICK_SECONDS = 0.25


async def changes(
    current: Current, stale_seconds: float, also: Callable[[], object] = lambda: None
) -> AsyncIterator[Picture]:
    """At once, and then when it or `also` has changed. Time alone changes reasons and usage, if slowly."""
    seen, stale = None, 0.0
    while True:
        picture = await current()
        version = picture.position, picture.last_id, tuple(picture.services.values()), also()
        if version != seen or time.monotonic() > stale:
            yield picture
            seen, stale = version, time.monotonic() + stale_seconds
        # All wake together, and so share one look-up of the streams' ends.
        await asyncio.sleep(_TICK_SECONDS - time.monotonic() % _TICK_SECONDS)
