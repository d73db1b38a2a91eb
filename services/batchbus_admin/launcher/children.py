"""The launcher's processes: started, restarted when they fail, and stopped in order."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from batchbus import paths
from batchbus.refusal import Code, Refused
from batchbus.service import logs
from batchbus_admin.console import note
from batchbus_agent.keeper.tracking import end_with_parent

_STOP_SECONDS = 10
_MOST_FAILURES = 4
_STEADY_SECONDS = 60  # A child that has run for this long had not kept failing.


def _stop_with_parent() -> None:
    """A launcher that is killed must not leave a server that holds the store against the next one."""
    end_with_parent(signal.SIGTERM)


def _how(status: int) -> str:
    return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


class Child:
    def __init__(self, name: str, command: list[str], **environment: str) -> None:
        self.name = name
        self.has_worked = False  # Then a failure may pass, as that of a full disk does, and it is never given up on.
        self._command = command
        self._stopping = False
        inherited = {
            key: value for key, value in os.environ.items() if key not in ("BATCHBUS_CREDENTIAL", "BATCHBUS_HEALTH")
        }
        self._log = Path(paths.cluster_folder(), "logs", f"{name}.log")
        places = {"BATCHBUS_DIR": paths.cluster_folder(), "BATCHBUS_LOG": str(self._log)}
        self._environment = inherited | places | environment
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0  # Where the lines of its present run begin.

    @property
    def trouble(self) -> str:
        """What its log last complained of, in its present run."""
        return logs.last_words(self._log, self._log_start)[0] if self._process else ""

    async def keep_running(self) -> None:
        """One that was asked to stop, and did so cleanly, stays stopped."""
        failures = 0
        while True:
            started = time.monotonic()
            with open(self._log, "ab") as log:
                self._log_start = log.tell()
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=self._environment,
                    cwd="/",
                    start_new_session=True,
                    preexec_fn=_stop_with_parent,
                )
            status = await self._exit()
            if status == 0 and self.name != "nats-server":
                note(f"{self.name} has stopped; batchbus serve starts it again")
                await asyncio.Event().wait()
            failures = failures + 1 if time.monotonic() - started < _STEADY_SECONDS else 1
            words, lasting = logs.last_words(self._log, self._log_start)
            cause = f"{words} ({_how(status)})" if status <= 0 and words else words or _how(status)
            if lasting and not self.has_worked:
                raise Refused(Code.UNAVAILABLE, f"{self.name} cannot go on: {words}")
            if failures == _MOST_FAILURES and not self.has_worked:
                raise Refused(Code.UNAVAILABLE, f"{self.name} keeps failing: {cause}", f"see {self._log}")
            with suppress(OSError):
                note(f"{self.name} has ended: {cause}; restarting it")
            await asyncio.sleep(0.5 if failures < _MOST_FAILURES or status < 0 else 5)

    async def stop(self) -> None:
        self._stopping = True
        if self._process:
            self._process.terminate()
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await self._exit()
            self._process.kill()
            self._process.wait()

    async def _exit(self) -> int:
        assert self._process
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.02 if self._stopping else 0.2)
        return status
