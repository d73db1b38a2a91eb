"""What the negotiator and a node's keeper tell each other. Any message may be lost, repeated or delayed."""

from typing import Annotated

from msgspec import Meta, Struct, field

from batchbus.messages.job_batch import Bundle
from batchbus.messages.lineage import Mark
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import Count, Origin, Outcome, Remark, Seconds, Spec
from batchbus.model.life_cycle import Phase
from batchbus.model.request import Slot

HEARTBEAT_SECONDS = 3.0
SILENCE_SECONDS = 15.0


class Attempt(Struct, frozen=True, array_like=True, gc=False):
    job: int
    index: int
    number: int


class RunLimits(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that can change while a part lives. The highest version counts."""

    version: int = 0
    walltime: int | None = None
    stop: bool = False
    signals: tuple[int, ...] = ()
    # For these, 0 is no limit. `mem` is this part's own.
    cput: int = 0
    mem: int = 0
    pmem: int = 0
    wait: bool = False  # Some part is not ready, so the script is not to start yet and walltime does not count.
    kill: bool = False  # The stop has no grace.
    again: bool = False  # The job will be queued again after the stop, so its output is not delivered.


class Launch(Struct, frozen=True, array_like=True, gc=False):
    """An attempt's part on this node. The script runs on the node of the first slot. The others wait for a stop."""

    attempt: Attempt
    origin: Origin
    slots: list[Slot]  # Of the whole attempt.
    terms: RunLimits
    rerun: bool = False
    # A journal that is gone may have had it, on this boot. It is never started: what is left of it is watched.
    adopt: bool = False


class Delivery(Struct, frozen=True):
    """A job has ended with no keeper to give its output files their names. Any node may do that."""

    attempt: Attempt
    origin: Origin
    spec: Spec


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
    node: str = ""
    cpus: int = 0  # That the node has.
    # Even in orders that it ignores, a keeper answers this at once with a heartbeat, which then cannot be late.
    challenge: str = ""
    deliveries: list[Delivery] = []


class AttemptStatus(Struct, frozen=True, array_like=True, gc=False):
    """A live part, with what it has used so far."""

    attempt: Attempt
    version: Count
    session: Count = 0  # Of the script, once that has started.
    cput: Seconds = 0.0
    mem: Count = 0
    phase: Phase = Phase.RUNNING  # A part is running once it is ready, though the script may still wait.
    cpus: tuple[Count, ...] = ()  # By index. The keeper picks these and the GPUs, as only it knows what is really free.
    gpus: tuple[Count, ...] = ()
    idle: Seconds = 0.0  # For how long it has had no process.
    ending: Outcome | None = None  # In clean-up: the result that it is going to give.


class Report(Struct, frozen=True, omit_defaults=True):
    """New results, each of a part that is empty and cleaned up, and parts whose move should not wait for a heartbeat.

    A heartbeat also has `declared`, and lists every result and every live part.
    """

    incarnation: Remark
    results: list[tuple[Attempt, Outcome]] = []
    holding: list[AttemptStatus] = []
    declared: Annotated[dict[Remark, Remark], Meta(max_length=200)] | None = None
    scripts: NodeScripts | None = None  # Those that it follows.
    # Why it can take no jobs for now, such as a failed health check or a full disk. None until that is known.
    health: Remark | None = None
    cgroups: bool = False
    leaving: bool = False
    answer: Remark = ""  # In a heartbeat: the last challenge that it had.
    sent: Seconds = 0.0  # Of a heartbeat or a farewell, on the node's monotonic clock.
    store: Remark = ""  # The one that it serves, in a heartbeat. Empty until its first orders.
    seen: Mark | None = None  # In a heartbeat: of the latest orders that it acted on.
    clock: Seconds = 0.0  # In a heartbeat: the node's time of day.
    format: Count = 1  # In a heartbeat: the newest that both its agent and its keeper can read.
