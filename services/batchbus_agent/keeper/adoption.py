"""Finds what is left of a part whose journal is gone. It runs as the part's owner."""

import os
import time
from contextlib import suppress

import psutil

from batchbus_agent.keeper.core.events import Found
from batchbus_agent.keeper.core.instructions import Search
from batchbus_agent.keeper.files import NODE_FILE, Files
from batchbus_agent.keeper.tracking import SITE_ID, is_alive, tracking_id_of


def search(task: Search, files: Files) -> Found:
    """By the tracking id that we would have given it, or else by its variables, as 0.1.0 gave ids at random."""
    found: dict[int, list[tuple[psutil.Process, dict[str, str]]]] = {}
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if process.uids().real != task.owner.uid or not is_alive(process):
                continue
            tracking_id = tracking_id_of(pid, files.cgroups)
            if tracking_id > SITE_ID:
                variables = _variables(process, task.job_id, files)
                if variables or tracking_id == task.tracking_id:
                    found.setdefault(tracking_id, []).append((process, variables))
    if not found:
        return Found(task.attempt, task.tracking_id)
    tracking_id = task.tracking_id if task.tracking_id in found else min(found)
    oldest = min((process for process, _ in found[tracking_id]), key=lambda each: (each.create_time(), each.pid))
    answer = Found(task.attempt, tracking_id, age=_age(oldest))
    with suppress(OSError):
        answer.session = oldest.pid if os.getsid(oldest.pid) == oldest.pid else 0
    for _, variables in found[tracking_id]:
        if variables:
            answer.files = variables["PBS_NODEFILE"].removesuffix(NODE_FILE)
    # Root removes these, so they must not be another job's just because this one's variables say so.
    if _is_owned(answer.files + NODE_FILE, task.owner.uid) or not os.path.lexists(answer.files + NODE_FILE):
        answer.tmpdir = files.tmpdir_of(os.path.basename(answer.files))
    else:
        answer.files = ""
    if not _is_owned(answer.tmpdir, task.owner.uid):
        answer.tmpdir = ""
    return answer


def _variables(process: psutil.Process, job_id: str, files: Files) -> dict[str, str]:
    """Empty unless they are those of this job on this node."""
    with suppress(psutil.Error):
        variables = process.environ()
        if variables.get("PBS_JOBID") == job_id and files.is_ours(variables.get("PBS_NODEFILE", "")):
            return variables
    return {}


def _age(process: psutil.Process) -> float:
    since_boot = process.create_time() - psutil.boot_time()
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot, 0.0)


def _is_owned(path: str, uid: int) -> bool:
    with suppress(OSError):
        return os.lstat(path).st_uid == uid
    return False
