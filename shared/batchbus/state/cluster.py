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
from batchbus.ids import WHOLE
from batchbus.limits import LARGEST_NUMBER
from batchbus.messages import events
from batchbus.messages.lineage import Lineage
from batchbus.model.catalog import Catalog
from batchbus.model.index_set import IndexSet
from batchbus.model.job import Blob, Job, JobKey, Members, Outcome, Run, TopJob
from batchbus.model.node import UNLIMITED, Node, Nodes
from batchbus.model.request import Request, Slot
from batchbus.model.timeline import Timeline
from batchbus.placement.node_index import NodeIndex
from batchbus.state.calendar import Calendar
from batchbus.state.dependencies import Dependencies
from batchbus.state.fair_share import Shares
from batchbus.state.quota_usage import Quotas


class State:
    """`on_change` hears of every job that an event touched."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.quotas = Quotas(self.catalog)
        self.shares = Shares()
        self.nodes = Nodes()
        self.open_nodes: dict[Node, None] = {}  # Those that are usable and have a free cpu.
        self.node_index = NodeIndex()
        self.top_job: TopJob | None = None
        self.calendar = Calendar()
        self.reserved_jobs: dict[int, dict[Job, None]] = {}  # Those that run in each reservation.
        self.store = ""
        self.restored: events.Restored | None = None
        self.lineage = Lineage()
        self.loss = ""  # The evidence, once the store is known to have lost data.
        self.elected = 0.0
        self._usable: list[Node] | None = None
        self._usable_capacity: Counter[str] | None = None
        self.jobs: dict[int, Job] = {}
        self.running: dict[JobKey, Job] = {}
        self.dependencies = Dependencies(self.jobs)
        self.pool_used: Counter[str] = Counter()
        self.time = 0.0
        self.on_change: Callable[[Job], None] = lambda job: None
        self._blobs: WeakValueDictionary[bytes, Blob] = WeakValueDictionary()
        self._requests: WeakValueDictionary[bytes, Request] = WeakValueDictionary()
        self._folds: dict[type, Callable[[Any], None]] = {
            events.Submitted: self._submitted,
            events.Founded: self._founded,
            events.Elected: self._elected,
            events.LossFound: self._loss_found,
            events.Verdict: self._verdict,
            events.Booked: self._calendar_changed,
            events.Rebooked: self._calendar_changed,
            events.Unbooked: self._calendar_changed,
            events.CatalogChanged: self._catalog_changed,
            events.NodeUp: self._node_up,
            events.NodeDown: self._node_down,
            events.NodeMarked: self._node_marked,
            events.NodeRemoved: self._node_removed,
            events.Altered: self._altered,
            events.Held: self._held,
            events.Started: self._started,
            events.TopJobChanged: self._top_job_changed,
            events.Stopping: self._stopping,
            events.Signalled: self._signalled,
            events.Requeued: self._requeued,
            events.Ended: self._ended,
            events.Dropped: self._dropped,
        }

    @property
    def last_id(self) -> int:
        return len(self.dependencies.fates) - 1

    def has_had(self, number: int) -> bool:
        """Whether a job was ever given that number."""
        return 0 < number <= self.last_id and not self.dependencies.skipped(number)

    def apply(self, event: events.Decision, time: float) -> None:
        if time < self.time - TOLERANCE_SECONDS:
            self._rewind(time)
        self.time = time
        self._folds[type(event)](event)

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
        fork.jobs = {number: job.copy() for number, job in self.jobs.items()}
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
                    own = [slot for slot in job.run.slots if slot.node == node.name]
                    steps.add(-math.inf, job.run.end, self.taken(job.request, own)[node.name])
        return node.timeline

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
        self._capacity_changed()

    def _touch(self, job: Job) -> None:
        job.revision += 1
        job.modified = self.time
        if self.top_job and self.top_job.job == job.id and job.index == WHOLE:
            self.top_job = None
        self.on_change(job)

    def _submitted(self, event: events.Submitted) -> None:
        self.dependencies.add_jobs(event.first, len(event.bundle.entries))
        tally = self.shares.users[event.origin.user]
        for job in self.jobs_in(event):
            self.jobs[job.id] = job
            tally.waiting += len(job.members.every) if job.members else 1
            if job.spec.depend:
                self.dependencies.link(job)
            self.on_change(job)

    def _founded(self, event: events.Founded) -> None:
        self.store, self.restored, self.loss = event.store, event.restored, ""

    def _loss_found(self, event: events.LossFound) -> None:
        self.loss = event.evidence

    def _elected(self, event: events.Elected) -> None:
        for node in self.nodes.values():
            node.up = False
        self.open_nodes.clear()
        self.elected = self.time
        self.lineage = self.lineage.followed_by(event.term, event.after)
        self._capacity_changed()

    def _capacity_changed(self) -> None:
        self._usable = self._usable_capacity = None
        self.calendar.version += 1

    def _verdict(self, event: events.Verdict) -> None:
        self.calendar.last_id = max(self.calendar.last_id, event.reservation)

    def _calendar_changed(self, event: events.Booked | events.Rebooked | events.Unbooked) -> None:
        for track in self.calendar.apply(event, self.time, self.catalog.reservations.window):
            if isinstance(track, str):
                self.nodes[track].timeline = None

    def _catalog_changed(self, event: events.CatalogChanged) -> None:
        for catalog, sign in ((self.catalog, -1), (event.catalog, 1)):
            self.shares.add_capacity({name: resource.available for name, resource in catalog.resources.items()}, sign)
        self.catalog = event.catalog
        self._capacity_changed()
        self._count_quotas()

    def _count_quotas(self) -> None:
        self.quotas = Quotas(self.catalog)
        for job in self.running.values():
            self.quotas.charge(job, 1)

    def _node_up(self, event: events.NodeUp) -> None:
        node = self.nodes[event.node] = self.nodes[event.node]
        self.nodes.leaving.pop(event.node, None)
        self.shares.add_capacity(node.capacity, -1)
        node.declare(event.resources)
        self.shares.add_capacity(node.capacity, 1)
        node.incarnation, node.declared, node.fault = event.incarnation, event.declared, event.fault
        node.up, node.health, node.cgroups, node.changed = True, event.health, event.cgroups, self.time
        self._index(node)
        self._capacity_changed()

    def _node_down(self, event: events.NodeDown) -> None:
        node = self.nodes[event.node]
        node.up, node.changed = False, self.time
        self._index(node)
        self._capacity_changed()

    def _node_marked(self, event: events.NodeMarked) -> None:
        node = self.nodes[event.node]
        node.offline, node.comment, node.changed = event.offline, event.comment, self.time
        self._index(node)
        self._capacity_changed()

    def _node_removed(self, event: events.NodeRemoved) -> None:
        node = self.nodes.pop(event.node)
        self.shares.add_capacity(node.capacity, -1)
        node.free = {name: -node.used(name) for name in node.free}
        node.capacity, node.offline, node.comment = {}, False, ""
        if node.jobs:
            self.nodes.leaving[node.name] = node
        self._capacity_changed()

    def _index(self, node: Node, gained: bool = True) -> None:
        node.timeline = None
        if node.free.get("ncpus", 0) > 0 and node.usable and not node.exclusive:
            self.open_nodes[node] = None
            if gained:
                self.node_index.gained_room(node)
        else:
            self.open_nodes.pop(node, None)

    def _top_job_changed(self, event: events.TopJobChanged) -> None:
        self.top_job = event.top_job

    def _altered(self, event: events.Altered) -> None:
        job = self.running.get((event.job, event.index)) or self.jobs[event.job]
        if run := job.run:
            # Its walltime is on timelines, and its queue decides which quotas and which reservation it counts in.
            self.occupy(job, run, -1)
            if event.request.walltime != job.request.walltime:
                run.walltime = event.request.walltime
            job.spec, job.request, run.version = event.spec, self.shared_request(event.request), run.version + 1
            self.occupy(job, run, 1)
        else:
            if job.unmet:
                job.freed = self.time
            self.dependencies.unlink(job)
            job.spec, job.request = event.spec, self.shared_request(event.request)
            self.dependencies.link(job)
        self._touch(job)

    def _held(self, event: events.Held) -> None:
        job = self.jobs[event.job]
        if job.holds and not (event.holds or job.run):
            job.freed = self.time
        job.holds = event.holds
        job.system_hold = (event.why or job.system_hold) if "s" in event.holds else None
        self._touch(job)

    def _started(self, event: events.Started) -> None:
        job = whole = self.jobs[event.job]
        if members := whole.members:
            members.waiting.remove(event.index)
            first, members.began = not members.began, members.began or self.time
            job = members.running[event.index] = whole.member(event.index)
            members.requeued.pop(event.index, None)
            self.on_change(whole)
        job.attempts += 1
        job.run = Run(event.slots, self.time, event.walltime, self.usage(job.request, event.slots))
        self.shares.started(job, self.time)
        self.occupy(job, job.run, 1)
        self._touch(job)
        if members is None or first:
            self._tell_dependents(event.job)

    def _stopping(self, event: events.Stopping) -> None:
        job = self.running[event.job, event.index]
        assert job.run
        job.run.stop = event.stop
        if job.request.reservation:  # If it has been turned out, timelines no longer count it.
            for slot in job.run.slots:
                self.nodes[slot.node].timeline = None
        job.run.version += 1
        self._touch(job)

    def _signalled(self, event: events.Signalled) -> None:
        job = self.running[event.job, event.index]
        assert job.run
        job.run.signals += (event.signal,)
        job.run.version += 1
        self._touch(job)

    def _requeued(self, event: events.Requeued) -> None:
        job = self.running[event.job, event.index]
        assert job.run
        self.occupy(job, job.run, -1)
        job.run, job.rerun, job.node_failures = None, job.rerun or event.ran, job.node_failures + bool(event.why)
        self.shares.users[job.origin.user].waiting += 1
        whole = self.jobs[event.job]
        if members := whole.members:
            del members.running[event.index]
            members.waiting.put_back(event.index)
            members.requeued[event.index] = job.attempts, job.rerun, job.node_failures
        self._touch(whole)

    def _ended(self, event: events.Ended) -> None:
        whole = self.jobs[event.job]
        members = whole.members
        job = members.running.pop(event.index) if members else whole
        if job.run:
            self.occupy(job, job.run, -1)
            self.shares.ran(job, self.time - job.run.started)
        else:
            self.shares.users[job.origin.user].waiting -= 1
        self._finish(job, event.outcome)
        if members:
            members.failed += not event.outcome.succeeded
            self._members_changed(whole, members)

    def _dropped(self, event: events.Dropped) -> None:
        whole = self.jobs[event.job]
        members = whole.members
        assert members
        members.dropped = event.outcome
        before = len(members.waiting)
        if event.members is None:
            members.waiting, members.given_up = IndexSet(), True
        else:
            members.waiting.discard(range(*part) for part in event.members)
        members.dropped_count += before - len(members.waiting)
        self.shares.users[whole.origin.user].waiting -= before - len(members.waiting)
        self._members_changed(whole, members)

    def _members_changed(self, whole: Job, members: Members) -> None:
        if members.waiting or members.running:
            self.on_change(whole)
        elif members.given_up and members.dropped:
            # PBS's codes for an array: 1 if a member failed, 2 if one was deleted.
            self._finish(whole, msgspec.structs.replace(members.dropped, exit_status=2 if members.began else None))
        else:
            counts = (members.failed, "failed"), (members.dropped_count, "were deleted")
            detail = " and ".join(f"{count} of {len(members.every)} members {verb}" for count, verb in counts if count)
            self._finish(whole, Outcome("members", 2 if members.dropped_count else min(members.failed, 1), detail))

    def _finish(self, job: Job, outcome: Outcome) -> None:
        job.outcome = outcome
        job.script = None
        if job.index == WHOLE:
            del self.jobs[job.id]
            self.dependencies.ended(job, outcome.succeeded)
            self._tell_dependents(job.id)
        self._touch(job)

    def occupy(self, job: Job, run: Run, sign: int) -> None:
        """Usage changes here and nowhere else, so it always equals the sum over the running jobs."""
        key, request, starts = (job.id, job.index), job.request, sign > 0
        for slot in run.slots:
            node, count = self.nodes[slot.node], sign * slot.count
            free = node.free
            for name, amount in request.chunks[slot.chunk].needs.items():
                free[name] = free.get(name, 0) - amount * count
            if starts:
                node.jobs[key] = job
            else:
                node.jobs.pop(key, None)
            node.exclusive = starts and request.exclusive
            self._index(node, gained=not starts)
        if request.pooled:
            self.pool_used.update({name: sign * amount for name, amount in request.pooled.items()})
        self.quotas.charge(job, sign)
        self.shares.charge(job, run.usage, sign, self.time)
        if starts:
            self.running[key] = job
        else:
            del self.running[key]
        if number := request.reservation:
            jobs = self.reserved_jobs.setdefault(number, {})
            if sign > 0:
                jobs[job] = None
            else:
                del jobs[job]
            if not jobs:
                del self.reserved_jobs[number]

    def _tell_dependents(self, number: int) -> None:
        for job in self.dependencies.affected_by(number) if number in self.dependencies.dependents else ():
            job.freed = self.time
            self.on_change(job)
