"""One viewer's server-sent events."""

import asyncio
from contextlib import suppress

from aiohttp import web

from batchbus.service.health import Vitals
from batchbus_aggregator.health import HealthWatch
from batchbus_aggregator.web.feeds import Feed, Feeds, event
from batchbus_aggregator.web.query import Query

# The page takes a longer silence for a lost connection.
_BEAT_SECONDS = 2
_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}


async def stream(
    request: web.Request, feeds: Feeds, query: Query, health: HealthWatch, vitals: Vitals
) -> web.StreamResponse:
    """Each event is a whole panel, so a slow viewer skips to the latest and one that reconnects has missed nothing."""
    response, news = web.StreamResponse(headers=_HEADERS), asyncio.Event()
    sent: dict[Feed, bytes] = {}
    with suppress(ConnectionError), feeds.following(query, news) as followed:
        await response.prepare(request)
        while True:
            news.clear()
            await response.write(event("beat", {"trouble": vitals.trouble, "alerts": health.latest.alerts}))
            for feed in followed:
                if feed.latest and feed.latest is not sent.get(feed):
                    sent[feed] = feed.latest
                    await response.write(feed.latest)
            with suppress(TimeoutError):
                async with asyncio.timeout(_BEAT_SECONDS):
                    await news.wait()
    return response
