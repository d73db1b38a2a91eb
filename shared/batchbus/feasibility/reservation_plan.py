"""A scratch copy of the calendar on which bookings are tried, and the checks of what the planner proposes."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from fractions import Fraction

from batchbus.feasibility.backfill import pool_size, pool_timeline
from batchbus.messages.events import Rebooked
from batchbus.model.job import Origin
from batchbus.model.normalise import share_of
from batchbus.model.request import Request
from batchbus.model.reservation import POOL, Booking, Definition, Denial, Reservation, Track, plan_track, user_track
from batchbus.model.timeline import Timeline
from batchbus.state.cluster import State

_TRANSIT_SECONDS = 5


def divisible(gang: Request) -> bool:
    """Whether each chunk may go anywhere, whatever the others do."""
    return gang.place.arrangement == "free" and not gang.place.group and not gang.place.exclusive


class Plan:
    """Nodes' timelines count running jobs too. A timeline is copied only when it is first changed."""

    def __init__(self, state: State, now: float) -> None:
        self.state = state
        self.now = math.floor(now)
        self.rules = state.catalog.reservations
        self.with_user_caps = True
        self._changed: dict[Track, Timeline] = {}

    def steps(self, track: Track) -> Timeline:
        if track in self._changed:
            return self._changed[track]
        if isinstance(track, str):
            return self.state.timeline(self.state.nodes[track])
        return pool_timeline(self.state) if track == POOL else self.state.calendar.tracks.get(track) or Timeline()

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


def planning_time(origin: Origin, now: float) -> float:
    """A start that was not past when it was asked for still counts, unless the request was long on its way."""
    return min(max(origin.time, now - _TRANSIT_SECONDS), now)


def still_fits(state: State, now: float, reservation: Reservation) -> bool:
    """The negotiator's check of a proposal, which was made on a state that may since have changed."""
    plan, bookings = Plan(state, now), reservation.bookings
    if old := state.calendar.live.get(reservation.id):
        plan.book(old, old.bookings, -1)
    plan.book(reservation, bookings)
    return not plan.excess(reservation, bookings) and not plan.above_average(reservation, bookings)


def all_fit(state: State, now: float, changes: list[Rebooked]) -> bool:
    plan = Plan(state, now)
    plan.with_user_caps = False
    for change in changes:
        plan.book(old := state.calendar.live[change.reservation], old.bookings, -1)
        plan.book(old, change.bookings)
    return not any(plan.excess(state.calendar.live[change.reservation], change.bookings) for change in changes)


def maintenance_bookings(state: State, definition: Definition) -> list[Booking] | Denial:
    """It is never denied room: other reservations give way, and jobs that already run go on."""
    names = definition.maintenance or list(state.nodes)
    if not names or not set(names) <= state.nodes.keys():
        return Denial(f"there is no node {min(set(names) - state.nodes.keys(), default='in the cluster')}")
    amounts = {name: state.whole(state.nodes[name]) for name in names}
    return [Booking(start, end, amounts, occurrence=number) for number, (start, end) in enumerate(definition.windows)]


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
