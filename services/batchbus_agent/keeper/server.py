"""The keeper's main loop: it serves the agent, follows signals and the time, and knows when to exit."""

import math
import os
import signal
import socket
import time
from contextlib import suppress

import msgspec
import structlog

from batchbus.messages.node_protocol import Orders, Report
from batchbus_agent import ipc
from batchbus_agent.keeper.connection import Connection, Loop
from batchbus_agent.keeper.core import events
from batchbus_agent.keeper.shell import Shell, contain
from batchbus_agent.keeper.spool import Spool
from batchbus_agent.keeper.upgrade import HELD_SIGNALS, Inheritance, Upgrade

log = structlog.get_logger()
_TICK_SECONDS = 0.1
_FIRST_AGENT_SECONDS = 10
# Each report costs every service a round, so while more results are on their way they are gathered.
_RESULTS_AT_ONCE = 32
_GATHER_SECONDS = 0.05
_REST_SECONDS_A_TASK, _LONGEST_REST_SECONDS = 0.0002, 0.008
_ORDERS = msgspec.msgpack.Decoder(Orders)


class Keeper:
    """It exits when it has neither jobs nor an agent. Results wait in the journal for the next one."""

    def __init__(self, shell: Shell, loop: Loop, spool: Spool, listener: socket.socket, own: Inheritance) -> None:
        self._shell = shell
        self._machine = shell.machine
        self._loop = loop
        self._spool = spool
        self._listener = listener
        self._own = own
        self._upgrade = Upgrade(own.code, str(spool.folder), shell.subprocesses, self._inheritance)
        self._agent: Connection | None = None
        self._departed: Connection | None = None
        self._stay_until = time.monotonic() + _FIRST_AGENT_SECONDS
        self._tick_at = 0.0
        self._report_at = math.inf
        self._roll_called = False
        self._paused = False
        self._terminated = False
        self._child_ended = False
        self._spool_missed = False
        self._replaced = False

    def run(self) -> None:
        self._wakeups, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, self._on_sigchld)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)
        self._child_ended = True  # It may have, before there was a handler.
        self._loop.watch(self._wakeups, self._drain_wakeups)
        self._watch_listener()
        while not self._is_finished():
            for on_ready in self._loop.wait(max(min(self._tick_at, self._report_at) - time.monotonic(), 0)):
                contain(on_ready)
            contain(self._turn)
            self._rest()
        self._send(self._machine.news(time.monotonic()))
        log.info("stopped")

    def _turn(self) -> None:
        if self._child_ended:
            self._child_ended = False
            self._shell.reap()
        if time.monotonic() >= self._tick_at:
            self._tick_at = time.monotonic() + _TICK_SECONDS
            for work in (self._keep_spool, self._shell.tick, self._upgrade.tick, self._see_off):
                contain(work)
        if self._paused != self._upgrade.pauses:
            self._paused = not self._paused
            self._shell.tell(events.Paused(self._paused))
        self._shell.settle()
        self._report()
        if self._paused:
            self._upgrade_at_rest()

    def _rest(self) -> None:
        """While a worker has plenty to do, its answers are left to gather. Waking for each is dear."""
        depth = self._shell.pool.depth
        if depth > 2:
            time.sleep(min(depth * _REST_SECONDS_A_TASK, _LONGEST_REST_SECONDS))

    def _is_finished(self) -> bool:
        unwanted = self._terminated or self._replaced or (not self._agent and time.monotonic() > self._stay_until)
        if not unwanted or not self._machine.is_idle:
            return False
        shell = self._shell
        return not (shell.pool.busy or shell.subprocesses.running or shell.journal.holds_results_in_memory)

    def _on_sigchld(self, *_: object) -> None:
        self._child_ended = True

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        self._shell.tell(events.Terminated())

    def _drain_wakeups(self) -> None:
        self._wakeups.recv(4096)

    # The agent

    def _watch_listener(self) -> None:
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._loop.watch(self._listener, self._accept)

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            peer, _ = self._listener.accept()
            if self._agent:
                self._agent.close()
            self._agent, self._stay_until = Connection(self._loop, peer, self._hear_agent), 0.0
            self._shell.tell(events.AgentChanged(True))

    def _hear_agent(self) -> None:
        agent = self._agent
        if agent is None:
            return
        for data in agent.receive():
            if data == ipc.ROLL_CALL:
                self._roll_called = True
            elif data.startswith(ipc.HELLO):
                self._upgrade.greeted(msgspec.msgpack.decode(data[1:], type=ipc.Hello))
            else:
                try:
                    self._shell.tell(_ORDERS.decode(data))
                except msgspec.DecodeError as error:
                    log.error("orders that cannot be read", error=str(error))
        if agent.ended:
            self._see_off()
            self._agent, self._departed = None, agent
            self._shell.tell(events.AgentChanged(False))

    def _see_off(self) -> None:
        """A departing agent waits for this, or for the end of a keeper that has no jobs."""
        if self._departed:
            self._departed.close()
            self._departed = None

    def _report(self) -> None:
        now, waiting = time.monotonic(), self._machine.results_waiting
        if self._roll_called:
            self._roll_called = False
            self._send(self._machine.heartbeat(now))
        elif 0 < waiting < _RESULTS_AT_ONCE and now < self._report_at and self._shell.pool.busy:
            self._report_at = min(self._report_at, now + _GATHER_SECONDS)
            return
        else:
            self._send(self._machine.news(now))
        self._report_at = math.inf

    def _send(self, report: Report | None) -> None:
        if report and self._agent:
            self._agent.send(msgspec.msgpack.encode(report))

    # The spool

    def _keep_spool(self) -> None:
        if self._replaced or (self._spool.is_whole() and self._shell.journal.is_in_place()):
            self._spool_missed = False
            return
        # Not at first sight, which would be in the way of a removal that is still going on.
        if not self._spool_missed:
            self._spool_missed = True
            return
        # With nothing to lose, it does not bring back a folder that is being cleared away.
        if not self._agent and not self._shell.journal.contents.records:
            return
        with suppress(OSError):
            if self._spool.take_again():
                self._shell.journal.rewrite()
                listener = self._spool.listen()
                self._loop.forget(self._listener)
                self._listener.close()
                self._listener = listener
                self._watch_listener()
                log.warning("the spool was removed, and has been written again")
                log.info("keeping", pid=os.getpid())
            else:
                self._stand_down()

    def _stand_down(self) -> None:
        """Another keeper has the spool, and adopts our jobs. We only see them to their end."""
        log.error("the spool was removed, and another keeper has taken it")
        self._replaced = True
        self._shell.journal.abandon()
        if self._agent:
            self._agent.close()
            self._agent = None

    # Upgrades

    def _inheritance(self, code: str) -> Inheritance:
        own, handover = self._own, self._machine.handover()
        return Inheritance(code, self._listener.fileno(), self._spool.locks, own.cgroup, own.oom_score, handover)

    def _upgrade_at_rest(self) -> None:
        shell = self._shell
        shell.pool.retire_idle()
        if not self._machine.at_rest or shell.pool.has_workers or shell.subprocesses.running or shell.journal.trouble:
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        try:
            if not self._terminated and not self._replaced:
                self._send(self._machine.news(time.monotonic()))
                self._upgrade.execute()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)
