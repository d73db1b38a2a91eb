"""Raw LML. LLview reads it with line-by-line patterns, so the text is written here and not by an XML library."""

import re
import time
from collections.abc import Iterator

from batchbus import reasons
from batchbus.ids import WHOLE
from batchbus.jobs import Job
from batchbus.limits import MIB
from batchbus.nodes import Node
from batchbus.refusal import printable
from batchbus_aggregator.picture import Picture
from batchbus_aggregator.views import JobViews, cpus_by_node

# LLview goes on showing the last jobs that it saw if a snapshot has none.
_FINISHED_SECONDS = 1800
_MEMBER_SCALE = 10**10
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "!--": "!&#45;-", "=": "&#61;"}
_SPECIAL = re.compile(r'[&<>"]|!--|=$')
# LLview knows only Slurm's words.
_REASONS: dict[type, str] = {
    reasons.OnHold: "JobHeldUser",
    reasons.Depends: "Dependency",
    reasons.NotBefore: "BeginTime",
    reasons.ArrayFull: "JobArrayTaskLimit",
    reasons.QueueGone: "PartitionInactive",
    reasons.QueueStopped: "PartitionDown",
    reasons.OverQuota: "QOSResourceLimit",
    reasons.SiteRequirements: "QOSResourceLimit",
    reasons.NoMatch: "BadConstraints",
    reasons.BehindHold: "Priority",
    reasons.NotBegun: "Reservation",
    reasons.ReservationFull: "Resources",
    reasons.Reserved: "ReqNodeNotAvail",
    reasons.PoolShort: "Licenses",
    reasons.NoNodes: "NodeDown",
    reasons.NodesAway: "ReqNodeNotAvail",
    reasons.NoRoom: "Resources",
}
Data = dict[str, str | int]


def raw_lml(picture: Picture) -> str:
    objects, infos = [], []
    for oid, name, kind, data in _objects(picture):
        objects.append(f'<object id="{oid}" name="{_escaped(name).replace(" ", "_")}" type="{kind}"/>\n')
        lines = (f' <data key="{k}" value="{_escaped(v) if isinstance(v, str) else v}"/>\n' for k, v in data.items())
        infos.append(f'<info oid="{oid}" type="short">\n{"".join(lines)}</info>\n')
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        '<lml:lgui xmlns:lml="http://eclipse.org/ptp/lml" version="1.1">\n'
        f"<objects>\n{''.join(objects)}</objects>\n<information>\n{''.join(infos)}</information>\n</lml:lgui>\n"
    )


def _escaped(text: str) -> str:
    return text if text.isalnum() else _SPECIAL.sub(lambda match: _ESCAPES[match[0]], printable(text))


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _objects(picture: Picture) -> Iterator[tuple[str, str, str, Data]]:
    state = picture.state
    clock = time.strftime("%m/%d/%y-%H:%M:%S", time.localtime(picture.now))
    yield (
        "sys1",
        state.catalog.name,
        "system",
        {"hostname": state.catalog.name, "type": "Cluster", "system_time": clock},
    )
    for number, node in enumerate(state.nodes.values(), 1):
        yield f"nd{number}", node.name, "node", _node(node)
    views = JobViews(picture)
    for job in _jobs(picture):
        # LLview needs plain integers for ids.
        step = job.id if job.index == WHOLE else job.id * _MEMBER_SCALE + job.index
        yield f"j{step}", str(step), "job", {"step": step} | _job(job, views, picture.now)


def _jobs(picture: Picture) -> Iterator[Job]:
    """An array stands for the members that have not started."""
    for job in picture.live_jobs():
        if job.members:
            yield from job.members.running.values()
        if not job.members or job.members.waiting:
            yield job
    yield from picture.lately_finished(picture.now - _FINISHED_SECONDS, 5000)


def _node(node: Node) -> Data:
    state = "Down" if not node.up else "Drained" if not node.usable else "Running" if node.jobs else "Idle"
    gpus = node.capacity.get("ngpus", 0)
    return {
        "id": node.name,
        "ncores": node.capacity.get("ncpus", 0),
        "state": state,
        "physmem": node.capacity.get("mem", 0) // MIB,
        "memU": node.used("mem") // MIB,
        "gpus": gpus,
        "features": "gpu" if gpus else "cpu",
    }


def _job(job: Job, views: JobViews, now: float) -> Data:
    request, spec = job.request, job.spec
    data: Data = {
        "name": spec.name,
        "owner": job.origin.user,
        "account": spec.account or spec.project or "none",
        "queue": request.queue,
        "queuedate": _date(job.origin.time),
        "starttime": "Unknown",
        "wall": request.walltime or 0,
        "numnodes": 1 if request.place.arrangement == "pack" else sum(chunk.count for chunk in request.chunks),
        "totalcores": request.usage.get("ncpus", 0),
        "totaltasks": request.processes,
        "totalgpus": request.usage.get("ngpus", 0),
        "userprio": spec.priority,
        "reason": "None",
    }
    if job.index != WHOLE:
        data |= {"ArrayJobId": job.id, "ArrayTaskId": job.index}
    if job.run:
        cpus = cpus_by_node(job)
        data["starttime"], data["numnodes"] = _date(job.run.started), len(cpus)
        data["runtime"] = int(job.outcome.walltime if job.outcome else max(now - job.run.started, 0))
        data["vnodelist"] = "".join(f"({node},{count})" for node, count in cpus.items())
    if outcome := job.outcome:
        data["endtime"] = _date(job.modified)
        cancelled = outcome.cause in ("deleted", "dependency")
        state = "Completed" if outcome.succeeded else "Cancelled" if cancelled else "Failed"
        status, detail = "COMPLETED", "JOB_OUTERR_READY" if outcome.succeeded else state.upper()
    elif job.run:
        state, status, detail = "Running", "RUNNING", "QUEUED_ACTIVE"
        data["endtime"] = _date(job.run.end) if job.run.walltime else "Unknown"
    else:
        state, status = "Pending", "SUBMITTED"
        detail = "USER_ON_HOLD" if job.holds == "u" else "SYSTEM_ON_HOLD" if job.holds or job.unmet else "QUEUED_ACTIVE"
        data["reason"] = _REASONS.get(type(views.reason(job)), "None")
    return data | {"state": state, "status": status, "detailedstatus": detail}
