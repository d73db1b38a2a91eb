"""Runs a service as a process: its settings, its connection, and a clean stop on SIGTERM."""

import asyncio
import gc
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

import structlog
import uvloop

from batchbus import paths
from batchbus.bus import nats_version
from batchbus.bus.connection import Bus, Message, NoReply
from batchbus.bus.event_log import FellBehind
from batchbus.bus.jetstream import exists, persistently, stream_info
from batchbus.clock import Clock
from batchbus.faults import Faults, fault_in_words
from batchbus.messages import subjects
from batchbus.messages.credential import Credential
from batchbus.messages.formats import BrokenStore
from batchbus.refusal import Code, Refused
from batchbus.service import logs
from batchbus.service.health import Vitals
from batchbus.service.settings import ServiceSettings

log = structlog.get_logger()
Serve = Callable[[Bus, Vitals], Coroutine[Any, Any, None]]


class StartAgain(Exception):
    """The service has thrown a damaged copy away, and builds it again as it starts."""


def run_service(name: str, serve: Serve, credential: str = "") -> int:
    """Gives the exit status."""
    settings = ServiceSettings.read()
    logs.configure(name, settings.log)
    # Jobs form no cycles, and with the default threshold the collector keeps walking the tables that hold them.
    gc.set_threshold(50_000, 20, 100)
    path = settings.credential or paths.credential_file(credential or name)
    return uvloop.run(_run(name, serve, path, settings.health))


def _credential(service: str, path: str) -> Credential:
    credential = Credential.read(path)
    if credential.kind not in {"agent": ("node",), "gate": ("gate", "user")}.get(service, (service,)):
        raise Refused(Code.NOT_ALLOWED, f"{path} is a credential for a {credential.kind}, and this is the {service}")
    return credential


async def _run(service: str, serve: Serve, credential: str, health: str) -> int:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    status = 1
    try:
        await first_of(_again_and_again(serve, _credential(service, credential), health), stop.wait())
        status = 0
    except* BrokenStore as errors:
        log.error("cannot go on", error=str(leaf(errors)), lasting=True)
    except* (Refused, OSError) as errors:
        log.error("cannot go on", error=str(leaf(errors)))
    except* Exception as errors:
        log.exception("crashed", error=fault_in_words(errors))
    log.info("stopped")
    return status


async def _again_and_again(serve: Serve, credential: Credential, health: str) -> None:
    clock, faults = Clock(), Faults()
    while True:
        try:
            bus = Bus(credential)
            await _connected(serve, bus, Vitals(bus, clock, faults), health)
        except* FellBehind:
            log.warning("the streams were trimmed while this service was away; starting again from a snapshot")
        except* StartAgain as errors:
            log.warning("starting again", why=str(leaf(errors)))


async def _check_bus(bus: Bus, clock: Clock) -> None:
    """For the services that use the streams."""
    if not nats_version.is_recent(bus.server_version):
        cause = f"nats-server {bus.server_version} acknowledges writes that it could not sync"
        raise Refused(Code.UNAVAILABLE, cause, f"upgrade it to {nats_version.OLDEST} or newer")
    if await exists(bus, subjects.DECIDED):
        info = await persistently(lambda: stream_info(bus, subjects.DECIDED))
        clock.begin(info.ts.timestamp(), info.state.last_ts.timestamp())


async def _connected(serve: Serve, bus: Bus, vitals: Vitals, health: str) -> None:
    async def checked() -> None:
        if bus.credential.kind not in ("user", "node", "gate"):
            await _check_bus(bus, vitals.clock)
        await serve(bus, vitals)

    async def work() -> None:
        await bus.connect()
        log.info("connected", pid=os.getpid())
        await first_of(checked(), vitals.beat(), bus.closed.wait())
        raise ConnectionError(f"the server closed the connection: {bus.last_error}")

    try:
        await (first_of(work(), vitals.serve_health(health)) if health else work())
    finally:
        await bus.close()


def leaf(error: BaseException) -> BaseException:
    return leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def first_of(*calls: Coroutine[Any, Any, object]) -> None:
    """Runs them until one returns or fails, then cancels the rest."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


async def answer_as_active(bus: Bus, service: str) -> None:
    """Tells those who ask that this service is at work."""
    asked: asyncio.Queue[Message] = asyncio.Queue()
    unsubscribe = await bus.subscribe(subjects.active(service), asked.put_nowait)
    try:
        while True:
            await bus.publish((await asked.get()).reply, b"active")
    finally:
        await unsubscribe()


async def is_active(bus: Bus, service: str, timeout: float) -> bool:
    try:
        await bus.request(subjects.active(service), b"", timeout)
    except NoReply:
        return False
    return True
