"""Runs the site's prologue, epilogue and health check, as the keeper's own user."""

import os
import signal
import stat
from collections.abc import Callable
from pathlib import Path

from batchbus.refusal import printable
from batchbus_agent.keeper.core.events import ScriptEnded
from batchbus_agent.keeper.core.instructions import RunScript
from batchbus_agent.keeper.spawning import gpu_variables
from batchbus_agent.keeper.subprocesses import Finished, Subprocesses
from batchbus_agent.keeper.tracking import SITE_ID, tracked_as

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)


def run_script(subprocesses: Subprocesses, script: RunScript, then: Callable[[ScriptEnded], None]) -> None:
    record, command = script.record, script.command
    variables = {"PBS_JOBID": record.job_id} | gpu_variables(record) if record else {}

    def work() -> None:
        os.umask(0o022)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            with tracked_as(SITE_ID):
                os.execve(_trusted(command[0]), command, {"PATH": _PATH, **variables})
        except OSError as error:
            raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from None

    def judge(finished: Finished) -> None:
        attempt = record.attempt if record else None
        signalled = finished.status in _TERMINATED
        then(ScriptEnded(attempt, script.kind, _failure(script, finished), finished.output, finished.began, signalled))

    subprocesses.start(work, judge, script.seconds)


def _failure(script: RunScript, finished: Finished) -> str:
    if finished.status == 0:
        return ""
    last = printable(finished.last_line)[:300]
    if not finished.began:
        return f"the {script.kind} did not run: {last}"
    how = f"took over {script.seconds} s" if finished.timed_out else f"failed with status {finished.status}"
    return f"the {script.kind} {how}: {last}" if last else f"the {script.kind} {how}"


def _trusted(path: str) -> Path:
    """Root must not run what another user can change."""
    real = Path(path).resolve(strict=True)
    for part in (real, *real.parents, *Path(path).parents) if os.getuid() == 0 else ():
        facts = part.stat()
        sticky = stat.S_ISDIR(facts.st_mode) and facts.st_mode & stat.S_ISVTX and part != Path(path).parent
        if facts.st_uid != 0 or (facts.st_mode & 0o022 and not sticky):
            raise SystemExit(f"{path} is not run, as users other than root can change {part}")
    return real
