"""What the negotiator and a node's keeper tell each other. Any message may be lost, repeated or delayed."""

from typing import Annotated

from msgspec import Meta, Struct, field

from batchbus.messages.job_batch import Bundle
from batchbus.messages.lineage import Mark
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import Count, Origin, Outcome, Remark, Seconds
from batchbus.model.request import Slot

HEARTBEAT_SECONDS = 3.0
SILENCE_SECONDS = 15.0


class Attempt(Struct, frozen=True, array_like=True, gc=False):
    job: int
    index: int
    number: int


class RunLimits(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that can change while an attempt runs. The highest version counts."""

    version: int = 0
    walltime: int | None = None
    stop: bool = False
    signals: tuple[int, ...] = ()
    # For these, 0 is no limit.
    cput: int = 0
    mem: int = 0
    pmem: int = 0


class Launch(Struct, frozen=True, array_like=True, gc=False):
    attempt: Attempt
    origin: Origin
    slots: list[Slot]
    terms: RunLimits
    rerun: bool = False


class Orders(Struct, frozen=True):
    """A keeper ignores orders for another incarnation or store, and those older than any that it has had."""

    incarnation: str
    position: int  # In DECIDED.
    server: str
    gpus: int = 0  # That the node has.
    scripts: NodeScripts = NodeScripts()
    launches: list[Launch] = []
    bundle: Bundle = field(default_factory=Bundle)  # An entry for each launch.
    terms: list[tuple[Attempt, RunLimits]] = []
    forget: list[Attempt] = []
    store: str = ""
    # To a keeper that serves another store: it is to end and forget all attempts but these, and then join ours.
    keep: list[tuple[Attempt, RunLimits]] | None = None
    term: str = ""  # The negotiator's.


class AttemptStatus(Struct, frozen=True, array_like=True, gc=False):
    """A live attempt, with what it has used so far."""

    attempt: Attempt
    version: Count
    session: Count = 0
    cput: Seconds = 0.0
    mem: Count = 0


class Report(Struct, frozen=True, omit_defaults=True):
    """New results. A heartbeat also has `declared`, and lists every result and every live attempt."""

    incarnation: Remark
    results: list[tuple[Attempt, Outcome]] = []
    holding: list[AttemptStatus] = []
    declared: Annotated[dict[Remark, Remark], Meta(max_length=200)] | None = None
    scripts: NodeScripts | None = None  # Those that it follows.
    health: Remark | None = None  # Why its health check fails. None until that is known.
    cgroups: bool = False
    leaving: bool = False
    replaces: Remark = ""  # The other incarnation that orders last named. To have seen those, this must be the later.
    sent: Seconds = 0.0  # Of a heartbeat or a farewell, on the node's monotonic clock.
    store: Remark = ""  # The one that it serves, in a heartbeat. Empty until its first orders.
    seen: Mark | None = None  # In a heartbeat: of the latest orders that it acted on.
    clock: Seconds = 0.0  # In a heartbeat: the node's time of day.
