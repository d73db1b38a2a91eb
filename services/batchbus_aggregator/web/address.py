"""The address that users reach the page by."""

import re
import socket

from batchbus.refusal import Code, Refused, quoted


def given_url(text: str) -> str:
    """BATCHBUS_WEB_URL, ending in a slash so that the page's relative links work below a proxy's path."""
    if text and not re.fullmatch(r"https?://[^/?#\s]+[^?#\s]*", text):
        fix = "write it like https://hpc.example.org/batchbus, with no query"
        raise Refused(Code.BAD_VALUE, f"BATCHBUS_WEB_URL: {quoted(text)} is not the address of a page", fix)
    return text and text.rstrip("/") + "/"


def bound_url(host: str, port: int) -> str:
    if not host.strip("0.:"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
