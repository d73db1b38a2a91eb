"""Jobs as LML's job and step objects."""

import sys
import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, takewhile

from batchbus.ids import WHOLE
from batchbus.lml.sheets import FOREIGN_JOBS, Rows, escaped
from batchbus.model.job import Job, JobKey
from batchbus.model.request import Request
from batchbus_aggregator.lml.reasons import SlurmReasons
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import cpus_by_node

# LLview goes on showing the last jobs that it saw if a snapshot has none.
_FINISHED_SECONDS = 1800
_MOST_FINISHED = 5000
_MEMBER_SCALE = 10**10
_MOST_WAITING_OF_ARRAY = 1000
_MOST_WAITING_MEMBERS = 20_000
_JOB = "job\tstep"
_MEMBER = "job\tstep\tArrayJobId\tArrayTaskId"
_KEYS = "\tname\towner\tgroup\taccount\tqueuedate\tuserprio\tqueue\tqos\ttotalcores\ttotaltasks\ttotalgpus"
_STARTED = "\twall\tnumnodes\tstarttime\tdispatchdate\tvnodelist"
_NOT_STARTED = "\twall\tnumnodes\tstarttime"
_STATE = "\tendtime\tstate\tstatus\treason\tdetailedstatus\truntime"
_SECONDS = [f"{second:02}" for second in range(60)]
_word = lru_cache(10_000)(escaped)


