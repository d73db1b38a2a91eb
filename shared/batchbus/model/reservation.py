"""A reservation: what was asked for, and the nodes and times that it was given."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from batchbus.model.job import Origin
from batchbus.model.request import Request, Slot

Order = Literal["all", "any", "ordered", "no_gap"]
Preference = Literal["earliest", "latest", "spread"]
Ending = Literal["finished", "deleted", "given_up"]
# A timeline of the calendar: a node's name, or POOL, or a plan's or a user's total.
Track = str | tuple[str, ...]
POOL: Track = ("pool",)


class Stage(Struct, frozen=True):
    """`gangs` copies of a request, each held whole for one unbroken `duration`. They may run together or in waves."""

    gang: Request
    gangs: int
    duration: int


class Definition(Struct, frozen=True, omit_defaults=True):
    name: str
    queue: str  # The reservable queue whose plan it is in.
    windows: list[tuple[int, int]]  # The arrival and deadline of each occurrence.
    users: list[str]
    stages: list[Stage] = []
    order: Order = "all"
    prefer: Preference = "earliest"
    recurrence: str = ""
    timezone: str = ""
    maintenance: list[str] | None = None  # Whole nodes for each whole window. Empty means all.


class Booking(Struct, frozen=True, omit_defaults=True):
    """Some gangs of one stage, from `start` to `end`. `amounts` is what that holds of each node."""

    start: int
    end: int
    amounts: dict[str, dict[str, int]]
    slots: list[Slot] = []
    occurrence: int = 0
    stage: int = 0
    gangs: int = 1
    pooled: dict[str, int] = {}


class Denial(Struct, frozen=True):
    cause: str
    earliest: int | None = None  # A start that would work.


class Reservation(Struct, frozen=True):
    """A lower number is senior."""

    id: int
    origin: Origin
    definition: Definition
    bookings: list[Booking]
    history: list[tuple[float, str]] = []
    ending: Ending | None = None

    def tracks(self, booking: Booking) -> Iterator[tuple[Track, Mapping[str, int]]]:
        """What the booking adds to each timeline."""
        yield from booking.amounts.items()
        if self.definition.maintenance is None:
            total: Counter[str] = Counter()
            for amounts in booking.amounts.values():
                total.update(amounts)
            yield plan_track(self.definition.queue), total
            yield user_track(self.definition.queue, self.origin.user), total
        if booking.pooled:
            yield POOL, booking.pooled

    def held_at(self, moment: float) -> dict[Track, Counter[str]]:
        """Of each node, and of the POOL."""
        held: dict[Track, Counter[str]] = {}
        for booking in self.bookings:
            if booking.start <= moment < booking.end:
                for track, amounts in (*booking.amounts.items(), (POOL, booking.pooled)):
                    held.setdefault(track, Counter()).update(amounts)
        return held

    def next_start(self, now: float) -> int | None:
        return min((booking.start for booking in self.bookings if booking.start > now), default=None)

    def next_change(self, now: float) -> int | None:
        return min((time for b in self.bookings for time in (b.start, b.end) if time > now), default=None)


def plan_track(queue: str) -> Track:
    return "plan", queue


def user_track(queue: str, user: str) -> Track:
    return "user", queue, user
