"""A scratch copy of the calendar, on which bookings can be tried."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction

from msgspec.structs import replace

from batchbus.feasibility.backfill import pool_size, pool_timeline
from batchbus.model.node import Node
from batchbus.model.normalise import share_of
from batchbus.model.request import Request, Slot
from batchbus.model.reservation import POOL, Booking, Reservation, Track, plan_track, user_track
from batchbus.model.timeline import Timeline
from batchbus.placement.first_fit import place
from batchbus.placement.slot_search import Limit, Window, find, room_over
from batchbus.state.cluster import State


def times(gang: Request, count: int) -> Request:
    if count == 1:
        return gang
    chunks = [replace(chunk, count=chunk.count * count) for chunk in gang.chunks]
    return replace(gang, chunks=chunks, pooled={name: amount * count for name, amount in gang.pooled.items()})


def divisible(gang: Request) -> bool:
    """Whether each chunk may go anywhere, whatever the others do."""
    return gang.place.arrangement == "free" and not gang.place.group and not gang.place.exclusive


class Plan:
    """Nodes' timelines count running jobs too. A timeline is copied only when it is first changed."""

    def __init__(self, state: State, now: float) -> None:
        self.state = state
        self.now = math.floor(now)
        self.rules = state.catalog.reservations
        self.nodes: Collection[Node] = state.usable_nodes()
        self.with_user_caps = True
        self.familiar: Mapping[Track, Mapping[str, int]] = {}  # Room that is taken first, if it will do.
        self._changed: dict[Track, Timeline] = {}

    def steps(self, track: Track) -> Timeline:
        if track in self._changed:
            return self._changed[track]
        if isinstance(track, str):
            return self.state.timeline(self.state.nodes[track])
        return pool_timeline(self.state) if track == POOL else self.state.calendar.tracks.get(track) or Timeline()

    def timeline(self, node: Node) -> Timeline:
        return self._changed.get(node.name) or self.state.timeline(node)

    def book(self, reservation: Reservation, bookings: Iterable[Booking], sign: int = 1) -> None:
        for booking in bookings:
            for track, amounts in reservation.tracks(booking):
                if track not in self._changed:
                    self._changed[track] = self.steps(track).copy()
                self._changed[track].add(max(booking.start, self.now), booking.end, amounts, sign)

    def capacity(self, track: Track) -> dict[str, int]:
        """A plan has the cluster times its queue's share, normalised down, and a user a share of that."""
        catalog = self.state.catalog
        if isinstance(track, str):
            return node.capacity if (node := self.state.nodes[track]).usable else {}
        if track == POOL:
            return pool_size(self.state)
        kind, queue, *_ = track
        whole = share_of(
            self.state.usable_capacity(), percent(catalog.plans.get(queue, 0)), catalog.allocation_for(queue).minimum
        )
        return share_of(whole, percent(self.rules.instant), {}) if kind == "user" else whole

    def totals(self, reservation: Reservation) -> list[Track]:
        queue = reservation.definition.queue
        capped = self.with_user_caps and self.rules.instant < 100
        return [plan_track(queue), *[user_track(queue, reservation.origin.user)] * capped]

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

    def excess(self, reservation: Reservation, bookings: Iterable[Booking]) -> tuple[Track, str] | None:
        """A timeline and a resource on which these bookings, already on the plan, have more than there is."""
        return next((found[1:] for booking in bookings if (found := self.first_excess(reservation, booking))), None)

    def first_excess(self, reservation: Reservation, booking: Booking) -> tuple[float, Track, str] | None:
        counted, start, found = self.totals(reservation), max(booking.start, self.now), []
        for track, amounts in reservation.tracks(booking) if booking.end > self.now else ():
            if isinstance(track, str) or track == POOL or track in counted:
                steps, capacity = self.steps(track), self.capacity(track)
                room = steps.room(capacity, start, booking.end)
                for name in (name for name, amount in amounts.items() if amount and room[name] < 0):
                    over = (
                        at
                        for at, _, n in steps.pieces(start, booking.end)
                        if steps.loads[name][n] > capacity.get(name, 0)
                    )
                    found.append((next(over), track, name))
        return min(found, key=lambda excess: excess[0], default=None)

    def above_average(self, reservation: Reservation, bookings: list[Booking]) -> str | None:
        """A resource of which the owner would have too much in some window, with these bookings on the plan."""
        if self.rules.average >= 100 or not bookings:
            return None
        queue, width = reservation.definition.queue, self.rules.window
        steps, capacity = self.steps(user_track(queue, reservation.origin.user)), self.capacity(plan_track(queue))
        pieces = list(steps.pieces(min(b.start for b in bookings) - width, max(b.end for b in bookings) + width))
        for name, column in steps.loads.items():
            allowed = percent(self.rules.average) * capacity.get(name, 0) * width
            if _fullest_window([(start, end, column[at]) for start, end, at in pieces], width) > allowed:
                return name
        return None


def percent(value: float) -> Fraction:
    """Exact: 29% of 100 is 29."""
    return Fraction(str(value)) / 100


def _fullest_window(pieces: list[tuple[float, float, int]], width: int) -> int:
    """The largest integral over a window. Some best window has an edge on a step."""
    starts, before = [start for start, _, _ in pieces], [0]
    for start, end, load in pieces:
        before.append(before[-1] + load * math.ceil(end - start))

    def until(moment: float) -> int:
        at = max(bisect_left(starts, moment) - 1, 0)
        start, end, load = pieces[at]
        return before[at] + load * math.ceil(min(max(moment, start), end) - start)

    return max(max(until(edge + width) - until(edge), until(edge) - until(edge - width)) for edge in starts)
