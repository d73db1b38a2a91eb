"""A node's cpus or its GPUs, set aside by index."""

from collections.abc import Iterable
from itertools import filterfalse, islice


class Indices:
    def __init__(self) -> None:
        self.count = 0  # That the node has. It may be lowered under running parts.
        self._taken: set[int] = set()

    def has_room_for(self, wanted: int) -> bool:
        return wanted == 0 or len(self._taken) + wanted <= self.count

    def take(self, wanted: int) -> tuple[int, ...]:
        """The lowest that are free, and fewer than wanted if there are no more."""
        free = filterfalse(self._taken.__contains__, range(self.count))
        chosen = tuple(islice(free, wanted))
        self._taken.update(chosen)
        return chosen

    def hold(self, indices: Iterable[int]) -> None:
        self._taken.update(indices)

    def release(self, indices: Iterable[int]) -> None:
        self._taken.difference_update(indices)
