"""The keeper's process: one for each node, detached from everything else, so that jobs outlive every service."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import structlog

from batchbus.messages.node_protocol import Orders, Report
from batchbus.paths import take_lock
from batchbus.service import logs
from batchbus.service.listening import listen_at
from batchbus_agent import ipc
from batchbus_agent.cgroups import take_cgroups
from batchbus_agent.keeper.attempts import Attempts
from batchbus_agent.keeper.journal import Journal, this_boot
from batchbus_agent.settings import AgentSettings

log = structlog.get_logger()
_TICK_SECONDS = 0.1
_RESULTS_AT_ONCE = 24
_FIRST_AGENT_SECONDS = 10
_ORDERS = msgspec.msgpack.Decoder(Orders)


class Keeper:
    """It exits when it has neither jobs nor an agent. Results wait in the journal for the next one."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._agent: asyncio.StreamWriter | None = None
        self._stay_until = time.monotonic() + _FIRST_AGENT_SECONDS
        self._stopping = False

    async def run(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._do, self._attempts.reap)
        loop.add_signal_handler(signal.SIGTERM, self._stop_when_idle)
        server = await asyncio.start_unix_server(self._serve_agent, sock=listener)
        while not self._attempts.quiet or not (
            self._stopping or (not self._agent and time.monotonic() > self._stay_until)
        ):
            await asyncio.sleep(_TICK_SECONDS)
            self._do(self._attempts.tick)
        server.close()
        log.info("stopped")

    async def _serve_agent(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._agent, self._stay_until = writer, 0
        with suppress(asyncio.CancelledError):
            while (data := await ipc.receive(reader)) is not None:
                self._do(lambda: self._take(data))
            if self._agent is writer:
                self._agent = None
            # A departing agent waits for this, and so for the end of a keeper that has no jobs.
            if not self._attempts.live:
                await asyncio.sleep(1)
        writer.close()

    def _take(self, data: bytes) -> None:
        self._attempts.reap()
        if data == ipc.ROLL_CALL:
            self._report(self._attempts.heartbeat())
        else:
            self._attempts.obey(_ORDERS.decode(data))
            self._attempts.reap()

    def _do(self, work: Callable[[], None]) -> None:
        """No fault may cost the other jobs their keeper. Orders that were not carried out come again."""
        try:
            work()
        except Exception:
            log.exception("fault")
        # Orders that have already come are carried out first, as each report costs every service a round.
        if self._attempts.results_waiting >= _RESULTS_AT_ONCE:
            self._send_news()
        else:
            asyncio.get_running_loop().call_soon(self._send_news)

    def _send_news(self) -> None:
        self._report(self._attempts.news())

    def _report(self, report: Report | None) -> None:
        if report and self._agent:
            ipc.send(self._agent, msgspec.msgpack.encode(report))

    def _stop_when_idle(self) -> None:
        self._stopping = True


def main(spool: str) -> int:
    logs.configure("keeper", os.path.join(spool, ipc.LOG))
    settings = AgentSettings.read()
    if not take_lock(os.path.join(spool, "keeper.lock")):
        log.warning("another keeper holds the spool")
        return 1
    journal = Journal(spool, this_boot())
    listener = listen_at(os.path.join(spool, ipc.SOCKET), 0o600)
    if os.fork():
        os._exit(0)
    # A signal that is ignored here, as under nohup, would be ignored in every job.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    # Output files get the job's own umask.
    os.umask(0)
    log.info("keeping", pid=os.getpid())
    asyncio.run(Keeper(Attempts(journal, spool, settings.tmpdir, take_cgroups(settings.cgroup))).run(listener))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
