"""Jobs, nodes and queues as clients see them."""

import time
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from operator import attrgetter
from typing import Any

import msgspec

from batchbus import api
from batchbus.faults import fault_in_words
from batchbus.feasibility.eligibility import own_obstacle, shared_obstacle
from batchbus.feasibility.node_trouble import with_own_trouble, with_shared_trouble
from batchbus.feasibility.pending_reasons import Depends, NotKnown, Reason, ServiceDown, in_words, is_hopeless, name_of
from batchbus.ids import WHOLE, format_id, format_indices
from batchbus.model.catalog import Queue
from batchbus.model.job import Blob, Job, Kind, Outcome, Run, Spec
from batchbus.model.node import Node
from batchbus.model.output_paths import output_path
from batchbus.model.request import Chunk, Request
from batchbus.model.resources import resource_list
from batchbus.pbs.job_option_table import AS_IN_SPEC
from batchbus.refusal import Refused
from batchbus.units import Value, format_duration
from batchbus_aggregator.attempt_views import last_setback, likely_status, part_views, progress_in_words, stop_cause
from batchbus_aggregator.read_model import ReadModel

_CHUNKS_IN_COMMENT = 8
_MOST_RESERVATION_QUEUES = 3000


class JobViews:
    """For one read. Jobs that wait for the same thing share one look at the nodes."""

    def __init__(self, model: ReadModel, viewer: str = "", manager: bool = False) -> None:
        self._model = model
        self._catalog = model.state.catalog
        self._viewer = viewer
        self._manager = manager
        self._reasons: dict[Kind, Reason] = {}
        self._words: dict[int, tuple[Reason, str]] = {}
        self._lists: dict[int, tuple[object, dict[str, str | int]]] = {}

    def letter(self, job: Job) -> str:
        # PBS calls a finished member "expired" until its whole array has finished.
        expired = job.index != WHOLE and job.outcome and job.id in self._model.state.jobs
        letter = "X" if expired else job.letter(self._model.now)
        return "H" if letter == "Q" and not self._catalog.runs_jobs(job.request.queue) else letter

    def view(self, job: Job, full: bool = False, size: bool = False) -> api.JobView:
        try:
            return self._view(job, full, size)
        except Refused:
            raise
        except Exception as error:
            # It must still be listed: workflow tools take a job that is missing for one that has finished.
            self._model.on_fault("view", f"job {job.id} is shown in part", error)
            return self._bare_view(job, fault_in_words(error), full, size)

    def _bare_view(self, job: Job, error: str, full: bool, size: bool) -> api.JobView:
        request = Request(job.request.queue, [Chunk()])
        bare = Job(job.id, job.origin, Spec(job.spec.name), request, None, Blob(b"{}"), job.modified, job.index)
        name, comment = job.name_on(self._catalog.name), f"Job cannot be shown in full: a fault in batchbus ({error})"
        view = api.JobView(name, job.spec.name, job.origin.user, request.queue, job.letter(self._model.now), comment)
        if job.outcome:
            view.cause, view.exit_status = job.outcome.cause, job.outcome.exit_status
        view.size = self._size(bare) if size else None
        view.detail = self._detail(bare, name) if full else None
        return view

    def _view(self, job: Job, full: bool, size: bool) -> api.JobView:
        name, queue = job.name_on(self._catalog.name), job.request.queue
        view = api.JobView(name, job.spec.name, job.origin.user, queue, self.letter(job), self.comment(job))
        if outcome := job.outcome:
            view.cause, view.exit_status = outcome.cause, outcome.exit_status
        elif job.waits:
            reason = self.reason(job)
            view.reason, view.can_never_run = name_of(reason), is_hopeless(reason)
        elif job.run and view.state == "E":
            view.exit_status = likely_status(self._model.state, job.run)
        view.cput = self.cput(job)
        if size:
            view.size = self._size(job)
        if full:
            view.detail = self._detail(job, name)
        return view

    def cput(self, job: Job) -> int | None:
        if job.run is None:
            return None
        return round(job.outcome.cput if job.outcome else self._model.used_so_far(job)[0])

    def reason(self, job: Job) -> Reason:
        model = self._model
        if job.id in model.undecided:
            down = [name for name, active in model.services.items() if not active]
            return ServiceDown(down[0] if down else "planner or the negotiator")
        try:
            return self._obstacle(job)
        except Exception as error:
            model.on_fault("view", f"job {job.id} is shown without its reason", error)
            return NotKnown(fault_in_words(error))

    def _obstacle(self, job: Job) -> Reason:
        model = self._model
        whole = model.state.jobs[job.id]
        if own := own_obstacle(whole, model.now):
            return with_own_trouble(model.state, whole, own) if isinstance(own, Depends) else own
        key = job.kind
        if key not in self._reasons:
            reason: Reason = ServiceDown("negotiator")
            if model.services["negotiator"]:
                reason = with_shared_trouble(model.state, job, shared_obstacle(model.state, job, model.now))
            self._reasons[key] = reason
        return with_own_trouble(model.state, job, self._reasons[key])

    def comment(self, job: Job) -> str:
        began = job.members.began if job.members else job.run.started if job.run else 0
        if not began:
            return f"Job never ran: it {ending(job, job.outcome)}" if job.outcome else self._waiting(job)
        when = time.strftime("%a %b %d at %H:%M", time.localtime(began))
        text = f"Job Array Began at {when}" if job.members else f"Job run at {when} on {self._where(job)}"
        if job.outcome:
            return f"{text} and {ending(job, job.outcome)}"
        if job.members and job.members.waiting:
            return f"{text}; {len(job.members.waiting)} wait. {self._waiting(job)}"
        if job.run:
            text += progress_in_words(self._model.state, job, job.run)
        return text

    def _waiting(self, job: Job) -> str:
        reason = self.reason(job)
        if id(reason) not in self._words:
            self._words[id(reason)] = reason, in_words(reason, self._catalog)
        return self._words[id(reason)][1]

    def _walltime(self, job: Job, run: Run) -> float:
        """One that ended with no word from its keeper held its nodes until then."""
        if job.outcome:
            return job.outcome.walltime or job.modified - run.started
        return max(self._model.now - run.started, 0)

    def _listed(self, amounts: Mapping[str, Value]) -> dict[str, str | int]:
        """Most jobs share their request with others."""
        if id(amounts) not in self._lists:
            self._lists[id(amounts)] = amounts, resource_list(self._catalog.resources, amounts)
        return self._lists[id(amounts)][1]

    def _slots(self, job: Job, most: int | None = None) -> list[api.SlotView]:
        chunks = job.request.chunks
        return [
            api.SlotView(slot.node, slot.count, self._listed(chunks[slot.chunk].needs))
            for slot in (job.run.slots[:most] if job.run else ())
        ]

    def _where(self, job: Job) -> str:
        chunks = (
            ":".join([slot.node, *(f"{name}={value}" for name, value in slot.resources.items())])
            for slot in self._slots(job, _CHUNKS_IN_COMMENT + 1)
            for _ in range(slot.count)
        )
        shown = [f"({chunk})" for chunk in islice(chunks, _CHUNKS_IN_COMMENT + 1)]
        return "+".join(shown[:_CHUNKS_IN_COMMENT]) + "+..." * (len(shown) > _CHUNKS_IN_COMMENT)

    def _size(self, job: Job) -> api.JobSize:
        totals: Mapping[str, Any] = _totals(job)
        limit = totals.get("cput", totals.get("walltime"))
        size = api.JobSize(totals["nodect"], totals.get("ncpus", 0), totals.get("mem"), limit)
        if job.run:
            size.elapsed = int(self._walltime(job, job.run))
            size.session = held.session if not job.outcome and (held := self._model.held_by_node(job)) else 0
        return size

    def _detail(self, job: Job, name: str) -> api.JobDetail:
        spec, origin = job.spec, job.origin
        depend: dict[str, list[str]] = {}
        for dependency in spec.depend:
            other = self._model.job(dependency.job)
            shown = other.name_on(self._catalog.name) if other else format_id(dependency.job, self._catalog.name)
            depend.setdefault(dependency.kind, []).append(shown)
        totals = _totals(job)
        detail = api.JobDetail(
            host=origin.host,
            workdir=origin.workdir,
            submitted=origin.time,
            eligible=max(origin.time, spec.start_after, job.freed),
            modified=job.modified,
            resources=totals,
            resource_list=self._listed(totals),
            stdout=output_path(spec, origin.workdir, name, "o"),
            stderr=output_path(spec, origin.workdir, name, "e"),
            holds=job.holds + "s" * (bool(job.unmet) and "s" not in job.holds),
            attempts=job.attempts,
            held_for=job.system_hold.cause if job.system_hold else None,
            depend=",".join(":".join([kind, *ids]) for kind, ids in depend.items()),
            phase=job.phase,
            setback=last_setback(job),
            slots=self._slots(job),
            **dict(zip(AS_IN_SPEC, _from_spec(spec), strict=True)),
        )
        if job.outcome and job.outcome.cause == "deleted":
            detail.deleted_by = job.outcome.detail
        elif job.outcome and job.outcome.cause == "dependency":
            detail.failed_depend = job.outcome.detail
        if job.run:
            detail.started = job.run.started
            held = None if job.outcome else self._model.held_by_node(job)
            detail.walltime = int(self._walltime(job, job.run))
            detail.mem = job.outcome.mem if job.outcome else self._model.used_so_far(job)[1]
            detail.parts, detail.stopped_for = part_views(self._model, job), stop_cause(job.run)
            detail.session = held.session if held else 0
        if (members := job.members) and spec.array:
            waiting, running = len(members.waiting), len(members.running)
            every = [range(*part) for part in spec.array.ranges]
            ranges = (
                format_indices(parts[:1000]) + (",..." if len(parts) > 1000 else "")
                for parts in (every, members.waiting.ranges)
            )
            detail.started = members.began
            detail.array = api.ArrayView(
                next(ranges),
                next(ranges),
                spec.array.max_running,
                waiting,
                running,
                len(members.every) - waiting - running,
            )
        if self._manager or origin.user == self._viewer:
            detail.command = list(spec.command)
            detail.variables = msgspec.json.decode(job.environment.data)
            detail.remarks = spec.remarks or {}
        return detail


