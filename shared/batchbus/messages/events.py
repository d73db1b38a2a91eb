"""What the streams hold: commands on ADMITTED and PLANNED, and decisions on DECIDED."""

import secrets
from typing import Literal

from msgspec import Struct, field, msgpack

from batchbus.ids import WHOLE, format_id
from batchbus.messages.api.base import Problem
from batchbus.messages.job_batch import Bundle
from batchbus.model.catalog import Catalog
from batchbus.model.job import Origin, Outcome, Spec, Stop, SystemHold, TopJob
from batchbus.model.life_cycle import Phase
from batchbus.model.node import FailingStarts, Node
from batchbus.model.request import Request, Slot
from batchbus.model.reservation import Booking, Definition, Denial, Ending
from batchbus.model.setback import Retry, Setback
from batchbus.units import Value

Ranges = list[tuple[int, int, int]]
Action = Literal["delete", "hold", "release", "signal", "rerun"]


class Event(Struct, tag=True, omit_defaults=True, gc=False):
    pass


class Submitted(Event):
    """Jobs numbered from `first`. It goes down all three streams."""

    origin: Origin
    first: int
    bundle: Bundle
    catalog: int  # The version that they were admitted under.

    def log_line(self, event: str, server: str) -> dict[str, object]:
        job = format_id(self.first, server, array=bool(self.bundle.entries[0].spec.array))
        return {"event": event, "job": job, "jobs": len(self.bundle.entries), "user": self.origin.user}


class Alter(Event):
    """A job admitted afresh. It holds only if the job is still at `revision`."""

    origin: Origin
    job: int
    revision: int
    spec: Spec
    request: Request
    catalog: int


class Target(Struct, frozen=True, omit_defaults=True):
    job: int
    members: Ranges | None = None


class Control(Event):
    origin: Origin
    action: Action
    targets: list[Target]
    force: bool = False
    holds: str = ""
    signal: int = 0


class MarkNodes(Event):
    origin: Origin
    nodes: list[str]
    offline: bool | None = None
    comment: str | None = None
    remove: bool = False


class ApplySite(Event):
    origin: Origin
    catalog: Catalog


class Reserve(Event):
    """A new reservation, or with a number an update."""

    origin: Origin
    definition: Definition
    reservation: int = 0


class Proposal(Event):
    """The planner's answer to the ProposalWanted with that origin and `tries`: bookings, or a denial."""

    origin: Origin
    tries: int
    definition: Definition  # Normalised.
    bookings: list[Booking] = []
    denial: Denial | None = None


class Unreserve(Event):
    origin: Origin
    reservations: list[int]


class Rebooked(Event):
    """The plan was repaired."""

    reservation: int
    bookings: list[Booking]
    why: str


class Repair(Event):
    """The planner's own command, worked out from the plan at `version`."""

    origin: Origin
    version: int
    changes: list[Rebooked]


class Failed(Event):
    """In place of a command that met a fault. A submit was acknowledged, so its jobs are kept, and held."""

    origin: Origin
    why: str
    submitted: Submitted | None = None
    emptied: bool = False  # Even to keep its jobs raised, so they have only their names, and are ended.

    @classmethod
    def of(cls, command: "Command", why: str) -> "Failed":
        return cls(command.origin, why, command if isinstance(command, Submitted) else None)


Command = Submitted | Alter | Control | MarkNodes | ApplySite | Reserve | Proposal | Unreserve | Repair | Failed


class Restored(Struct, frozen=True):
    """Numbers below these may have been given out by the store that this one was restored from."""

    time: float
    next_job: int
    next_reservation: int
    hold: bool


class Founded(Event):
    """The store is new, or restored. Its own name keeps its ids and positions apart from those that nodes remember."""

    store: str = field(default_factory=lambda: secrets.token_hex(8))
    restored: Restored | None = None


class Elected(Event):
    """A negotiator took over. No node is up until it has heard from it."""

    term: str = ""
    after: int = 0  # The position of DECIDED at which the last term ended.


class FormatRaised(Event):
    """Every replica and node can read this format, and from here on all is written in it."""

    format: int


class LossFound(Event):
    """Someone has seen more of DECIDED than it has. Nothing more is decided until the store is restored."""

    evidence: str


class Verdict(Event):
    origin: Origin
    refusals: list[Problem] = []
    reservation: int = 0  # As in PBS, one that is denied has a number too.
    denial: Denial | None = None


