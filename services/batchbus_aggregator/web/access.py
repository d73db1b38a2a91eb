"""Who may see the page, and what a browser may do with it."""

import hmac
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from batchbus.refusal import Refused

_COOKIE_SECONDS = 30 * 86400
_NO_TOKEN = (
    "This page needs its token. Run `batchbus web` on the cluster, and open the address that it prints.\n"
    "A program sends the token as a header: Authorization: Bearer TOKEN\n"
)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def add_safety_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def guard(token: str, secure: bool) -> Middleware:
    def is_token(text: str) -> bool:
        return text.isascii() and hmac.compare_digest(text, token)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        in_link = is_token(request.query.get("token", ""))
        in_headers = is_token(request.cookies.get(_cookie(request), "")) or (
            scheme.lower() == "bearer" and is_token(bearer.strip())
        )
        if not (in_link or in_headers or request.path == "/healthz"):
            return web.Response(status=401, text=_NO_TOKEN, headers={"WWW-Authenticate": "Bearer"})
        if "token" in request.query and (in_link or in_headers) and request.method == "GET":
            response = web.Response(status=303, headers={"Location": _without_token(request)})
            # Lax, as Strict would turn away a shared link that is followed from a chat or a mail.
            response.set_cookie(
                _cookie(request), token, max_age=_COOKIE_SECONDS, httponly=True, samesite="Lax", secure=secure
            )
            return response
        try:
            return await handler(request)
        except Refused as refused:
            return web.Response(status=400, text=f"{refused}\n")

    return check


def _cookie(request: web.Request) -> str:
    """Browsers keep cookies by host alone, and a host may have several clusters. The port is the one they see."""
    port = request.host.rpartition(":")[2]
    return f"batchbus-{port}" if port.isascii() and port.isdecimal() else "batchbus"


def _without_token(request: web.Request) -> str:
    """Relative, so that it stays on this server, and below a proxy's path."""
    rest = urlencode([(name, value) for name, value in request.query.items() if name != "token"])
    return f"./{request.rel_url.raw_name}" + f"?{rest}" * bool(rest)
