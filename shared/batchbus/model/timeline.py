"""Amounts of resources over time, as a step function. Intervals are half-open."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping

Amounts = Mapping[str, int]


class Timeline:
    """`loads[name][i]` is in use from `times[i]` until the next time. The last step is always empty."""

    __slots__ = ("loads", "times")

    def __init__(self) -> None:
        self.times: list[float] = [-math.inf]
        self.loads: dict[str, list[int]] = {}

    def copy(self) -> "Timeline":
        twin = Timeline()
        twin.times, twin.loads = self.times[:], {name: column[:] for name, column in self.loads.items()}
        return twin

    def add(self, start: float, end: float, amounts: Amounts, sign: int = 1) -> None:
        if start >= end:
            return
        first, last = self._split(start), self._split(end)
        for name, amount in amounts.items():
            if amount:
                column = self.loads.get(name) or self.loads.setdefault(name, [0] * len(self.times))
                change = sign * amount
                column[first:last] = [load + change for load in column[first:last]]
        for position in (last, first) if sign < 0 else ():
            if position and all(column[position] == column[position - 1] for column in self.loads.values()):
                self._delete(slice(position, position + 1))

    def forget_before(self, moment: float) -> None:
        if (position := bisect_right(self.times, moment) - 1) > 1:
            self._delete(slice(1, position))

    def span(self, start: float, end: float) -> tuple[int, int]:
        """The steps that the interval touches."""
        first = bisect_right(self.times, start) - 1
        return first, max(bisect_left(self.times, end), first + 1)

    def room(self, capacity: Amounts, start: float, end: float) -> dict[str, int]:
        """What is free throughout the interval. It is negative where more is promised than there is."""
        first, last = self.span(start, end)
        room = dict(capacity)
        for name, column in self.loads.items():
            room[name] = room.get(name, 0) - max(column[first:last])
        return room

    def count(
        self, capacity: Amounts, needs: Amounts, most: int, start: float, end: float, late: bool
    ) -> tuple[int, float]:
        """How many times `needs` fits throughout the interval, up to `most`.

        Also the nearest start, later or if `late` earlier, at which more could fit.
        """
        first, last = self.span(start, end)
        binding, threshold = None, 0
        for name, need in needs.items():
            if need:
                column, total = self.loads.get(name), capacity.get(name, 0)
                if (count := (total - (max(column[first:last]) if column else 0)) // need) < most:
                    most = max(count, 0)
                    binding, threshold = column, total - (most + 1) * need
        if binding is None or threshold < 0:
            return most, -math.inf if late else math.inf
        position, move = (first, 1) if late else (last - 1, -1)
        while binding[position] <= threshold:
            position += move
        return most, self.times[position] - (end - start) if late else self.times[position + 1]

    def next_change(self, start: float, end: float, late: bool) -> float:
        """The nearest start, later or if `late` earlier, at which a step has left the interval."""
        first, last = self.span(start, end)
        if late:
            return self.times[last - 1] - (end - start)
        return self.times[first + 1] if first + 1 < len(self.times) else math.inf

    def pieces(self, start: float, end: float) -> Iterable[tuple[float, float, int]]:
        """Each step's part of the interval, with its position."""
        first, last = self.span(start, end)
        edges = [start, *self.times[first + 1 : last], end]
        return zip(edges, edges[1:], range(first, last), strict=False)

    def _split(self, moment: float) -> int:
        position = bisect_left(self.times, moment)
        if position == len(self.times) or self.times[position] != moment:
            self.times.insert(position, moment)
            for column in self.loads.values():
                column.insert(position, column[position - 1])
        return position

    def _delete(self, part: slice) -> None:
        del self.times[part]
        for column in self.loads.values():
            del column[part]