class ProposalWanted(Event):
    """The planner is to search for the request's place. `tries` is how many of its proposals were turned back."""

    request: Reserve
    reservation: int
    tries: int = 0


class Booked(Event):
    reservation: int
    origin: Origin
    definition: Definition
    bookings: list[Booking]


class Unbooked(Event):
    reservation: int
    ending: Ending
    why: str


class CatalogChanged(Event):
    catalog: Catalog
    by: str


class NodeUp(Event):
    node: str
    incarnation: str
    declared: dict[str, str]
    resources: dict[str, Value]
    fault: str = ""
    health: str = ""
    cgroups: bool = False
    format: int = 1

    @classmethod
    def of(cls, node: Node) -> "NodeUp":
        told = node.declared, node.resources, node.fault, node.health, node.cgroups, node.format
        return cls(node.name, node.incarnation, *told)


class StartsJudged(Event):
    """A node whose starts fail is paused, put on trial, or with None trusted again."""

    node: str
    failing: FailingStarts | None


class NodeDown(Event):
    node: str


class NodeRemoved(Event):
    node: str


class NodeMarked(Event):
    node: str
    offline: bool
    comment: str


class Altered(Event):
    job: int
    spec: Spec
    request: Request
    by: str
    index: int = WHOLE


class Held(Event):
    job: int
    holds: str
    by: str
    why: SystemHold | None = None


class Started(Event):
    job: int
    slots: list[Slot]
    index: int = WHOLE
    walltime: int | None = None
    setup: bool = False  # It has several nodes or a prologue, so its keepers will say when their parts are ready.


class PartMoved(Event):
    """To any phase but the last. With CLEANUP, the script's part has its result."""

    job: int
    node: str
    phase: Phase
    index: int = WHOLE
    result: Outcome | None = None


class PartOrphaned(Event):
    job: int
    node: str
    index: int = WHOLE


class PartEnded(Event):
    """The node is free of it. An attempt on one node needs no such event: its own end says it all."""

    job: int
    node: str
    outcome: Outcome
    index: int = WHOLE
    setback: Setback | None = None
    again: bool = False  # The setback will have the job queued again.


class TopJobChanged(Event, tag="HoldMoved"):
    top_job: TopJob | None = field(name="hold")


class Stopping(Event):
    job: int
    stop: Stop
    index: int = WHOLE


class Signalled(Event):
    job: int
    signal: int
    by: str
    index: int = WHOLE


class Requeued(Event):
    job: int
    index: int = WHOLE
    why: str = ""  # Only in format 1, in place of `retry` and `counts`.
    ran: bool = True
    retry: Retry | None = None  # None if it was asked for.
    counts: bool = False  # Towards the most attempts that nodes may cost it.
    used: Outcome | None = None


class Ended(Event):
    job: int
    outcome: Outcome
    index: int = WHOLE
    awaited: tuple[str, ...] = ()  # The silent nodes that may yet tell an unknown result.


class ResultCame(Event):
    """All the nodes that an ended job awaited have answered, or never will. The outcome may still be unknown."""

    job: int
    outcome: Outcome
    index: int = WHOLE


class Dropped(Event):
    """Members of an array end without a start: those named that still wait, or all that do."""

    job: int
    outcome: Outcome
    members: Ranges | None = None


NodeChange = NodeUp | NodeDown | NodeMarked | NodeRemoved | StartsJudged
Decision = (
    Submitted
    | Founded
    | Elected
    | FormatRaised
    | LossFound
    | Verdict
    | ProposalWanted
    | Booked
    | Rebooked
    | Unbooked
    | CatalogChanged
    | NodeChange
    | Altered
    | Held
    | Started
    | PartMoved
    | PartOrphaned
    | PartEnded
    | ResultCame
    | TopJobChanged
    | Stopping
    | Signalled
    | Requeued
    | Ended
    | Dropped
)
_COMMANDS: msgpack.Decoder[Command] = msgpack.Decoder(Command)
_DECISIONS: msgpack.Decoder[list[Decision]] = msgpack.Decoder(list[Decision])


def check_storable_command(command: Command) -> None:
    """What cannot be written would stop its writer, and what cannot be read back would stop every reader for good."""
    _COMMANDS.decode(msgpack.encode(command))


def check_storable_decisions(decisions: list[Decision]) -> None:
    _DECISIONS.decode(msgpack.encode(decisions))