_from_spec = attrgetter(*AS_IN_SPEC)


def _totals(job: Job) -> dict[str, Value]:
    totals = job.request.totals
    if job.run and job.run.walltime and "walltime" not in totals:
        return totals | {"walltime": job.run.walltime}
    return totals


def ending(job: Job, outcome: Outcome) -> str:
    match outcome.cause:
        case "exit" | "members" if outcome.succeeded:
            return "finished"
        case "exit":
            return f"failed with exit status {outcome.exit_status}"
        case "signal":
            return f"failed: it was killed by {outcome.detail}"
        case "walltime":
            return f"exceeded resource walltime ({format_duration((job.run and job.run.walltime) or 0)})"
        case "cput" | "memory":
            resource = outcome.resource or ("mem" if outcome.cause == "memory" else "cput")
            return f"exceeded resource {resource}: {outcome.detail}"
        case "deleted":
            return f"terminated by {outcome.detail}" if outcome.exit_status else f"was deleted by {outcome.detail}"
        case "dependency":
            return f"depended on {outcome.detail}, which can no longer be met"
        case "not_started":
            return f"failed to start: {outcome.detail}"
        case "unknown":
            return f"ended with its result unknown: {outcome.detail}"
        case "members" | "lost" | "stopped" | "turned_away" | "start_failed" | "interrupted":
            return f"failed: {outcome.detail}"


