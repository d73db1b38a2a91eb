"""A plan on which a place for one stage of a reservation can be searched for."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from fractions import Fraction

from msgspec.structs import replace

from batchbus.feasibility.reservation_plan import Plan, divisible
from batchbus.model.node import Node
from batchbus.model.normalise import share_of
from batchbus.model.request import Request, Slot
from batchbus.model.reservation import POOL, Booking, Reservation, Track
from batchbus.model.timeline import Timeline
from batchbus.placement.first_fit import place
from batchbus.placement.slot_search import Limit, Window, find, room_over
from batchbus.state.cluster import State


def times(gang: Request, count: int) -> Request:
    if count == 1:
        return gang
    chunks = [replace(chunk, count=chunk.count * count) for chunk in gang.chunks]
    return replace(gang, chunks=chunks, pooled={name: amount * count for name, amount in gang.pooled.items()})


class SearchPlan(Plan):
    def __init__(self, state: State, now: float) -> None:
        super().__init__(state, now)
        self.nodes: Collection[Node] = state.usable_nodes()
        self.familiar: Mapping[Track, Mapping[str, int]] = {}  # Room that is taken first, if it will do.

    def timeline(self, node: Node) -> Timeline:
        return self._changed.get(node.name) or self.state.timeline(node)

    def search(self, reservation: Reservation, request: Request, window: Window) -> tuple[float, list[Slot]] | None:
        needs = {
            name: amount for name, amount in request.usage.items() if name != "jobs" and name not in request.pooled
        }
        limits = [Limit(self.steps(track), self.capacity(track), needs) for track in self.totals(reservation)]
        limits += [Limit(self.steps(POOL), self.capacity(POOL), request.pooled)] if request.pooled else []
        found = find(request, self.nodes, self.timeline, limits, window)
        if found is None or not self.familiar:
            return found
        start, end = found[0], found[0] + window.duration

        def familiar_room(node: Node) -> dict[str, int] | None:
            room = room_over(request, node, self.timeline(node), start, end)
            return (
                {name: min(room.get(name, 0), held) for name, held in self.familiar[node.name].items()}
                if room
                else None
            )

        return start, place(
            request, [node for node in self.nodes if node.name in self.familiar], familiar_room
        ) or found[1]

    def wave(self, reservation: Reservation, stage: int, most: int, window: Window, occurrence: int) -> Booking | None:
        """As many of the stage's gangs as fit, up to `most`, at the nearest time at which one does."""
        gang = reservation.definition.stages[stage].gang
        if (found := self.search(reservation, gang, window)) is None:
            return None
        start, count = int(found[0]), 1
        if most > 1 and divisible(gang):
            there = Window(start, start, window.duration)
            count += bisect_left(
                range(2, most + 1), True, key=lambda n: not self.search(reservation, times(gang, n), there)
            )
            found = self.search(reservation, times(gang, count), there) or found
        end, pooled = start + int(window.duration), times(gang, count).pooled
        return Booking(
            start, end, self.amounts(reservation, gang, found[1]), found[1], occurrence, stage, count, pooled
        )

    def amounts(self, reservation: Reservation, gang: Request, slots: list[Slot]) -> dict[str, dict[str, int]]:
        taken = self.state.taken(gang, slots)
        if not gang.place.exclusive:
            return taken
        # Normalised down, as the plan's capacity is, or a plan could never hold all of its nodes.
        minimum = self.state.catalog.allocation_for(reservation.definition.queue).minimum
        needed = gang.amounts(slots)
        return {
            node: {
                name: max(amount, needed[node].get(name, 0))
                for name, amount in share_of(whole, Fraction(1), minimum).items()
            }
            for node, whole in taken.items()
        }
