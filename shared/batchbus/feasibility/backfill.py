"""What a job may take now without being in the way of a reservation or the top job, and when else it fits."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping

from msgspec import Struct

from batchbus.feasibility.matchmaking import matching
from batchbus.model.job import NO_LIMIT, Job, TopJob
from batchbus.model.node import Node
from batchbus.model.request import Request, Slot
from batchbus.model.reservation import POOL, Reservation, Track
from batchbus.model.timeline import Timeline
from batchbus.placement.first_fit import free_room, place
from batchbus.placement.slot_search import Limit, Window, find, room_over
from batchbus.state.cluster import State

# Longer than any top job's start is away.
_FOR_EVER = 4 * NO_LIMIT
_FEW_NODES = 32
_LONGEST_SHRUNK = 5 * 365 * 86400


class Fit(Struct, frozen=True):
    slots: list[Slot]
    walltime: int | None


def pool_size(state: State) -> dict[str, int]:
    return {name: resource.available for name, resource in state.catalog.resources.items() if resource.available}


def pool_free(state: State, name: str) -> int:
    resource = state.catalog.resources.get(name)
    return (resource.available if resource else 0) - state.pool_used[name]


def pool_timeline(state: State) -> Timeline:
    steps = state.calendar.tracks.get(POOL, Timeline()).copy()
    for job in state.running.values() if +state.pool_used else ():
        if job.run and job.request.pooled and not job.request.reservation:
            steps.add(-math.inf, state.end_of(job.run), job.request.pooled)
    return steps


def nodes_to_try(state: State, job: Job) -> Collection[Node]:
    """A full node is of use only to a chunk that needs no cpu."""
    request = job.request
    nodes: Collection[Node] = state.open_nodes if request.all_need_cpus else state.nodes.values()
    if len(nodes) > _FEW_NODES and request.all_need_cpus and len(request.chunks) == 1:
        nodes = state.node_index.nodes_for(request.chunks[0], request.kinds[0], request.place.scattered, nodes)
    nodes = matching(state, job, nodes)
    return smallest_first(nodes) if job.request.exclusive else nodes


def smallest_first(nodes: Collection[Node]) -> list[Node]:
    """For a job that is charged whole nodes."""
    return sorted(nodes, key=lambda node: (node.capacity.get("ncpus", 0), node.capacity.get("mem", 0)))


def fit_now(state: State, job: Job) -> Fit | None:
    """Where the job could start, with no regard for what is promised to others."""
    request = job.request
    if any(need > pool_free(state, name) for name, need in request.pooled.items()):
        return None
    slots = place(request, nodes_to_try(state, job), free_room(request))
    return Fit(slots, request.walltime) if slots else None


def _least(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    return {name: min(amount, other.get(name, 0)) for name, amount in one.items()}


def place_within(state: State, job: Job, held: Mapping[Track, Mapping[str, int]], idle: bool) -> list[Slot] | None:
    """On what a reservation holds: as it is now, or as if `idle`."""
    request, at_present = job.request, free_room(job.request)

    def room(node: Node) -> Mapping[str, int] | None:
        # Only a node that is reserved whole can be had whole.
        if request.exclusive and held[node.name].get("ncpus", 0) < node.capacity.get("ncpus", 0):
            return None
        free = node.capacity if idle else at_present(node)
        return free and _least(free, {"vmem": free.get("vmem", 0)} | dict(held[node.name]))

    if any(need > held.get(POOL, {}).get(name, 0) for name, need in request.pooled.items()):
        return None
    nodes = matching(state, job, [state.nodes[name] for name in held if isinstance(name, str)])
    return place(request, smallest_first(nodes) if request.exclusive else nodes, room)


def take_from(held: dict[Track, Counter[str]], job: Job, sign: int = 1) -> None:
    """Takes what a running job uses out of what its reservation holds."""
    assert job.run
    for track, amounts in (*job.request.amounts(job.run.live_slots).items(), (POOL, job.request.pooled)):
        left = held.setdefault(track, Counter())
        left.subtract({name: sign * amount for name, amount in amounts.items() if name != "vmem" or name in left})


def fit_in_reservation(state: State, reservation: Reservation, job: Job, now: float) -> Fit | None:
    left = reservation.held_at(now)
    for other in state.reserved_jobs.get(reservation.id, ()):
        take_from(left, other)
    if any(need > pool_free(state, name) for name, need in job.request.pooled.items()):
        return None
    slots = place_within(state, job, left, idle=False)
    return Fit(slots, job.request.walltime) if slots else None


def clear_until(state: State, job: Job, start: float, end: float) -> bool:
    """Whether a running job could keep what it has over a time for which no timeline counts it."""
    assert job.run
    request = job.request
    wanted = [
        (state.timeline(node), node.capacity, node.capacity if request.exclusive else amounts)
        for name, amounts in request.amounts(job.run.live_slots).items()
        if name in state.calendar.tracks and (node := state.nodes[name])
    ]
    wanted += [(pool_timeline(state), pool_size(state), request.pooled)] if request.pooled else []
    return start >= end or all(steps.count(has, needs, 1, start, end, False)[0] for steps, has, needs in wanted)


class Outlook:
    """The timelines as of one moment, with the top job on them if there is one."""

    def __init__(self, state: State, now: float, top_job: TopJob | None = None) -> None:
        self._state = state
        self._now = now
        self._top_job = top_job
        self._held: dict[str, dict[str, int]] = {}
        self._with_top_job: dict[str, tuple[Timeline, Timeline]] = {}
        if top_job:
            self._request = state.jobs[top_job.job].request
            # A top job whose time has come, behind a job that is slow to go, still keeps its room.
            self._span = top_job.start, max(top_job.start, now) + _duration(self._request)
            self._held = state.taken(self._request, top_job.slots)

    def fit(self, job: Job) -> Fit | None:
        request = job.request
        if not (anywhere := fit_now(self._state, job)) or not (self._top_job or self._state.calendar.live):
            return anywhere
        if slots := self._place(job, request.walltime or _FOR_EVER):
            return Fit(slots, request.walltime)
        if request.least_walltime is None or not self._place(job, least := max(request.least_walltime, 1)):
            return None
        times = range(least, request.walltime or max(_LONGEST_SHRUNK, least + 1))
        longest = times[bisect_left(times, True, key=lambda seconds: not self._place(job, seconds)) - 1]
        return Fit(self._place(job, longest) or [], longest)

    def earliest(self, job: Job) -> TopJob | None:
        """If every running job uses all of its time."""
        state, request = self._state, job.request
        # Nodes that are busy until then come first, which leaves the idle ones to other jobs.
        usable = sorted(state.usable_nodes(), key=lambda node: not node.jobs)
        limits = [Limit(pool_timeline(state), pool_size(state), request.pooled)] if request.pooled else []
        found = find(
            request,
            matching(state, job, usable),
            state.timeline,
            limits,
            Window(self._now, math.inf, _duration(request)),
        )
        return found and TopJob(job.id, *found)

    def _place(self, job: Job, seconds: float) -> list[Slot] | None:
        state, request, at_present = self._state, job.request, free_room(job.request)
        start, end = self._now, self._now + seconds
        before_top_job = not self._top_job or end <= self._top_job.start

        def room(node: Node) -> Mapping[str, int] | None:
            free = at_present(node)
            if free is None or (
                node.name not in state.calendar.tracks and (before_top_job or node.name not in self._held)
            ):
                return free
            later = room_over(request, node, self._timeline(node), start, end)
            return later and _least(free, later)

        if request.pooled:
            pool = pool_timeline(state)
            if self._top_job:
                pool.add(*self._span, self._request.pooled)
            if not pool.count(pool_size(state), request.pooled, 1, start, end, False)[0]:
                return None
        return place(request, nodes_to_try(state, job), room)

    def _timeline(self, node: Node) -> Timeline:
        steps = self._state.timeline(node)
        if node.name not in self._held:
            return steps
        if node.name not in self._with_top_job or self._with_top_job[node.name][0] is not steps:
            self._with_top_job[node.name] = steps, steps.copy()
            self._with_top_job[node.name][1].add(*self._span, self._held[node.name])
        return self._with_top_job[node.name][1]


def _duration(request: Request) -> float:
    return max(min(request.shortest_walltime, NO_LIMIT), 1)
