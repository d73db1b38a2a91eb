"""A set of array indices, held as ranges. Its work follows the number of ranges, and never the number of members.

Ranges with steps may interleave, as the odd and the even numbers do. Those whose spans overlap form a group. The groups
ascend and do not overlap, and no index is in two ranges.
"""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from operator import attrgetter

from batchbus.refusal import Code, Refused

Group = list[range]  # By their starts. Copies of a set share their groups, so none is ever changed.
_START = attrgetter("start")
_BEYOND = 1 << 32


class Effort:
    """How many ranges the work for one request may look at or make. Many unlike steps can cut a set to dust."""

    def __init__(self, ranges: float = math.inf) -> None:
        self._left = ranges

    def allow(self, ranges: int) -> None:
        self._left += ranges

    def spend(self, ranges: int) -> None:
        self._left -= ranges
        if self._left < 0:
            cause = "the array's ranges overlap in too many ways"
            raise Refused(Code.TOO_LARGE, cause, "name fewer at a time, or ranges with fewer different steps")


_UNLIMITED = Effort()


class IndexSet:
    __slots__ = ("_count", "_groups")

    def __init__(self, ranges: Iterable[range] = ()) -> None:
        """Of ranges that share no index. `union` takes any."""
        self._groups = _grouped(ranges)
        self._count = sum(map(len, chain(*self._groups)))

    @classmethod
    def union(cls, ranges: Iterable[range], effort: Effort = _UNLIMITED) -> "IndexSet":
        ranges = sorted(filter(None, ranges), key=_START)
        if all(before[-1] < after.start for before, after in pairwise(ranges)):
            return cls(ranges)
        united = cls()
        # The largest stay whole, and the others add only what is missing.
        for part in sorted(ranges, key=len, reverse=True):
            united._include(part, effort)
        return united

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return self.after(-1)

    def __contains__(self, index: int) -> bool:
        position = self._position(index)
        return position >= 0 and any(index in part for part in self._groups[position])

    @property
    def ranges(self) -> list[range]:
        return list(chain(*self._groups))

    def copy(self) -> "IndexSet":
        twin = IndexSet()
        twin._groups, twin._count = self._groups.copy(), self._count
        return twin

    def first(self) -> int:
        return self._groups[0][0].start

    def last(self) -> int:
        return max(part[-1] for part in self._groups[-1])

    def after(self, index: int) -> Iterator[int]:
        for group in self._groups[max(self._position(index), 0) :]:
            yield from heapq.merge(*_clipped(group, index + 1, _BEYOND))

    def among(self, ranges: Iterable[range], effort: Effort = _UNLIMITED) -> "IndexSet":
        """Those of its indices that are in any of the ranges."""
        found = []
        for other in IndexSet.union(ranges, effort).ranges:
            for group in self._groups[self._touched_by(other)]:
                effort.spend(len(group))
                found += [_common(part, other) for part in group]
        return IndexSet(found)

    def remove(self, index: int) -> None:
        """Of one that it has. The first is what every start of a member takes, so that has a short way."""
        if index != self.first():
            self.discard([range(index, index + 1)])
            return
        lowest, *group = self._groups[0]
        if len(lowest) > 1:
            insort(group, lowest[1:], key=_START)
        self._groups[:1] = [group] if group else []
        self._count -= 1

    def put_back(self, index: int) -> None:
        self._include(range(index, index + 1), _UNLIMITED)

    def discard(self, ranges: Iterable[range], effort: Effort = _UNLIMITED) -> None:
        for other in filter(None, ranges):
            touched = self._touched_by(other)
            groups: list[Group] = []
            for group in self._groups[touched]:
                effort.spend(len(group))
                shared = sum(len(_common(part, other)) for part in group)
                if shared:
                    before, inside, after = _cut_around(group, other)
                    left = _without(inside, other, effort)
                    groups += _grouped([*before, *left, *after])
                    self._count -= shared
                else:
                    groups.append(group)
            self._groups[touched] = groups

    def _include(self, new: range, effort: Effort) -> None:
        touched = self._touched_by(new)
        ranges: list[range] = []
        reached = new.start  # All of the new range below this is accounted for.
        for group in self._groups[touched]:
            effort.spend(len(group))
            end = max(part[-1] for part in group) + 1
            missing = _clipped([new], reached, end)
            for part in group:
                missing = _without(missing, part, effort)
            # Cut, so that a group stays as small as the number of steps that meet in one place.
            ranges += chain(*_cut_around(group, new), missing) if missing else group
            self._count += sum(map(len, missing))
            reached = max(reached, end)
        rest = _clipped([new], reached, _BEYOND)
        self._count += sum(map(len, rest))
        self._groups[touched] = _grouped([*ranges, *rest])

    def _position(self, index: int) -> int:
        """Of the last group that starts at or before the index."""
        return bisect_right(self._groups, index, key=lambda group: group[0].start) - 1

    def _touched_by(self, other: range) -> slice:
        return slice(max(self._position(other.start), 0), self._position(other[-1]) + 1)


def _grouped(ranges: Iterable[range]) -> list[Group]:
    groups: list[Group] = []
    reached = -1
    for part in sorted(filter(None, ranges), key=_START):
        if part.start <= reached:
            groups[-1].append(part)
        elif groups and len(groups[-1]) == 1 and _continues(groups[-1][0], part):
            before = groups[-1][0]
            groups[-1][0] = range(before.start, part[-1] + 1, part.start - before[-1])
        else:
            groups.append([part])
        reached = max(reached, part[-1])
    return groups


def _continues(before: range, after: range) -> bool:
    steps = {part.step for part in (before, after) if len(part) > 1} or {1}
    return steps == {after.start - before[-1]}


def _clipped(ranges: list[range], start: int, stop: int) -> list[range]:
    parts = (part[bisect_left(part, start) : bisect_left(part, stop)] for part in ranges)
    return [part for part in parts if part]


def _cut_around(group: Group, other: range) -> tuple[list[range], list[range], list[range]]:
    """What lies before the other range's span, in it, and after it."""
    start, stop = other.start, other[-1] + 1
    return _clipped(group, 0, start), _clipped(group, start, stop), _clipped(group, stop, _BEYOND)


def _common(one: range, other: range) -> range:
    """By the Chinese remainder theorem."""
    divisor = math.gcd(one.step, other.step)
    distance, rest = divmod(other.start - one.start, divisor)
    if rest:
        return range(0)
    modulus = other.step // divisor
    meeting = one.start + one.step * (distance * pow(one.step // divisor, -1, modulus) % modulus)
    step, lowest = one.step * modulus, max(one.start, other.start)
    found = range(lowest + (meeting - lowest) % step, min(one[-1], other[-1]) + 1, step)
    # The step of a lone index means nothing, and may be too large to store.
    return found if len(found) > 1 else range(found.start, found.start + len(found))


def _without(ranges: list[range], other: range, effort: Effort) -> list[range]:
    left = []
    for part in ranges:
        effort.spend(1)
        gone = _common(part, other)
        if not gone:
            left.append(part)
            continue
        first, last = part.index(gone[0]), part.index(gone[-1])
        every = gone.step // part.step  # It loses one in this many.
        # What lies between the lost ones is either a range for each gap, or one for each place within a gap.
        effort.spend(min(len(gone), every))
        if len(gone) <= every:
            between = [part[at + 1 : at + every] for at in range(first, last, every)]
        else:
            between = [part[first + offset : last : every] for offset in range(1, every)]
        left += filter(None, (part[:first], *between, part[last + 1 :]))
    return left
