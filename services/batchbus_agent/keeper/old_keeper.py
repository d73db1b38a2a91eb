"""Sees the keeper of release 0.1.0 out. It cannot exec, and only it can learn how its jobs end.

We run beside it under its incarnation and act as its agent. It hears of new terms for its jobs and of nothing else:
it would run any launch as a script. Once it has no job we hang up, and it exits.
"""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from batchbus.limits import LARGEST_NUMBER
from batchbus.messages.node_protocol import HEARTBEAT_SECONDS, Attempt, Orders, Report, RunLimits
from batchbus.paths import SocketAddress
from batchbus_agent import ipc
from batchbus_agent.keeper.connection import Connection, Loop, frame
from batchbus_agent.keeper.core.events import OldKeeperReported
from batchbus_agent.keeper.core.record import Record
from batchbus_agent.keeper.format_1 import migrated_outcome
from batchbus_agent.keeper.journal import Contents, read_journal
from batchbus_agent.keeper.spool import JOURNAL, JOURNAL_BESIDE, OLD_LOCK, Spool

_SOCKET = "keeper.sock"
_ANSWER_SECONDS = 5.0
_REPORTS = msgspec.msgpack.Decoder(Report)


def open_journal(spool: Spool, boot: str) -> tuple[Path, Contents]:
    """Where ours is, and what it holds. That is beside the old keeper's for as long as that keeper may have a job."""
    beside = spool.folder / JOURNAL_BESIDE
    if beside.exists():
        contents = read_journal(beside, boot)
        if spool.lock(OLD_LOCK):
            contents.records |= {record.attempt: record for record in left_behind(spool, contents)}
        return beside, contents
    alive = _answers(spool)
    contents = read_journal(spool.folder / JOURNAL, boot)
    for record in contents.live if alive else ():
        record.in_old_keeper = True
    return beside if alive else spool.folder / JOURNAL, contents


def left_behind(spool: Spool, contents: Contents) -> list[Record]:
    """The parts that were the old keeper's, as its journal has them now that it has gone."""
    theirs = read_journal(spool.folder / JOURNAL, contents.head.boot).records
    return [
        replace(theirs.get(ours.attempt, ours), terms=ours.terms, cpus=ours.cpus, in_old_keeper=False)
        for ours in contents.live
        if ours.in_old_keeper
    ]


def _answers(spool: Spool) -> bool:
    """False if there is none. One that answers has acted on all that its own agent sent, so its journal is whole."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while not spool.lock(OLD_LOCK):
        with suppress(OSError), _connect(spool) as peer:
            peer.sendall(frame(ipc.ROLL_CALL))
            if peer.recv(1):
                return True
        if time.monotonic() > deadline:
            raise SystemExit(f"the keeper of 0.1.0 that holds {spool.folder} does not answer")
        time.sleep(0.05)
    return False


def _connect(spool: Spool, seconds: float = _ANSWER_SECONDS) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.settimeout(seconds)
        with SocketAddress(str(spool.folder / _SOCKET)) as address:
            peer.connect(address)
    except OSError:
        peer.close()
        raise
    return peer


class OldKeeper:
    def __init__(self, loop: Loop, spool: Spool, on_report: Callable[[OldKeeperReported], None]) -> None:
        self._loop = loop
        self._spool = spool
        self._on_report = on_report
        self._connection: Connection | None = None
        self._heartbeat: Report | None = None
        self._asked = 0.0
        self._untold: dict[Attempt, RunLimits] = {}

    def tell(self, record: Record) -> None:
        # Our versions start again with a restored store. This clock only rises, also from one of us to the next.
        self._untold[record.attempt] = replace(record.terms, version=time.monotonic_ns())
        self._send_terms()

    def tick(self, has_jobs: bool) -> None:
        if self._connection and (self._connection.ended or not has_jobs):
            self._connection.close()
            self._connection = self._heartbeat = None
        if has_jobs and not self._connection:
            with suppress(OSError):
                self._connection, self._asked = Connection(self._loop, _connect(self._spool, 0), self._hear), 0.0
        if self._connection and time.monotonic() > self._asked + HEARTBEAT_SECONDS:
            self._asked = time.monotonic()
            self._connection.send(ipc.ROLL_CALL)

    def _hear(self) -> None:
        for data in self._connection.receive() if self._connection else ():
            report = _REPORTS.decode(data)
            if report.declared is not None:
                self._heartbeat = report
            results = [(attempt, migrated_outcome(outcome)) for attempt, outcome in report.results]
            self._on_report(OldKeeperReported(report.holding, results))
        self._send_terms()

    def _send_terms(self) -> None:
        if self._untold and self._connection and self._heartbeat:
            incarnation, store = self._heartbeat.incarnation, self._heartbeat.store
            orders = Orders(incarnation, LARGEST_NUMBER, "", terms=list(self._untold.items()), store=store)
            self._connection.send(msgspec.msgpack.encode(orders))
            self._untold = {}
