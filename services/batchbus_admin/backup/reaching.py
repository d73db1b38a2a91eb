"""Reaches a cluster's store, through a NATS server of our own if it is on this machine and none is running."""

import asyncio
import os
import pwd
from collections.abc import Awaitable, Callable
from typing import TypeVar

from batchbus.bus.connection import Bus
from batchbus.messages.formats import BrokenStore
from batchbus.refusal import Code, Refused
from batchbus.service import logs
from batchbus.service.runtime import first_of, leaf
from batchbus_admin.access.home import Home
from batchbus_admin.launcher.nats import lay_out_here, server_child

T = TypeVar("T")


def on_the_store(work: Callable[[Bus], Awaitable[T]], new: bool) -> T:
    logs.configure("backup")
    home, results = Home(), []
    if new and home.layout() is None:
        home.create()
        lay_out_here(home, None, pwd.getpwuid(os.getuid()).pw_name)
    credential = home.credentials()["backup"]
    layout = home.layout()
    server = server_child(home) if layout and layout.launched and home.take_launcher_lock() else None

    async def connected() -> None:
        await (bus := Bus(credential, quiet=True)).connect_within(30)
        try:
            results.append(await work(bus))
        finally:
            await bus.close()

    async def run() -> None:
        try:
            await (first_of(connected(), server.keep_running()) if server else connected())
        finally:
            if server:
                await server.stop()

    try:
        asyncio.run(run())
    except* (Refused, OSError) as errors:
        raise leaf(errors) from None
    except* BrokenStore as errors:
        raise Refused(Code.UNAVAILABLE, str(leaf(errors))) from None
    return results[0]
