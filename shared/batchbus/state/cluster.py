"""The cluster's state: a pure fold over DECIDED, the same in every service that follows it."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from batchbus.clock import TOLERANCE_SECONDS
from batchbus.faults import OnFault
from batchbus.limits import LARGEST_NUMBER
from batchbus.messages import events
from batchbus.messages.formats import OLDEST_WRITTEN
from batchbus.messages.lineage import Lineage
from batchbus.model.catalog import Catalog
from batchbus.model.job import Blob, Job, JobKey, Members, Outcome, Run, TopJob
from batchbus.model.life_cycle import Phase, moved
from batchbus.model.node import UNLIMITED, Node, Nodes
from batchbus.model.request import Request, Slot
from batchbus.model.timeline import Timeline
from batchbus.placement.node_index import NodeIndex
from batchbus.state import avoidance, job_fold, node_fold
from batchbus.state.calendar import Calendar
from batchbus.state.dependencies import Dependencies
from batchbus.state.fair_share import Shares
from batchbus.state.quota_usage import Quotas


class State:
    """`on_change` hears of every job that an event touched, and `on_correction` of a late result, with the old one."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.quotas = Quotas(self.catalog)
        self.shares = Shares()
        self.nodes = Nodes()
        self.open_nodes: dict[Node, None] = {}  # Those that are usable and have a free cpu.
        self.silent_nodes: set[str] = set()
        self.node_index = NodeIndex()
        self.top_job: TopJob | None = None
        self.calendar = Calendar()
        self.reserved_jobs: dict[int, dict[Job, None]] = {}  # Those that run in each reservation.
        self.store = ""
        self.format = 1  # The one in force.
        self.restored: events.Restored | None = None
        self.lineage = Lineage()
        self.loss = ""  # The evidence, once the store is known to have lost data.
        self.elected = 0.0
        self._usable: list[Node] | None = None
        self._usable_capacity: Counter[str] | None = None
        self.jobs: dict[int, Job] = {}
        self.running: dict[JobKey, Job] = {}
        # Jobs that have ended, and whose result a silent node may yet tell. With a member, its array is here too.
        self.awaiting: dict[JobKey, Job] = {}
        self.avoiding: set[int] = set()  # Has every job that is kept off some node.
        self.dependencies = Dependencies(self.jobs)
        self.pool_used: Counter[str] = Counter()
        self.time = 0.0
        self.on_change: Callable[[Job], None] = lambda job: None
        self.on_correction: Callable[[Job, Outcome], None] = lambda job, before: None
        self._blobs: WeakValueDictionary[bytes, Blob] = WeakValueDictionary()
        self._requests: WeakValueDictionary[bytes, Request] = WeakValueDictionary()

    @property
    def last_id(self) -> int:
        return len(self.dependencies.fates) - 1

    @property
    def written_format(self) -> int:
        """What every writer is to write now."""
        return max(self.format, OLDEST_WRITTEN)

    def has_had(self, number: int) -> bool:
        """Whether a job was ever given that number."""
        return 0 < number <= self.last_id and not self.dependencies.skipped(number)

    def apply(self, event: events.Decision, time: float) -> None:
        if time < self.time - TOLERANCE_SECONDS:
            self._rewind(time)
        self.time = time
        _FOLDS[type(event)](self, event)

    def follow(self, event: events.Decision, time: float, on_fault: OnFault) -> bool:
        """For a service that decides nothing, and does better with a flawed state than with none. False on a fault."""
        try:
            self.apply(event, time)
        except Exception as error:
            on_fault("fold", f"this replica's view lacks an event {type(event).__name__}", error)
            return False
        return True

    def fork(self) -> "State":
        """A copy of the live part, to try decisions on."""
        fork = State()
        fork.catalog, fork.top_job, fork.time, fork.elected = self.catalog, self.top_job, self.time, self.elected
        fork.store, fork.pool_used, fork.shares = self.store, self.pool_used.copy(), copy.deepcopy(self.shares)
        fork.restored, fork.lineage, fork.loss = self.restored, self.lineage, self.loss
        fork.format, fork.silent_nodes, fork.avoiding = self.format, set(self.silent_nodes), set(self.avoiding)
        fork.jobs = {number: job.copy() for number, job in self.jobs.items()}
        for key, job in self.awaiting.items():
            fork.awaiting[key] = job.copy() if job.outcome else fork.jobs[job.id]
        for number, index in self.running:
            job = fork.jobs[number]
            fork.running[number, index] = job.members.running[index] if job.members else job
        for ours, theirs in ((self.nodes, fork.nodes), (self.nodes.leaving, fork.nodes.leaving)):
            for name, node in ours.items():
                jobs = {key: fork.running[key] for key in node.jobs}
                theirs[name] = msgspec.structs.replace(node, free=dict(node.free), jobs=jobs)
        fork.open_nodes = dict.fromkeys(fork.nodes[node.name] for node in self.open_nodes)
        fork.dependencies = self.dependencies.copy_for(fork.jobs)
        fork.calendar = self.calendar.copy()
        fork.reserved_jobs = {
            n: {fork.running[job.key]: None for job in jobs} for n, jobs in self.reserved_jobs.items()
        }
        fork._count_quotas()
        return fork

    def timeline(self, node: Node) -> Timeline:
        """What reservations hold of a node, and what other jobs do until their walltimes end. It is never changed."""
        if node.timeline is None:
            node.timeline = steps = self.calendar.tracks.get(node.name, Timeline()).copy()
            for job in node.jobs.values():
                if job.run and not self.calendar.covers(number := job.request.reservation, node.name, self.time):
                    if number and job.run.stop:
                        continue  # Its reservation has turned it out, and the next one will not wait for it.
                    own = job.run.slots_on(node.name)
                    steps.add(-math.inf, self.end_of(job.run), self.taken(job.request, own)[node.name])
        return node.timeline

    def forget_timelines(self, job: Job) -> None:
        assert job.run
        for name in job.run.parts:
            self.nodes[name].timeline = None

    def silent_nodes_of(self, run: Run) -> list[str]:
        """Those where it still has a part."""
        return sorted(name for name in run.parts.keys() & self.silent_nodes if run.parts[name].phase is not Phase.ENDED)

    def stranded_jobs(self) -> list[Job]:
        """Those with a part on a silent node."""
        return list({job: None for name in sorted(self.silent_nodes) for job in self.nodes[name].jobs.values()})

    def awaiting_on(self, node: str) -> list[Job]:
        """The jobs that have ended, and whose result that node may yet tell."""
        return [job for job in self.awaiting.values() if job.run and node in job.run.awaited]

    def end_of(self, run: Run) -> float:
        """When its room can be counted on: never while it has a part on a silent node, and at once after its script."""
        if self.silent_nodes and self.silent_nodes_of(run):
            return math.inf
        return run.started if run.result else run.end

    def taken(self, request: Request, slots: list[Slot]) -> dict[str, dict[str, int]]:
        """What the slots keep from others on each node."""
        if request.exclusive:
            return {slot.node: self.whole(self.nodes[slot.node]) for slot in slots}
        return request.amounts(slots)

    def usage(self, request: Request, slots: list[Slot]) -> dict[str, int]:
        """A job that has nodes to itself is charged all that they have."""
        if not request.exclusive:
            return request.usage
        whole = sum(map(Counter, self.taken(request, slots).values()), Counter[str]())
        return request.usage | {name: min(amount, LARGEST_NUMBER) for name, amount in whole.items()}

    def whole(self, node: Node) -> dict[str, int]:
        """All that can be used up on a node."""
        resources = self.catalog.resources
        limited = ((name, amount) for name, amount in node.capacity.items() if amount != UNLIMITED.get(name))
        return {name: amount for name, amount in limited if name in resources and resources[name].consumable}

    def usable_nodes(self) -> list[Node]:
        if self._usable is None:
            self._usable = [node for node in self.nodes.values() if node.usable]
        return self._usable

    def usable_capacity(self) -> Counter[str]:
        if self._usable_capacity is None:
            self._usable_capacity = Counter()
            for node in self.usable_nodes():
                self._usable_capacity.update(node.capacity)
        return self._usable_capacity

    def jobs_in(self, event: events.Submitted) -> Iterator[Job]:
        requests = [self.shared_request(request) for request in event.bundle.requests]
        blobs = list(map(self.shared_blob, event.bundle.blobs))
        origin = event.origin
        for number, entry in enumerate(event.bundle.entries, event.first):
            spec = entry.spec
            script = None if entry.script is None else blobs[entry.script]
            job = Job(number, origin, spec, requests[entry.request], script, blobs[entry.environment], origin.time)
            if spec.hold:
                job.holds = "u"
            if spec.array:
                every = spec.array.indices()
                job.members = Members(every, every.copy())
            yield job

    def shared_request(self, request: Request) -> Request:
        return self._requests.setdefault(msgspec.msgpack.encode(request), request)

    def shared_blob(self, data: bytes) -> Blob:
        return self._blobs.setdefault(data, Blob(data))

    def _rewind(self, time: float) -> None:
        self.calendar.rewind(time)
        for node in self.nodes.values():
            node.timeline, node.changed = None, min(node.changed, time)
        self.elected = min(self.elected, time)
        self.capacity_changed()

    def _founded(self, event: events.Founded) -> None:
        self.store, self.restored, self.loss = event.store, event.restored, ""

    def _format_raised(self, event: events.FormatRaised) -> None:
        self.format = self.dependencies.format = event.format

    def _loss_found(self, event: events.LossFound) -> None:
        self.loss = event.evidence

    def _elected(self, event: events.Elected) -> None:
        for node in self.nodes.values():
            node.up = False
        self.open_nodes.clear()
        self.elected = self.time
        self.lineage = self.lineage.followed_by(event.term, event.after)
        self.capacity_changed()

    def capacity_changed(self) -> None:
        self._usable = self._usable_capacity = None
        self.calendar.version += 1

    def _verdict(self, event: events.Verdict) -> None:
        self.calendar.last_id = max(self.calendar.last_id, event.reservation)
        self.calendar.wanted.pop(event.origin.request, None)

    def _proposal_wanted(self, event: events.ProposalWanted) -> None:
        self.calendar.last_id = max(self.calendar.last_id, event.reservation)
        self.calendar.wanted[event.request.origin.request] = event

    def _calendar_changed(self, event: events.Booked | events.Rebooked | events.Unbooked) -> None:
        for track in self.calendar.apply(event, self.time, self.catalog.reservations.window):
            if isinstance(track, str):
                self.nodes[track].timeline = None
        for number in sorted(self.avoiding):
            if self.jobs[number].request.reservation == event.reservation:
                avoidance.forget(self.jobs[number])
                self.on_change(self.jobs[number])

    def _catalog_changed(self, event: events.CatalogChanged) -> None:
        for catalog, sign in ((self.catalog, -1), (event.catalog, 1)):
            self.shares.add_capacity({name: resource.available for name, resource in catalog.resources.items()}, sign)
        self.catalog = event.catalog
        avoidance.forget_all(self)
        self.capacity_changed()
        self._count_quotas()

    def _count_quotas(self) -> None:
        self.quotas = Quotas(self.catalog)
        for job in self.running.values():
            self.quotas.charge(job, 1)

    def index(self, node: Node, gained: bool = True) -> None:
        """After any change of what the node has free, or of whether it is usable."""
        node.timeline = None
        if node.free.get("ncpus", 0) > 0 and node.usable and not node.exclusive:
            self.open_nodes[node] = None
            if gained:
                self.node_index.gained_room(node)
        else:
            self.open_nodes.pop(node, None)

    def _top_job_changed(self, event: events.TopJobChanged) -> None:
        self.top_job = event.top_job

    def occupy(self, job: Job, run: Run, sign: int) -> None:
        """Usage changes here and in `free_part`, so it always equals the sum over the live parts."""
        request, starts = job.request, sign > 0
        self._occupy_slots(job, run.live_slots, sign)
        if request.pooled:
            self.pool_used.update({name: sign * amount for name, amount in request.pooled.items()})
        self._charge(job, run, sign)
        if starts:
            self.running[job.key] = job
        else:
            del self.running[job.key]
        if number := request.reservation:
            jobs = self.reserved_jobs.setdefault(number, {})
            if starts:
                jobs[job] = None
            else:
                del jobs[job]
            if not jobs:
                del self.reserved_jobs[number]

    def free_part(self, job: Job, run: Run, name: str) -> None:
        slots, part = run.slots_on(name), run.parts[name]
        if self.nodes[name].silent:
            self.forget_timelines(job)
        part.phase = moved(part.phase, Phase.ENDED)
        self._occupy_slots(job, slots, -1)
        self._charge(job, run, -1)
        freed = job.request.amounts(slots)[name] | self.taken(job.request, slots)[name]
        run.still_charged = {key: max(amount - freed.get(key, 0), 0) for key, amount in run.charged.items()}
        self._charge(job, run, 1)

    def _occupy_slots(self, job: Job, slots: list[Slot], sign: int) -> None:
        key, request, starts = (job.id, job.index), job.request, sign > 0
        for slot in slots:
            node, count = self.nodes[slot.node], sign * slot.count
            free = node.free
            for name, amount in request.chunks[slot.chunk].needs.items():
                free[name] = free.get(name, 0) - amount * count
            if starts:
                node.jobs[key] = job
            else:
                node.jobs.pop(key, None)
            node.exclusive = starts and request.exclusive
            self.index(node, gained=not starts)

    def _charge(self, job: Job, run: Run, sign: int) -> None:
        self.quotas.charge(job, sign)
        self.shares.charge(job, run.charged, sign, self.time)


_FOLDS: dict[type, Callable[[State, Any], None]] = {
    events.Founded: State._founded,
    events.Elected: State._elected,
    events.FormatRaised: State._format_raised,
    events.LossFound: State._loss_found,
    events.Verdict: State._verdict,
    events.ProposalWanted: State._proposal_wanted,
    events.Booked: State._calendar_changed,
    events.Rebooked: State._calendar_changed,
    events.Unbooked: State._calendar_changed,
    events.CatalogChanged: State._catalog_changed,
    events.TopJobChanged: State._top_job_changed,
    **node_fold.FOLDS,
    **job_fold.FOLDS,
}