def cpus_by_node(job: Job) -> Counter[str]:
    cpus: Counter[str] = Counter()
    if job.run is None:
        return cpus
    for slot in job.run.slots if job.outcome else job.run.live_slots:
        cpus[slot.node] += slot.count * job.request.chunks[slot.chunk].needs.get("ncpus", 0)
    return cpus


def node_view(model: ReadModel, node: Node) -> api.NodeView:
    catalog = model.state.catalog
    busy = "job-exclusive" if node.exclusive else "job-busy" if node.jobs and node.free.get("ncpus", 0) <= 0 else ""
    states = ["" if node.up else "down", "" if node.in_service else "offline", busy]
    used = {
        name: node.used(name)
        for name, resource in catalog.resources.items()
        if resource.consumable and resource.scope == "chunk"
    }
    return api.NodeView(
        node.name,
        ",".join(filter(None, states)) or "free",
        "; ".join(node.comments),
        node.changed,
        node.resources,
        used,
        resource_list(catalog.resources, node.resources),
        resource_list(catalog.resources, used),
        {job.name_on(catalog.name): cpus_by_node(job)[node.name] for job in node.jobs.values()},
        "cgroup v2" if node.cgroups else "watching usage",
    )


def status_view(model: ReadModel, replicas: list[api.ReplicaView], health: api.Health) -> api.Status:
    catalog = model.state.catalog
    reserved = (
        Queue(f"R{item.id}", users=item.definition.users, started=bool(item.held_at(model.now)))
        for item in islice(model.state.calendar.live.values(), _MOST_RESERVATION_QUEUES)
    )
    known = catalog.queues | {queue.name: queue for queue in reserved}
    states: dict[str, Counter[str]] = {name: Counter() for name in known}
    assigned: dict[str, Counter[str]] = {name: Counter() for name in known}
    for job in model.live_jobs():
        states.setdefault(job.request.queue, Counter())[job.letter(model.now)] += 1
    for job in model.state.running.values():
        assigned.setdefault(job.request.queue, Counter()).update(job.request.usage)
    queues = []
    for name, queue in known.items():
        del assigned[name]["jobs"]
        tables = {
            "resources_max": resource_list(catalog.resources, queue.max),
            "resources_min": resource_list(catalog.resources, queue.min),
            "resources_default": resource_list(catalog.resources, queue.default),
            "default_chunk": resource_list(catalog.resources, queue.default_chunk),
            "resources_assigned": resource_list(catalog.resources, assigned[name]),
        }
        queues.append(
            api.QueueView(name, queue.enabled, queue.started, queue.route_to, queue.users, states[name], tables)
        )
    nodes = node_counts(model)
    return api.Status(
        catalog.name,
        catalog.default_queue,
        catalog.version,
        model.services,
        queues,
        nodes,
        replicas,
        health,
        model.state.format,
    )


def node_counts(model: ReadModel) -> dict[str, int]:
    states = Counter("usable" if n.usable else "offline" if n.up else "down" for n in model.state.nodes.values())
    return {name: states[name] for name in ("usable", "offline", "down")}
