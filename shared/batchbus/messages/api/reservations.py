"""Requests about reservations."""

from msgspec import Struct

from batchbus.messages.api.base import Cursor, Happening, Ids, Key, Message, Problem, Text
from batchbus.model.reservation import Order, Preference


class StageRequest(Message):
    """`resources` is one gang, as for qsub -l. `count` is all the chunks wanted, by default those of one gang."""

    duration: str | int
    resources: dict[str, str | int | float | bool] = {}
    count: int | None = None


class Reserve(Message):
    """Times are Unix times. With no `deadline` it starts at `arrival` exactly, or with neither as soon as it can."""

    stages: list[StageRequest]
    arrival: int | None = None
    deadline: int | None = None
    order: Order = "all"
    prefer: Preference = "earliest"
    recurrence: Text = ""
    timezone: Text = "UTC"
    name: Text = ""
    users: Ids = []
    queue: Text = ""
    maintenance: list[str] | None = None
    id: Text = ""  # Of the reservation that it replaces.
    dry_run: bool = False
    host: Text = ""
    key: Key = ""


class BookingView(Struct):
    start: int
    end: int
    nodes: dict[str, dict[str, str | int]]


class Reserved(Struct):
    """If it is not granted, `cause` says why, and `earliest` is a start that would work."""

    id: str
    granted: bool
    bookings: list[BookingView] = []
    notes: list[str] = []
    cause: str = ""
    earliest: int | None = None


class Unreserve(Message):
    ids: Ids
    key: Key = ""


class ReservationQuery(Message):
    ids: Ids | None = None
    finished: bool = False
    after: Cursor | None = None


class ReservationView(Struct):
    id: str
    name: str
    owner: str
    host: str
    state: str
    start: int
    end: int
    users: list[str]
    resource_list: dict[str, str | int]
    occurrence: int
    occurrences: int
    recurrence: str
    timezone: str
    bookings: list[BookingView]
    history: list[Happening]


class ReservationPage(Struct):
    server: str
    reservations: list[ReservationView]
    refusals: list[Problem]
    next: Cursor | None
