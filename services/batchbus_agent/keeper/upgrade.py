"""Upgrades the keeper under its running jobs. `exec` keeps a process's children, so their exit statuses survive.

The new code is first tried in a child, on the real journal. Launches then wait until nothing is under way that the
journal and a handover do not describe.
"""

import math
import os
import signal
import time
from collections.abc import Callable

import msgspec
import structlog
from msgspec import Struct

from batchbus_agent.ipc import Hello
from batchbus_agent.keeper.core.machine import Handover
from batchbus_agent.keeper.subprocesses import Finished, Subprocesses
from batchbus_agent.keeper.tracking import memory_file

log = structlog.get_logger()
CHECK, INHERIT = "--check", "--inherit"
# Until the new code has its handlers, these would kill it.
HELD_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_CHECK_SECONDS = 60.0
_PAUSE_SECONDS = 5.0
_RETRY_SECONDS = 30.0


class Inheritance(Struct):
    """Every later version must be able to read this."""

    code: str  # The agent's, which the new keeper takes for its own even if the files have changed again.
    listener: int
    locks: dict[str, int]
    cgroup: str
    oom_score: int  # From before the keeper was shielded.
    handover: Handover


def read_inheritance(descriptor: int) -> Inheritance:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return msgspec.msgpack.decode(file.read(), type=Inheritance)


class Upgrade:
    def __init__(
        self, code: str, spool: str, subprocesses: Subprocesses, inheritance: Callable[[str], Inheritance]
    ) -> None:
        self._code = code
        self._spool = spool
        self._subprocesses = subprocesses
        self._inheritance = inheritance
        self._wanted: Hello | None = None
        self._check_at = math.inf
        self._paused_until = -math.inf

    @property
    def pauses(self) -> bool:
        """Whether launches are to wait, as `execute` is to be called as soon as all is at rest."""
        return time.monotonic() < self._paused_until

    def greeted(self, hello: Hello) -> None:
        self._wanted = hello if hello.code != self._code else None
        self._check_at, self._paused_until = 0.0, -math.inf

    def tick(self) -> None:
        hello = self._wanted
        if hello is None or time.monotonic() < self._check_at:
            return
        self._check_at = math.inf
        descriptor = self._write(hello)
        self._subprocesses.start(
            lambda: self._exec(hello, CHECK, descriptor),
            lambda finished: self._checked(hello, finished),
            _CHECK_SECONDS,
            keep=[descriptor],
        )
        os.close(descriptor)

    def _checked(self, hello: Hello, finished: Finished) -> None:
        if hello is not self._wanted:
            return
        # The files may be half installed now, and a long prologue may keep the keeper from coming to rest.
        self._check_at = time.monotonic() + _RETRY_SECONDS
        if finished.status == 0:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        else:
            log.error("not upgraded, as the new version fails", error=finished.last_line)

    def execute(self) -> None:
        """Returns only if it failed."""
        hello = self._wanted
        assert hello
        self._paused_until = -math.inf
        inheritance = self._inheritance(hello.code)
        descriptor, kept = self._write(hello), [inheritance.listener, *inheritance.locks.values()]
        log.info("upgrading")
        for each in kept:
            os.set_inheritable(each, True)
        try:
            self._exec(hello, INHERIT, descriptor)
        except OSError as error:
            log.error("not upgraded, as the new version fails", error=str(error))
        os.close(descriptor)

    def _write(self, hello: Hello) -> int:
        descriptor = memory_file()
        with open(descriptor, "wb", closefd=False) as file:
            file.write(msgspec.msgpack.encode(self._inheritance(hello.code)))
        os.set_inheritable(descriptor, True)
        return descriptor

    def _exec(self, hello: Hello, mode: str, descriptor: int) -> None:
        python = os.fsdecode(hello.python)
        command = [python, "-m", "batchbus_agent.keeper.process", self._spool, mode, str(descriptor)]
        os.execve(python, command, hello.environment)
