"""The Unix socket between an agent and its keeper, and the files beside it."""

import asyncio
import os

from batchbus.paths import cluster_folder

SOCKET, LOG = "keeper.sock", "keeper.log"
# From the agent, in place of orders: asks for a heartbeat.
ROLL_CALL = b""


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
