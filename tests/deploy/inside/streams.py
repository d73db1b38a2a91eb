"""Prints what the NATS servers say of each stream."""

import asyncio
import json

from batchbus import paths
from batchbus.bus.connection import Bus
from batchbus.bus.jetstream import call, persistently
from batchbus.messages.credential import Credential


async def main():
    await (bus := Bus(Credential.read(paths.credential_file("backup")), quiet=True)).connect()
    listed = await persistently(lambda: call(bus, "STREAM.LIST"))
    print(json.dumps({stream["config"]["name"]: stream for stream in listed["streams"]}))
    await bus.close()


asyncio.run(main())
