"""Jobs as the records of PBS's accounting log."""

from __future__ import annotations

import functools
import grp
import pwd
import re
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from batchbus.units import format_duration
from batchbus_cli.pbs.attributes import exec_host, exec_vnode, kilobytes

if TYPE_CHECKING:
    from batchbus_cli.gate import Json

# Readers split a record at semicolons and blanks, and know no quoting.
_UNSAFE = re.compile(r"""[\s;"'\x00-\x1f\x7f-\x9f]""")
_ORDER = "QSRDAE"
# By what they sort by: the time, the id with its length first, the attempt, and the place of the kind in _ORDER.
Records = dict[tuple[float, int, str, int, int], str]


def records_of(jobs: Iterable[Json], since: float, until: float, server: str) -> Records:
    """Those of the period. A job may be given twice, and then the later one counts."""
    return {
        (moment, len(job["id"]), job["id"], job["detail"]["attempts"] * (kind != "Q"), _ORDER.index(kind)): text
        for job in jobs
        for moment, kind, text in _records(job, server)
        if since <= moment < until
    }


def log_lines(records: Records) -> Iterator[str]:
    for key in sorted(records):
        yield f"{_stamp(int(key[0]))};{_ORDER[key[-1]]};{key[2]};{records[key]}\n"


@functools.lru_cache(1)
def _stamp(moment: int) -> str:
    return time.strftime("%m/%d/%Y %H:%M:%S", time.localtime(moment))


def _records(job: Json, server: str) -> Iterator[tuple[float, str, str]]:
    detail, cause = job["detail"], job.get("cause")
    submitted, slots = int(detail["submitted"]), detail.get("slots")
    fields = {"user": job["owner"], "group": detail.get("group") or _group_of(job["owner"])}
    fields |= {"account": detail["account"]} if "account" in detail else {}
    fields |= {"project": detail.get("project", "_pbs_project_default"), "jobname": job["name"], "queue": job["queue"]}
    fields |= {"ctime": submitted, "qtime": submitted}
    asked = {f"Resource_List.{name}": value for name, value in detail["resource_list"].items()}
    if "Resource_List.mem" in asked:
        asked["Resource_List.mem"] = kilobytes(detail["resources"]["mem"])
    head, wishes = _text(fields), _text(asked)
    if not re.search(r"\[\d", job["id"]):
        yield detail["submitted"], "Q", f"{head} {wishes}"
    head += f" etime={int(detail['eligible'])}"
    if cause == "deleted":
        yield detail["modified"], "D", _text({"requestor": f"{detail['deleted_by']}@{server}"})
    elif cause == "dependency":
        _, other = detail["failed_depend"].split(":")
        yield detail["modified"], "A", f"Job deleted as result of dependency on job {other}"
    # An array's members have the records of what it used.
    if not slots:
        return
    place = _text({"start": int(detail["started"]), "exec_host": exec_host(slots), "exec_vnode": exec_vnode(slots)})
    cpus, walltime = detail["resources"].get("ncpus", 0), detail.get("walltime", 0)
    yield detail["started"], "S", f"{head} {place} {wishes} resource_assigned.ncpus={cpus}"
    if cause:
        used = {
            "cpupercent": 100 * job["cput"] // walltime if walltime else 0,
            "cput": format_duration(job["cput"]),
            "mem": kilobytes(detail.get("mem", 0)),
            "ncpus": cpus,
            "walltime": format_duration(walltime),
        }
        fields = {"session": 0, "end": int(detail["modified"])}
        fields |= {"Exit_status": job["exit_status"]} if "exit_status" in job else {}
        fields |= {f"resources_used.{name}": value for name, value in used.items()} | {"run_count": detail["attempts"]}
        yield detail["modified"], "R" if cause == "stopped" else "E", f"{head} {place} {wishes} {_text(fields)}"


def _text(fields: Json) -> str:
    words = [f"{name}={value}" for name, value in fields.items()]
    return " ".join([_UNSAFE.sub("_", word) for word in words] if _UNSAFE.search("".join(words)) else words)


@functools.cache
def _group_of(user: str) -> str:
    try:
        return grp.getgrgid(pwd.getpwnam(user).pw_gid).gr_name
    except KeyError:
        return user
