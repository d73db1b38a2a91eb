"""A set of array indices, held as ranges so that a million members cost no more than one."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, pairwise
from operator import attrgetter

_START = attrgetter("start")
# Each removal shifts the list of ranges, so more than this many are made in one sweep.
_FEW = 2000


def _runs(ordered: Iterable[int]) -> list[range]:
    """Ascending indices as few ranges."""
    runs: list[range] = []
    for index in ordered:
        if runs and (len(last := runs[-1]) == 1 or index - last[-1] == last.step):
            runs[-1] = range(last.start, index + 1, index - last[-1])
        else:
            runs.append(range(index, index + 1))
    return runs


class Indices:
    """`ranges` ascend, and no two of them span the same number."""

    __slots__ = ("_count", "ranges")

    def __init__(self, ranges: Iterable[range]) -> None:
        self.ranges = sorted(filter(None, ranges), key=_START)
        if any(before[-1] >= after.start for before, after in pairwise(self.ranges)):
            self.ranges = _runs(sorted(set(chain(*self.ranges))))
        self._count = sum(map(len, self.ranges))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return chain(*self.ranges)

    def __contains__(self, index: int) -> bool:
        position = self._position(index)
        return position >= 0 and index in self.ranges[position]

    def first(self) -> int:
        return self.ranges[0].start

    def after(self, index: int) -> Iterator[int]:
        for part in self.ranges[max(self._position(index), 0) :]:
            yield from part[max(0, (index - part.start) // part.step + 1) :]

    def remove(self, index: int) -> None:
        position = self._position(index)
        part = self.ranges[position]
        offset = part.index(index)
        self.ranges[position : position + 1] = filter(None, (part[:offset], part[offset + 1 :]))
        self._count -= 1

    def discard(self, others: "Indices") -> None:
        if len(others) <= _FEW:
            for index in filter(self.__contains__, others):
                self.remove(index)
        else:
            self.ranges = _runs(filterfalse(set(others).__contains__, self))
            self._count = sum(map(len, self.ranges))

    def put_back(self, index: int) -> None:
        """Undoes `remove`."""
        self.ranges.insert(self._position(index) + 1, range(index, index + 1))
        self._count += 1

    def _position(self, index: int) -> int:
        return bisect_right(self.ranges, index, key=_START) - 1
