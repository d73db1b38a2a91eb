"""What a job asks of the cluster, in typed values."""

from collections import Counter
from functools import cached_property
from typing import Literal

from msgspec import Struct

from batchbus.values import Value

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


class Request(Struct, frozen=True, omit_defaults=True, dict=True, weakref=True):
    """Equal requests are one object in a service, so jobs that share one can be told by identity."""

    queue: str
    chunks: list[Chunk]
    place: Place = Place()
    resources: dict[str, Value] = {}  # Job-wide, with select and place as text.
    pooled: dict[str, int] = {}  # Job-wide, and used up from the site's pool.
    asked: dict[str, str] = {}  # What the user wrote. An alter or a move starts again from this.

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
    def walltime(self) -> int | None:
        """The time that the job is given. Nothing is booked ahead, so one that can shrink to fit gets its longest."""
        limit = self.resources.get("walltime", self.resources.get("max_walltime"))
        return limit if isinstance(limit, int) else None
