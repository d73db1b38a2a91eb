"""The HTTP server."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from batchbus.messages.credential import Credential
from batchbus.refusal import Code, Refused
from batchbus.service.health import Vitals, host_and_port
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.health import HealthWatch
from batchbus_aggregator.metrics import Metrics
from batchbus_aggregator.settings import AggregatorSettings
from batchbus_aggregator.web.access import add_safety_headers, guard
from batchbus_aggregator.web.address import bound_url, given_url
from batchbus_aggregator.web.feeds import Feeds
from batchbus_aggregator.web.query import parse_query
from batchbus_aggregator.web.stream import stream

_STATIC = Path(__file__).with_name("static")
# Not the system's table of types: a browser refuses a module that is served as anything else.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Streams never end by themselves, so a stop does not wait for them.
_STOP_SECONDS = 0.1


@asynccontextmanager
async def serving_web(
    follower: Follower,
    metrics: Metrics,
    health: HealthWatch,
    vitals: Vitals,
    credential: Credential,
    settings: AggregatorSettings,
) -> AsyncIterator[str]:
    """Gives the page's address, with its token."""
    if settings.web.lower() == "off":
        yield ""
        return
    host, port = host_and_port("BATCHBUS_WEB", settings.web)
    url = given_url(settings.web_url)
    # Replicas that share a credential share the token, and a new credential ends it.
    token = hmac.new(credential.password.encode(), b"web", "sha256").hexdigest()[:40]
    application = web.Application(middlewares=[guard(token, secure=url.startswith("https:"))])
    application.on_response_prepare.append(add_safety_headers)
    application.add_routes(_routes(Feeds(follower.current), metrics, health, vitals))
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_STOP_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            fix = "set BATCHBUS_WEB to another address, to 0 for any free port, or to off"
            raise Refused(Code.UNAVAILABLE, f"the web page cannot listen at {host}:{port}: {why}", fix) from None
        yield f"{url or bound_url(host, runner.addresses[0][1])}?token={token}"
    finally:
        await runner.cleanup()


def _routes(feeds: Feeds, metrics: Metrics, health: HealthWatch, vitals: Vitals) -> list[web.RouteDef]:
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in _STATIC.iterdir() if path.suffix in _TYPES}

    def file(name: str) -> web.Response:
        if name not in files:
            raise web.HTTPNotFound
        return web.Response(body=files[name][0], content_type=files[name][1], charset="utf-8")

    async def page(request: web.Request) -> web.Response:
        parse_query(request.query.items())
        return file("index.html")

    async def static(request: web.Request) -> web.Response:
        return file(request.match_info["name"])

    async def live(request: web.Request) -> web.StreamResponse:
        return await stream(request, feeds, parse_query(request.query.items()), health, vitals)

    async def show_metrics(_: web.Request) -> web.Response:
        return web.Response(body=metrics.text(), headers={"Content-Type": _METRICS_TYPE})

    async def own_health(_: web.Request) -> web.Response:
        return web.Response(status=503 if vitals.trouble else 200, text=f"{vitals.trouble or vitals.role}\n")

    return [
        web.get("/", page),
        web.get("/static/{name}", static),
        web.get("/live", live, allow_head=False),
        web.get("/metrics", show_metrics),
        web.get("/healthz", own_health),
    ]
