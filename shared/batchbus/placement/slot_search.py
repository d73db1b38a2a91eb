"""Finds the first or the last time at which a request fits, on timelines of what is in use."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from batchbus.model.node import Node
from batchbus.model.request import Chunk, Request, Slot
from batchbus.model.timeline import Amounts, Timeline
from batchbus.placement.first_fit import fits, groups_of, mismatch, place

TimelineOf = Callable[[Node], Timeline]
_KINDS_WATCHED = 6
_CLOSE_NODE_TRIES = 2000


class Limit(Struct, frozen=True, gc=False):
    """`needs` must fit under `capacity` on these steps. Each time that it does, up to `most`, counts `worth`."""

    steps: Timeline
    capacity: Amounts
    needs: Amounts
    most: int = 1
    worth: int = 1


class Window(Struct, frozen=True):
    """A start from `first` to `last`, on a multiple of `step` if there is one."""

    first: float
    last: float
    duration: float
    late: bool = False
    step: int = 0


class _Watch:
    """Follows whether some limits together count `need`, as the start moves one way.

    A count cannot rise before the time that was noted with it, so only those whose time has come are taken again. The
    others may have fallen, which is looked into only when the sum would do.
    """

    def __init__(self, limits: Callable[[], list[Limit]], need: int, window: Window) -> None:
        self._make = limits
        self._need = need
        self._window = window
        self._sign = -1 if window.late else 1
        self._limits: list[Limit] | None = None
        self._counts: list[int] = []
        self._taken: list[float] = []
        self._rises: list[tuple[float, int]] = []
        self._sum = 0

    def next_time(self, start: float) -> float:
        """`start` if the need is met there, and otherwise the nearest start at which it could be."""
        if self._limits is None:
            self._limits = self._make()
            self._counts, self._taken = [0] * len(self._limits), [math.nan] * len(self._limits)
            self._rises = [(-math.inf, number) for number in range(len(self._limits))]
        while self._rises and self._rises[0][0] <= self._sign * start:
            self._take(self._limits, heapq.heappop(self._rises)[1], start)
        for number, count in enumerate(self._counts) if self._sum >= self._need else ():
            if count and self._sum >= self._need:
                self._take(self._limits, number, start)
        return start if self._sum >= self._need else self._sign * (self._rises[0][0] if self._rises else math.inf)

    def _take(self, limits: list[Limit], number: int, start: float) -> None:
        if self._taken[number] == start:
            return
        limit, window = limits[number], self._window
        count, rise = limit.steps.count(
            limit.capacity, limit.needs, limit.most, start, start + window.duration, window.late
        )
        self._sum += count * limit.worth - self._counts[number]
        self._counts[number], self._taken[number] = count * limit.worth, start
        if not math.isinf(rise):
            heapq.heappush(self._rises, (self._sign * rise, number))


def room_over(request: Request, node: Node, steps: Timeline, start: float, end: float) -> Mapping[str, int] | None:
    room = steps.room(node.capacity, start, end)
    return None if request.exclusive and room.get("ncpus") != node.capacity.get("ncpus") else room


def find(
    request: Request, nodes: Collection[Node], timeline: TimelineOf, limits: Iterable[Limit], window: Window
) -> tuple[float, list[Slot]] | None:
    """`limits` are totals that the whole request must also keep within."""
    found = (_find(request, group, timeline, limits, window) for group in groups_of(request, nodes))
    return (max if window.late else min)(filter(None, found), key=lambda result: result[0], default=None)


def _find(
    request: Request, nodes: Collection[Node], timeline: TimelineOf, limits: Iterable[Limit], window: Window
) -> tuple[float, list[Slot]] | None:
    def on_nodes(chunk: Chunk) -> _Watch:
        return _Watch(lambda: _node_limits(request, chunk, nodes, timeline), chunk.count, window)

    watches = [_Watch([limit].copy, 1, window) for limit in limits] + [on_nodes(chunk) for chunk in _to_watch(request)]
    origin = start = window.last if window.late else window.first
    failures, close_tries = 0, max(_CLOSE_NODE_TRIES // max(len(nodes), 1), 1)
    while not math.isinf(start):
        if window.step:
            start = (math.floor if window.late else math.ceil)(start / window.step) * window.step
        if not window.first <= start <= window.last:
            return None
        end = start + window.duration
        moved = next((time for watch in watches if (time := watch.next_time(start)) != start), None)
        if moved is None:
            if slots := place(request, nodes, lambda node: room_over(request, node, timeline(node), start, end)):  # noqa: B023
                return start, slots
            # Unlike chunks each have room, but not together. A long run of that is crossed in growing strides.
            failures += 1
            changes = (timeline(node).next_change(start, end, window.late) for node in nodes)
            moved = max(changes) if window.late else min(changes)
            if failures > close_tries:
                moved = (min if window.late else max)(
                    moved, start + (start - origin) * (failures - close_tries) / close_tries
                )
        start = moved
    return None


def _to_watch(request: Request) -> list[Chunk]:
    """Chunks that must each have room if the request is to."""
    if request.place.arrangement == "pack":
        needs: Counter[str] = Counter()
        for chunk in request.chunks:
            needs.update({name: amount * chunk.count for name, amount in chunk.needs.items()})
        return [Chunk(1, needs, request.chunks[0].wants, request.chunks[0].avoids)]
    alike: dict[str, Chunk] = {}
    for kind, chunk in zip(request.kinds, request.chunks, strict=True):
        alike[kind] = Chunk(
            chunk.count + (alike[kind].count if kind in alike else 0), chunk.needs, chunk.wants, chunk.avoids
        )
    chunks = list(alike.values())
    if len(chunks) > 1:
        common = {name: min(chunk.needs.get(name, 0) for chunk in chunks) for name in chunks[0].needs}
        chunks.insert(0, Chunk(sum(chunk.count for chunk in chunks), common))
        chunks[:0] = [] if request.place.scattered else [Chunk(request.usage["ncpus"], {"ncpus": 1})]
    return chunks[:_KINDS_WATCHED]


def _node_limits(request: Request, chunk: Chunk, nodes: Collection[Node], timeline: TimelineOf) -> list[Limit]:
    most = 1 if request.place.scattered else chunk.count
    if chunk.wants or chunk.avoids:
        nodes = [node for node in nodes if not mismatch(chunk, node)]
    if not request.exclusive:
        return [Limit(timeline(node), node.capacity, chunk.needs, most) for node in nodes]
    whole = ((node, {"ncpus": node.capacity.get("ncpus", 0)}) for node in nodes)
    return [Limit(timeline(node), cpus, cpus, 1, fits(chunk, node, node.capacity, most)) for node, cpus in whole]
