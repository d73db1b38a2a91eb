"""The HTTP server."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from batchbus.credential import Credential
from batchbus.vitals import Vitals, host_and_port
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.metrics import Metrics


@asynccontextmanager
async def serving_web(
    follower: Follower, metrics: Metrics, vitals: Vitals, credential: Credential
) -> AsyncIterator[str]:
    """Gives the page's address, with its token."""
    if (address := os.environ.get("BATCHBUS_WEB") or "0").lower() == "off":
        yield ""
        return
    # Replicas that share a credential share the token, and a new credential ends it.
    token = hmac.new(credential.password.encode(), b"web", "sha256").hexdigest()[:40]

    async def show_metrics(request: web.Request) -> web.Response:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return web.Response(body=metrics.text(), content_type="text/plain")

    application = web.Application()
    application.router.add_get("/metrics", show_metrics)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    try:
        await web.TCPSite(runner, *host_and_port("BATCHBUS_WEB", address)).start()
        yield "http://{}:{}/?token={token}".format(*runner.addresses[0][:2], token=token)
    finally:
        await runner.cleanup()
