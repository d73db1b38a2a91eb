"""The Unix socket between an agent and its keeper, and the files beside it."""

import asyncio
import hashlib
import os
import sys
from pathlib import Path

import msgspec

import batchbus
from batchbus.paths import cluster_folder

# Not keeper.sock, at which the keeper of 0.1.0 may still listen.
SOCKET, LOG = "orders.sock", "keeper.log"
# From the agent, in place of orders: asks for a heartbeat.
ROLL_CALL = b""
# From the agent, before a Hello. No msgpack starts with this byte.
HELLO = b"\xc1"


class Hello(msgspec.Struct, frozen=True):
    """How to run the agent's code. A keeper of other code upgrades itself to that."""

    code: str
    python: bytes
    environment: dict[bytes, bytes]


def code_digest() -> str:
    """Of all that a keeper could be running, as it is on disk now."""
    digest = hashlib.sha256(os.fsencode(f"{sys.prefix} {sys.version}"))
    for package in (Path(batchbus.__file__).parent, Path(__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def hello() -> bytes:
    return HELLO + msgspec.msgpack.encode(Hello(code_digest(), os.fsencode(sys.executable), dict(os.environb)))


def spool_of(node: str) -> str:
    return os.path.join(cluster_folder(), "nodes", node)


def send(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():
        writer.write(len(data).to_bytes(4) + data)


async def receive(reader: asyncio.StreamReader) -> bytes | None:
    """None once the other side has gone."""
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
