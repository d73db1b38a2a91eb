"""What a job asks of the cluster, in typed values."""

import math
from collections import Counter
from functools import cached_property
from typing import Literal

from msgspec import Struct

from batchbus.ids import reservation_in
from batchbus.units import Value

# These shape the job's processes. They say nothing about the nodes that it needs.
LAYOUT = ("mpiprocs", "ompthreads")


class Chunk(Struct, frozen=True, omit_defaults=True):
    """`count` equal pieces of a job, each of which sits whole on one node."""

    count: int = 1
    needs: dict[str, int] = {}  # Used up on the node.
    wants: dict[str, Value] = {}  # Matched against the node.
    avoids: dict[str, list[str]] = {}
    layout: dict[str, int] = {}

    @property
    def values(self) -> dict[str, Value]:
        return {**self.needs, **self.layout, **self.wants}


class Place(Struct, frozen=True, omit_defaults=True):
    arrangement: Literal["free", "pack", "scatter", "vscatter"] = "free"
    sharing: Literal["", "shared", "excl", "exclhost"] = ""
    group: str = ""

    @property
    def exclusive(self) -> bool:
        return self.sharing.startswith("excl")

    @property
    def scattered(self) -> bool:
        return self.arrangement.endswith("scatter")


class Slot(Struct, frozen=True, array_like=True, gc=False):
    """`count` of the request's chunk number `chunk`, on one node."""

    node: str
    chunk: int
    count: int


class Request(Struct, frozen=True, omit_defaults=True, dict=True, weakref=True):
    """Equal requests are one object in a service, so jobs that share one can be told by identity."""

    queue: str
    chunks: list[Chunk]
    place: Place = Place()
    resources: dict[str, Value] = {}  # Job-wide, with select and place as text.
    pooled: dict[str, int] = {}  # Job-wide, and used up from the site's pool.
    asked: dict[str, str] = {}  # What the user wrote. An alter or a move starts again from this.
    limits_memory: bool = False  # Memory that only the allocation added is scheduled, and is no limit.
    requirements: str = ""  # A ClassAd expression that each of its nodes must meet.

    def amounts(self, slots: list[Slot]) -> dict[str, dict[str, int]]:
        """What the slots use of each node."""
        amounts: dict[str, dict[str, int]] = {}
        for slot in slots:
            here = amounts.setdefault(slot.node, {})
            for name, amount in self.chunks[slot.chunk].needs.items():
                here[name] = here.get(name, 0) + amount * slot.count
        return amounts

    @cached_property
    def exclusive(self) -> bool:
        return self.place.exclusive

    @cached_property
    def reservation(self) -> int:
        return reservation_in(self.queue)

    @cached_property
    def usage(self) -> dict[str, int]:
        """All that one running job uses up, as quotas count it."""
        usage = Counter(self.pooled | {"jobs": 1})
        for chunk in self.chunks:
            usage.update({name: amount * chunk.count for name, amount in chunk.needs.items()})
        return dict(usage)

    @cached_property
    def totals(self) -> dict[str, Value]:
        """PBS's Resource_List."""
        totals: dict[str, Value] = {name: amount for name, amount in self.usage.items() if name != "jobs"}
        if any("mpiprocs" in chunk.layout for chunk in self.chunks):
            totals["mpiprocs"] = sum(chunk.layout.get("mpiprocs", 0) * chunk.count for chunk in self.chunks)
        totals["nodect"] = sum(chunk.count for chunk in self.chunks)
        return dict(sorted((self.resources | totals).items()))

    @cached_property
    def processes(self) -> int:
        """The lines of its node file."""
        return sum(chunk.count * chunk.layout.get("mpiprocs", 1) for chunk in self.chunks)

    @cached_property
    def all_need_cpus(self) -> bool:
        return all(chunk.needs.get("ncpus") for chunk in self.chunks)

    @cached_property
    def kinds(self) -> list[str]:
        """For each chunk, what is equal for chunks that fit in the same room."""
        return [repr((chunk.needs, chunk.wants, chunk.avoids)) for chunk in self.chunks]

    @cached_property
    def shape(self) -> str:
        """Equal for requests that fit in the same room, however long they run."""
        return repr((self.chunks, self.place, self.pooled, self.requirements))

    @cached_property
    def walltime(self) -> int | None:
        """The longest that the job may run."""
        return self._first_of("walltime", "max_walltime")

    @cached_property
    def least_walltime(self) -> int | None:
        """What the job may be shrunk to, if it may."""
        return None if "walltime" in self.resources else self._first_of("min_walltime")

    @cached_property
    def shortest_walltime(self) -> float:
        shortest = self._first_of("walltime", "min_walltime")
        return math.inf if shortest is None else shortest

    @cached_property
    def expected_walltime(self) -> int | None:
        return self._first_of("soft_walltime", "walltime", "max_walltime")

    @cached_property
    def process_limits(self) -> tuple[int, int]:
        """Its cput and its pmem, where 0 is no limit."""
        return self._first_of("cput") or 0, self._first_of("pmem") or 0

    def _first_of(self, *names: str) -> int | None:
        return next((value for name in names if isinstance(value := self.resources.get(name), int)), None)
