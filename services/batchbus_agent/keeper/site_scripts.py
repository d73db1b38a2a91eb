"""The site's prologue, epilogue and health check. They run as the keeper, with PBS's arguments."""

import math
import os
import signal
import stat
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from batchbus.model.catalog import NodeScripts
from batchbus.refusal import printable
from batchbus_agent.keeper.subprocesses import Done, Subprocesses
from batchbus_agent.keeper.tracking import SITE_ID, tracked_as

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_OUTPUT = 64 << 10


def run_script(
    subprocesses: Subprocesses,
    what: str,
    command: Sequence[str],
    variables: Mapping[str, str],
    seconds: int,
    then: Callable[[str, bytes], None],
) -> None:
    """`then` gets why it failed, or nothing if it did not, and its output."""

    def work() -> None:
        os.umask(0o022)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            with tracked_as(SITE_ID):
                os.execve(_trusted(command[0]), list(command), {"PATH": _PATH, **variables})
        except OSError as error:
            raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from None

    def judge(done: Done) -> None:
        output = done.output[-_MOST_OUTPUT:]
        last = printable("".join(output.decode(errors="replace").strip().splitlines()[-1:]))[:300]
        how = f"took over {seconds} s" if done.timed_out else f"failed with status {done.status}"
        then(f"the {what} {how}" + f": {last}" * bool(last) if done.status else "", output)

    subprocesses.start(work, judge, seconds=seconds)


def _trusted(path: str) -> Path:
    """Root must not run what another user can change."""
    real = Path(path).resolve(strict=True)
    for part in (real, *real.parents, *Path(path).parents) if os.getuid() == 0 else ():
        facts = part.stat()
        sticky = stat.S_ISDIR(facts.st_mode) and facts.st_mode & stat.S_ISVTX and part != Path(path).parent
        if facts.st_uid != 0 or (facts.st_mode & 0o022 and not sticky):
            raise SystemExit(f"{path} is not run, as users other than root can change {part}")
    return real


class Health:
    def __init__(self, subprocesses: Subprocesses) -> None:
        self.scripts: NodeScripts | None = None
        self.failure: str | None = None  # None until it is known.
        self.changed = False  # Since the last heartbeat.
        self._subprocesses = subprocesses
        self._due = math.inf

    def follow(self, scripts: NodeScripts) -> None:
        if scripts != self.scripts:
            self.scripts, self.failure = scripts, None if scripts.health_check else ""
            self._due = 0 if scripts.health_check else math.inf
            self.changed = True
            self.tick()

    def tick(self) -> None:
        if (scripts := self.scripts) is None or time.monotonic() < self._due:
            return

        def checked(failure: str, _: bytes) -> None:
            if scripts is self.scripts:
                self.changed |= failure != self.failure
                self.failure, self._due = failure, time.monotonic() + scripts.health_interval

        self._due = math.inf
        run_script(self._subprocesses, "health check", [scripts.health_check], {}, scripts.timeout, checked)
