"""The state of an attempt's part on this node. `setup`, `supervision` and `cleanup` take it through its life."""

import math
from enum import Enum, auto

from msgspec import Struct, field

from batchbus.messages.node_protocol import AttemptStatus
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import Outcome
from batchbus.model.life_cycle import Phase, moved
from batchbus_agent.keeper.core import events, limits
from batchbus_agent.keeper.core.health import Health
from batchbus_agent.keeper.core.instructions import Instruction, Note
from batchbus_agent.keeper.core.record import Job, Owner, Record
from batchbus_agent.keeper.core.shutdown import Shutdown

SAMPLE_SECONDS = 0.5
SHUTTING_DOWN = "the node is shutting down"
_KEEPER_KILLED = "its keeper was killed while it ran, so its exit status is not known"


class Step(Enum):
    """What a part is waiting for, within its phase."""

    ROOM = auto()
    LOOK_UP = auto()
    SEARCH = auto()
    PROLOGUE = auto()
    FILES = auto()
    TERMS = auto()  # It is ready. The first part waits for the others, and those for their stop.
    START = auto()
    PROCESSES = auto()
    DOUBT = auto()  # It is empty, and a shutdown may yet turn out to be why.
    EPILOGUE = auto()
    EPILOGUE_RETRY = auto()
    DELIVERY = auto()
    OLD_KEEPER = auto()
    NOTHING = auto()


SETUP_TASKS = (Step.LOOK_UP, Step.SEARCH, Step.FILES, Step.START)
# In these, nothing is under way that another keeper could not take over.
_AT_REST = (Step.ROOM, Step.TERMS, Step.PROCESSES, Step.OLD_KEEPER)


class Context(Struct):
    """What the parts share with their machine."""

    tmpdir: str
    cgroups: bool
    now: float = 0.0
    health: Health = field(default_factory=Health)
    shutdown: Shutdown = field(default_factory=Shutdown)
    instructions: list[Instruction] = []
    announced: "list[Part]" = []  # Their moves are not to wait for a heartbeat.
    ended: "list[Part]" = []


class Part:
    def __init__(self, context: Context, record: Record, job: Job | None = None, name: str = "") -> None:
        self.record = record
        self.job = job
        self.step = Step.ROOM
        self.is_parent = False  # The status of its first process is still to come.
        self.unkillable = False
        self.context = context
        self.name = name  # Of its TMPDIR and its files.
        self.scripts = NodeScripts()  # Those that it began with.
        self.owner: Owner | None = None
        self.since = context.now  # The start of the step.
        self.giving_up = False
        self.hung = False
        self.kill_at = math.inf
        self.killed_at = math.inf  # When it first had SIGKILL.
        self.exit: Outcome | None = None  # Of its first process. The slot is kept until the rest have ended.
        self.exited_at = 0.0
        self.doubt_until = -math.inf
        self.handles_sigterm = False
        self.why_unknown = _KEEPER_KILLED

    @property
    def at_rest(self) -> bool:
        return self.step in _AT_REST and self.exit is None

    def status(self) -> AttemptStatus:
        record = self.record
        return AttemptStatus(
            record.attempt,
            record.terms.version,
            record.session,
            record.cput,
            record.mem,
            Phase.SETUP if record.phase is Phase.WAITING else record.phase,
            record.cpus,
            record.gpus,
            idle=self.context.now - record.started if self.step is Step.TERMS else 0.0,
            ending=record.outcome,
        )

    def waiting_to_start(self) -> tuple[Job, Owner] | None:
        """What a keeper that takes this one's place needs to start it, and the journal does not have."""
        if self.step is Step.TERMS and self.job and self.owner:
            return self.job, self.owner
        return None

    def reason_to_go(self) -> Outcome | None:
        if self.record.terms.stop:
            return Outcome("stopped")
        return limits.walltime_passed(self.record, self.context.now)

    def was_cut_short(self, event: events.ScriptEnded) -> bool:
        """A site's script that a shutdown kills says nothing about the node."""
        return event.signalled and self.context.shutdown.explains(self.since, self.context.now, False)

    def move(self, phase: Phase, sync: bool = False) -> None:
        self.record.phase = moved(self.record.phase, phase)
        self.context.instructions.append(Note(self.record, sync))

    def note(self) -> None:
        self.context.instructions.append(Note(self.record))

    def tell(self, instruction: Instruction) -> None:
        self.context.instructions.append(instruction)

    def enter(self, step: Step, instruction: Instruction | None = None) -> None:
        self.step, self.since, self.giving_up = step, self.context.now, False
        if instruction:
            self.context.instructions.append(instruction)
