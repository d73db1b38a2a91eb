"""The keeper's process: one for each node, detached from everything else, so that jobs outlive every service."""

import os
import secrets
import signal
import socket
import sys
import time
from pathlib import Path

import structlog

from batchbus.service import logs
from batchbus_agent import ipc
from batchbus_agent.cgroups import Cgroups, take_cgroups
from batchbus_agent.keeper import oom_shield
from batchbus_agent.keeper.connection import Loop
from batchbus_agent.keeper.core.machine import Handover, Host, Machine
from batchbus_agent.keeper.core.record import Record
from batchbus_agent.keeper.files import Files
from batchbus_agent.keeper.journal import Contents, Journal, read_journal, this_boot
from batchbus_agent.keeper.old_keeper import open_journal
from batchbus_agent.keeper.server import Keeper
from batchbus_agent.keeper.shell import Shell
from batchbus_agent.keeper.spool import JOURNAL, JOURNAL_BESIDE, LOCK, Spool
from batchbus_agent.keeper.tracking import become_reaper, tracking_ids
from batchbus_agent.keeper.upgrade import CHECK, HELD_SIGNALS, INHERIT, Inheritance, read_inheritance
from batchbus_agent.settings import AgentSettings

log = structlog.get_logger()


def start(folder: Path) -> int:
    """Returns once a keeper listens in the background."""
    settings, spool = AgentSettings.read(), Spool(folder)
    if not spool.lock(LOCK):
        log.warning("another keeper holds the spool")
        return 1
    journal, swept = _open(spool)
    listener = spool.listen()
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    if os.fork():
        os._exit(0)
    cgroups = take_cgroups(settings.cgroup)
    cgroup = str(cgroups.root) if cgroups else ""
    own = Inheritance(ipc.code_digest(), listener.fileno(), spool.locks, cgroup, oom_shield.own_score(), Handover())
    log.info("keeping", pid=os.getpid())
    _keep(spool, journal, swept, listener, own)
    return 0


def inherit(folder: Path, own: Inheritance) -> int:
    """From the keeper that this process was until its exec."""
    for descriptor in own.locks.values():
        os.set_inheritable(descriptor, False)
    spool = Spool(folder, own.locks)
    journal, swept = _open(spool)
    log.info("upgraded", pid=os.getpid())
    _keep(spool, journal, swept, socket.socket(fileno=own.listener), own)
    return 0


def check(folder: Path, own: Inheritance) -> int:
    """Goes as far as it can towards taking over from the running keeper, and changes nothing."""
    beside = folder / JOURNAL_BESIDE
    contents = read_journal(beside if beside.exists() else folder / JOURNAL, this_boot())
    machine, now = _machine(contents, own), time.monotonic()
    machine.resume(contents.records.values(), own.handover, now)
    machine.heartbeat(now)
    return 0


def _open(spool: Spool) -> tuple[Journal, list[Record]]:
    boot = this_boot()
    path, contents = open_journal(spool, boot)
    swept = contents.move_to_boot(boot)
    return Journal(path, contents), swept


def _machine(contents: Contents, own: Inheritance) -> Machine:
    host = Host(AgentSettings.read().tmpdir, bool(own.cgroup), tracking_ids(), secrets.token_bytes(16))
    return Machine(host, contents.head, contents.seen)


def _keep(spool: Spool, journal: Journal, swept: list[Record], listener: socket.socket, own: Inheritance) -> None:
    # A signal that is ignored here, as under nohup, would be ignored in every job.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    # Output files get the job's own umask.
    os.umask(0)
    become_reaper()
    oom_shield.shield()
    loop = Loop()
    files = Files(str(spool.folder), AgentSettings.read().tmpdir, Cgroups(Path(own.cgroup)) if own.cgroup else None)
    # A job must not be as safe from the out-of-memory killer as an agent that a site has shielded.
    shell = Shell(_machine(journal.contents, own), loop, spool, journal, files, max(own.oom_score, 0))
    shell.resume(swept, own.handover)
    Keeper(shell, loop, spool, listener, own).run()


def main(folder: str, mode: str = "", descriptor: str = "") -> int:
    if mode == CHECK:
        return check(Path(folder), read_inheritance(int(descriptor)))
    logs.configure("keeper", os.path.join(folder, ipc.LOG))
    if mode == INHERIT:
        return inherit(Path(folder), read_inheritance(int(descriptor)))
    return start(Path(folder))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
