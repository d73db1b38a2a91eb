"""Lays one occurrence's stages out in its window."""

import heapq
import math
from collections.abc import Callable

from batchbus import limits
from batchbus.model.reservation import Booking, Preference, Reservation, plan_track
from batchbus.placement.slot_search import Window
from batchbus_planner.search.slots import SearchPlan

_MOST_SLOTS = 200
_MOST_SLIDES = 200


class Arranger:
    """What it gives is not left on the plan."""

    def __init__(self, plan: SearchPlan, reservation: Reservation, occurrence: int, prefer: Preference) -> None:
        self._plan = plan
        self._reservation = reservation
        self._occurrence = occurrence
        self._stages = reservation.definition.stages
        self._order = reservation.definition.order
        self._prefer = prefer
        self._late = prefer == "latest"
        self._made: list[Booking] = []
        self._on_plan = 0

    def arrange(self, arrival: float, deadline: float) -> list[Booking] | None:
        arrival = max(arrival, self._plan.now)
        numbers = list(range(len(self._stages)))[:: -1 if self._late else 1]
        ways = [self._spread] * (self._prefer == "spread" and self._order != "no_gap") + [self._greedy]
        turns = [[number] for number in numbers] if self._order == "any" else [numbers]
        # A stage of small chunks may have taken the only node that a later one fits on.
        largest_first = sorted(
            numbers, key=lambda n: -max(c.needs.get("ncpus", 0) for c in self._stages[n].gang.chunks)
        )
        turns += [largest_first] * (self._order == "all" and largest_first != numbers)
        for way in ways:
            for chosen in turns:
                if bookings := self._sliding(way, chosen, arrival, deadline):
                    return sorted(bookings, key=lambda booking: booking.start)
        return None

    def _sliding(
        self, way: Callable[[int, float, float], bool], numbers: list[int], arrival: float, deadline: float
    ) -> list[Booking] | None:
        """Where there may be no gap and one appears, everything starts again, moved on by the gap."""
        for _ in range(_MOST_SLIDES):
            fitted = self._in_turn(way, numbers, arrival, deadline)
            bookings = self._take_back()
            if not fitted or self._order != "no_gap" or not (gap := _first_gap(bookings)):
                return bookings if fitted else None
            if self._late:
                deadline = max(booking.end for booking in bookings) - gap
            else:
                arrival = min(booking.start for booking in bookings) + gap
        return None

    def _in_turn(
        self, way: Callable[[int, float, float], bool], numbers: list[int], arrival: float, deadline: float
    ) -> bool:
        ordered = self._order in ("ordered", "no_gap")
        for position, number in enumerate(numbers):
            shared = ordered and way == self._spread
            if not way(
                number, arrival, self._own_deadline(numbers[position:], arrival, deadline) if shared else deadline
            ):
                return False
            if ordered and self._late:
                deadline = min(booking.start for booking in self._made)
            elif ordered:
                arrival = max(booking.end for booking in self._made)
        return True

    def _own_deadline(self, numbers: list[int], arrival: float, deadline: float) -> float:
        """The first of these stages gets its duration, and a part of the slack by its part of the work."""
        stages = [self._stages[number] for number in numbers]
        work = [self._plan.state.shares.dominant(stage.gang.usage) * stage.gangs * stage.duration for stage in stages]
        slack = deadline - arrival - sum(stage.duration for stage in stages)
        return min(arrival + stages[0].duration + round(slack * work[0] / (sum(work) or 1)), deadline)

    def _greedy(self, number: int, arrival: float, deadline: float) -> bool:
        stage = self._stages[number]
        left, first, last = stage.gangs, arrival, deadline - stage.duration
        while left and (booking := self._wave(number, left, first, last)):
            left -= booking.gangs
            first, last = (first, booking.start) if self._late else (booking.start, last)
        return not left

    def _spread(self, number: int, arrival: float, deadline: float) -> bool:
        """Cuts the window into slots, and keeps adding to the one with the least load."""
        stage, step = self._stages[number], self._plan.rules.step
        first = math.ceil(arrival / step) * step
        starts = range(first, int(deadline) - stage.duration + 1, stage.duration)
        starts = starts[:: -(-len(starts) // _MOST_SLOTS) or 1]
        slots = sorted((self._load(start, stage.duration), start) for start in starts)
        left = stage.gangs
        while left and slots:
            start = heapq.heappop(slots)[1]
            if booking := self._wave(number, min(left, max(1, stage.gangs // len(starts) // 10)), start, start):
                left -= booking.gangs
                heapq.heappush(slots, (self._load(start, stage.duration), start))
        return not left

    def _load(self, start: float, duration: int) -> float:
        self._put_on_plan()
        steps = self._plan.steps(plan_track(self._reservation.definition.queue))
        dominant = self._plan.state.shares.dominant
        pieces = steps.pieces(start, start + duration)
        return sum(
            (b - a) * dominant({name: column[at] for name, column in steps.loads.items()}) for a, b, at in pieces
        )

    def _wave(self, number: int, most: int, first: float, last: float) -> Booking | None:
        if len(self._made) >= limits.WAVES:
            return None
        self._put_on_plan()
        window = Window(first, last, self._stages[number].duration, self._late, self._plan.rules.step)
        booking = self._plan.wave(self._reservation, number, most, window, self._occurrence)
        self._made += [booking] if booking else []
        return booking

    def _put_on_plan(self) -> None:
        """Put off until it matters, so that the usual single gang copies no timeline."""
        self._plan.book(self._reservation, self._made[self._on_plan :])
        self._on_plan = len(self._made)

    def _take_back(self) -> list[Booking]:
        self._plan.book(self._reservation, self._made[: self._on_plan], -1)
        made, self._made, self._on_plan = self._made, [], 0
        return made


def _first_gap(bookings: list[Booking]) -> int:
    reached = math.inf
    for booking in sorted(bookings, key=lambda booking: booking.start):
        if booking.start > reached:
            return int(booking.start - reached)
        reached = booking.end if math.isinf(reached) else max(reached, booking.end)
    return 0
