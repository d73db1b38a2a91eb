"""A keeper's hold on its spool: the locks and the socket by which there is only ever one."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from batchbus.service.listening import listen_at
from batchbus_agent import ipc

JOURNAL = "journal"
# Ours has this name while the keeper of 0.1.0 still writes to the other.
JOURNAL_BESIDE = "journal.next"
LOCK = "orders.lock"
# That of 0.1.0. We hold it too once that keeper has gone, so that no other of its kind starts.
OLD_LOCK = "keeper.lock"


class Spool:
    def __init__(self, folder: Path, locks: dict[str, int] | None = None) -> None:
        self.folder = folder
        self.locks = locks or {}  # Descriptors, by name.

    def lock(self, name: str) -> bool:
        """False if another process has it."""
        if self._holds(name):
            return True
        descriptor = os.open(self.folder / name, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        if name in self.locks:
            os.close(self.locks[name])
        self.locks[name] = descriptor
        return True

    def listen(self) -> socket.socket:
        return listen_at(str(self.folder / ipc.SOCKET), 0o600)

    def is_whole(self) -> bool:
        return self._holds(LOCK) and os.path.exists(self.folder / ipc.SOCKET)

    def take_again(self) -> bool:
        """After it has been removed. False if another keeper was first."""
        for folder in reversed([self.folder, *self.folder.parents]):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
        if not self.lock(LOCK):
            return False
        if OLD_LOCK in self.locks:
            self.lock(OLD_LOCK)
        log = os.open(self.folder / ipc.LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        return True

    def _holds(self, name: str) -> bool:
        with suppress(OSError):
            return name in self.locks and os.path.samestat(os.fstat(self.locks[name]), os.stat(self.folder / name))
        return False
