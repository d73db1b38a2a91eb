"""Nodes over time: when a waiting job could start at the latest, and what may run meanwhile without delaying it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, groupby

from msgspec import Struct

from batchbus.jobs import BackfillHold, Job, Slot
from batchbus.matching import matching
from batchbus.nodes import Node
from batchbus.placement import fits, free_room, place
from batchbus.request import Request
from batchbus.state import State


class Fit(Struct, frozen=True):
    slots: list[Slot]
    walltime: int | None


def pool_free(state: State, name: str) -> int:
    resource = state.catalog.resources.get(name)
    return (resource.available if resource else 0) - state.pool_used[name]


def nodes_to_try(state: State, job: Job) -> Collection[Node]:
    """A full node is of use only to a chunk that needs no cpu."""
    return matching(state, job, state.open_nodes if job.request.all_need_cpus else state.nodes.values())


def fit_now(state: State, job: Job) -> Fit | None:
    """Where the job could start, with no regard for the backfill hold."""
    request = job.request
    if any(need > pool_free(state, name) for name, need in request.pooled.items()):
        return None
    slots = place(request, nodes_to_try(state, job), free_room(request))
    return Fit(slots, request.walltime) if slots else None


def _add(amounts: dict[str, int], request: Request, slot: Slot, sign: int) -> None:
    for name, amount in request.chunks[slot.chunk].needs.items():
        amounts[name] = amounts.get(name, 0) + sign * amount * slot.count


def earliest_start(state: State, job: Job, by_end: Iterable[Job], now: float) -> BackfillHold | None:
    """If every running job, given in order of their ends, uses all of its time."""
    request = job.request
    allowed = set(matching(state, job, [node for node in state.nodes.values() if node.usable]))
    pool = Counter({name: pool_free(state, name) for name in request.pooled})
    freed: dict[Node, dict[str, int]] = {}
    gone: Counter[Node] = Counter()
    at_first = free_room(request)

    def room(node: Node) -> Mapping[str, int] | None:
        if node not in freed:
            return at_first(node)
        return freed[node] if gone[node] == len(node.jobs) or not request.place.exclusive else None

    # Placing is tried only once enough of the first chunk would fit, which is cheap to keep count of.
    chunk = request.chunks[0]
    most = 1 if request.place.scattered else chunk.count
    idle = [node for node in (state.open_nodes if request.all_need_cpus else state.nodes.values()) if node in allowed]
    counts = {node: fits(chunk, node, at_first(node), most) for node in idle}
    count = sum(counts.values())
    for end, ending in groupby(by_end, lambda other: max(other.run.end if other.run else now, now)):
        touched: set[Node] = set()
        for other in ending:
            assert other.run
            pool.update(other.request.pooled)
            nodes = {state.nodes[slot.node] for slot in other.run.slots} & allowed
            for slot in other.run.slots:
                if (node := state.nodes[slot.node]) in nodes:
                    _add(freed.setdefault(node, dict(node.free)), other.request, slot, 1)
            gone.update(nodes)
            touched |= nodes
        for node in touched:
            count -= counts.get(node, 0)
            counts[node] = fits(chunk, node, room(node), most)
            count += counts[node]
        if count >= chunk.count and all(need <= pool[name] for name, need in request.pooled.items()):
            # Nodes that are busy until then come first, which leaves the idle ones to other jobs.
            slots = place(request, dict.fromkeys(chain(freed, idle)), room)
            if slots:
                return BackfillHold(job.id, end, slots)
    return None


class Backfill:
    """What may start beside a hold: a job that ends before it, or that uses only what the held job leaves over."""

    def __init__(self, state: State, hold: BackfillHold, now: float) -> None:
        self._state = state
        self._hold = hold
        self._gap = hold.start - now
        self._request = state.jobs[hold.job].request
        self._slots: dict[str, list[Slot]] = {}
        for slot in hold.slots:
            self._slots.setdefault(slot.node, []).append(slot)
        self._spare: dict[str, dict[str, int]] = {}

    def fit(self, job: Job) -> Fit | None:
        state, request = self._state, job.request
        if not (anywhere := fit_now(state, job)) or (request.walltime is not None and request.walltime <= self._gap):
            return anywhere
        if all(need <= self._spare_in_pool(name) for name, need in request.pooled.items()):
            at_present = free_room(request)
            shut = request.place.exclusive or self._request.place.exclusive

            def room(node: Node) -> Mapping[str, int] | None:
                if node.name not in self._slots:
                    return at_present(node)
                return None if shut or at_present(node) is None else self._spare_on(node)

            if slots := place(request, nodes_to_try(state, job), room):
                return Fit(slots, request.walltime)
        least = request.least_walltime
        return Fit(anywhere.slots, int(self._gap)) if least is not None and max(least, 1) <= self._gap else None

    def started(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._spare.pop(slot.node, None)

    def _ends_in_time(self, job: Job) -> bool:
        return job.run is not None and job.run.end <= self._hold.start

    def _spare_on(self, node: Node) -> dict[str, int]:
        if node.name not in self._spare:
            then = dict(node.free)
            for other in filter(self._ends_in_time, node.jobs.values()):
                for slot in other.run.slots if other.run else ():
                    if slot.node == node.name:
                        _add(then, other.request, slot, 1)
            for slot in self._slots[node.name]:
                _add(then, self._request, slot, -1)
            self._spare[node.name] = {name: min(free, then[name]) for name, free in node.free.items()}
        return self._spare[node.name]

    def _spare_in_pool(self, name: str) -> int:
        spare = pool_free(self._state, name)
        if name not in self._request.pooled:
            return spare
        ending = filter(self._ends_in_time, self._state.running.values())
        return spare + sum(job.request.pooled.get(name, 0) for job in ending) - self._request.pooled[name]
