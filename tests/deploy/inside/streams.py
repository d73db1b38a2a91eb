"""Prints what the NATS servers say of each stream."""

import asyncio
import json

from batchbus import folder
from batchbus.bus import Bus
from batchbus.credential import Credential
from batchbus.jetstream import call, persistently


async def main():
    await (bus := Bus(Credential.read(folder.credential_file("backup")), quiet=True)).connect()
    listed = await persistently(lambda: call(bus, "STREAM.LIST"))
    print(json.dumps({stream["config"]["name"]: stream for stream in listed["streams"]}))
    await bus.close()


asyncio.run(main())