@lru_cache(1 << 15)
def _minute(minute: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:", time.localtime(minute * 60))


def date(moment: float) -> str:
    seconds = int(moment)
    return _minute(seconds // 60) + _SECONDS[seconds % 60]


def member_number(job: int, index: int) -> int:
    """LLview puts ids into SQL unquoted, so a member needs an integer of its own."""
    return ((job - 1) % (FOREIGN_JOBS // _MEMBER_SCALE - 1) + 1) * _MEMBER_SCALE + index


def account_of(job: Job) -> str:
    return job.spec.account or job.spec.project or "none"


class JobRows:
    """Between snapshots, it keeps all of a job's row that only an event can change."""

    def __init__(self) -> None:
        self.finished: dict[JobKey, Job] = {}
        self._known: dict[Job, tuple[int, str, str]] = {}  # A revision, the keys, and the start of the row.
        self._requests: dict[int, str] = {}
        self._last_members: dict[int, int] = {}

    def add(self, rows: Rows, model: ReadModel) -> None:
        self._follow_finished(model)
        now, reasons, room = model.now, SlurmReasons(model), _MOST_WAITING_MEMBERS
        known, self._requests, self._last_members = self._known, {}, {}
        jobs = [*_live(model), *self.finished.values()]
        if len(known) > 1.25 * len(jobs):
            known = self._known = {job: known[job] for job in jobs if job in known}
        for job in jobs:
            entry = known.get(job)
            if entry is None or entry[0] != job.revision:
                entry = known[job] = self._lasting(job)
            _, keys, row = entry
            if job.outcome:
                # An array that began is shown by its members.
                if not (job.members and job.members.began):
                    rows[keys].append(row)
            elif run := job.run:
                rows[keys].append(f"{row}\t{int(now - run.started) if now > run.started else 0}")
            elif not job.members:
                rows[keys].append(f"{row}\t{reasons.of(job)}\t0")
            elif waiting := job.members.waiting:
                keys = keys.replace(_JOB, _MEMBER, 1)
                shared = f"{row.removeprefix(self._identity(job, WHOLE))}\t{reasons.of(job)}\t0"
                if len(waiting) <= min(room, _MOST_WAITING_OF_ARRAY):
                    room -= len(waiting)
                    rows[keys] += (self._identity(job, index) + shared for index in waiting)
                else:
                    last = self._identity(job, waiting.last())
                    rows[keys + "\tmembers"].append(f"{last}{shared}\t{len(waiting)}")

    def number(self, job: Job, index: int) -> int:
        """An array's last member has the array's own, as in Slurm. LLview finds arrays by it."""
        if index == WHOLE:
            return job.id
        if job.id not in self._last_members:
            assert job.spec.array
            self._last_members[job.id] = max(range(*part)[-1] for part in job.spec.array.ranges)
        return job.id if index == self._last_members[job.id] else member_number(job.id, index)

    def _identity(self, job: Job, index: int) -> str:
        number = str(self.number(job, index))
        return f"j{number}\t{number}\t{number}" + ("" if index == WHOLE else f"\t{job.id}\t{index}")

    def _follow_finished(self, model: ReadModel) -> None:
        since = model.now - _FINISHED_SECONDS
        latest = model.lately_finished(since, _MOST_FINISHED)
        new = list(takewhile(lambda job: job.key not in self.finished, latest))
        jobs = [*self.finished.values(), *reversed(new)][-_MOST_FINISHED:]
        self.finished = {job.key: job for job in jobs if job.modified >= since}

    def _lasting(self, job: Job) -> tuple[int, str, str]:
        spec, request, run, user = job.spec, job.request, job.run, _word(job.origin.user)
        asked = self._requests.get(id(request)) or self._requests.setdefault(id(request), _asked(request))
        keys = (_JOB if job.index == WHOLE else _MEMBER) + _KEYS
        values = (
            f"{self._identity(job, job.index)}\t{escaped(spec.name)}\t{user}\t"
            f"{_word(spec.group) or user}\t{_word(account_of(job))}\t"
            f"{date(job.origin.time)}\t{spec.priority}\t{asked}"
        )
        if spec.depend:
            keys += "\tdependency"
            values += "\t" + ",".join(f"{item.kind}:{item.job}" for item in spec.depend)
        if request.reservation:
            keys += "\treservation"
            values += f"\tR{request.reservation}"
        if run:
            nodes, placement = _placement(job)
            keys, began = keys + _STARTED, date(run.started)
            values += f"\t{run.walltime or 0}\t{nodes}\t{began}\t{began}\t{placement}"
        else:
            keys += _NOT_STARTED
            values += f"\t{request.walltime or 0}\t{_nodes_wanted(request)}\tUnknown"
        if job.outcome:
            state = _state(job)
            detail = "JOB_OUTERR_READY" if state == "Completed" else state.upper()
            runtime = int(job.outcome.walltime or job.modified - run.started) if run else 0
            values += f"\t{date(job.modified)}\t{state}\tCOMPLETED\tNone\t{detail}\t{runtime}"
        elif run:
            values += f"\t{date(run.end) if run.walltime else 'Unknown'}\tRunning\tRUNNING\tNone\tQUEUED_ACTIVE"
        else:
            values += "\tUnknown\tPending\tSUBMITTED"
        return job.revision, sys.intern(keys + _STATE), values


def add_step(rows: Rows, job: Job, number: int) -> None:
    """LLview takes a job's exit status from the step that stands for all of it."""
    if not job.run:
        return
    cpus = cpus_by_node(job)
    status = (job.outcome.exit_status or 0) if job.outcome else 0
    data = {
        "jobid": number,
        "step": "job",
        "state": _state(job).upper(),
        # PBS reports a signal as 256 more than its number.
        "rc": status if status <= 256 else 0,
        "signr": max(status - 256, 0),
        "start": date(job.run.started).replace(" ", "T"),
        "end": date(job.modified).replace(" ", "T") if job.outcome else "Unknown",
        "user": job.origin.user,
        "account": account_of(job),
        "partition": job.request.queue,
        "nnodes": len(cpus),
        "ntasks": job.request.processes,
        "ncpus": cpus.total(),
        "nodelist": ",".join(cpus),
        "jobname": job.spec.name,
    }
    rows.add("step", f"s{number}", str(number), data)


def _live(model: ReadModel) -> Iterator[Job]:
    members = (job for job in model.state.running.values() if job.index != WHOLE)
    return chain(model.state.jobs.values(), model.undecided.values(), members)


def _asked(request: Request) -> str:
    queue, usage = escaped(request.queue), request.usage
    return f"{queue}\t{queue}\t{usage.get('ncpus', 0)}\t{request.processes}\t{usage.get('ngpus', 0)}"


def _nodes_wanted(request: Request) -> int:
    return 1 if request.place.arrangement == "pack" else sum(chunk.count for chunk in request.chunks)


def _placement(job: Job) -> tuple[int, str]:
    assert job.run
    if len(job.run.slots) == 1:
        slot = job.run.slots[0]
        return 1, f"({_word(slot.node)},{slot.count * job.request.chunks[slot.chunk].needs.get('ncpus', 0)})"
    cpus = cpus_by_node(job)
    return len(cpus), "".join(f"({_word(node)},{count})" for node, count in cpus.items())


def _state(job: Job) -> str:
    if not (outcome := job.outcome):
        return "Running"
    return "Completed" if outcome.succeeded else "Cancelled" if outcome.cause in ("deleted", "dependency") else "Failed"
