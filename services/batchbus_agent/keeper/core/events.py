"""What the shell tells the machine, besides the negotiator's orders."""

from typing import Literal

from msgspec import Struct

from batchbus.messages.node_protocol import Attempt, AttemptStatus, Orders
from batchbus.model.job import Outcome
from batchbus_agent.keeper.core.instructions import ScriptKind, Task
from batchbus_agent.keeper.core.record import Owner

StartFailure = Literal["not_started", "start_failed", "turned_away"]


class Tick(Struct):
    """Time has passed."""


class Terminated(Struct):
    """The keeper has had SIGTERM."""


class AgentChanged(Struct):
    connected: bool


class JournalChanged(Struct):
    trouble: str  # Why it cannot be written. Empty once it can again.


class Paused(Struct):
    """While it is, as for an upgrade, launches wait."""

    paused: bool


class Usage(Struct, array_like=True, gc=False):
    cput: float = 0.0  # With that of children that have ended.
    mem: int = 0
    largest: int = 0  # The memory of any one process.
    out_of_memory: bool = False  # The kernel has killed it at its cgroup's limit.


class Exited(Struct, gc=False):
    """A part's first process has ended."""

    attempt: Attempt
    code: int | None  # Negative for a signal, and None if it was lost.
    usage: Usage
    handles_sigterm: bool
    empty: bool  # It has left no process behind.


class Seen(Struct, gc=False):
    attempt: Attempt
    alive: bool  # Any of its processes.
    leader_alive: bool
    usage: Usage
    handles_sigterm: bool = False


class ScriptEnded(Struct):
    attempt: Attempt | None
    kind: ScriptKind
    failure: str
    output: bytes = b""
    began: bool = True
    signalled: bool = False


class Abandoned(Struct):
    """A task will not be finished. It was given up, or else `error` says what became of its worker."""

    task: Task
    # Its worker had passed the point of no return: the spawn of a Start, or the look-up of a Prepare.
    committed: bool
    error: str = ""


class OldKeeperReported(Struct):
    holding: list[AttemptStatus]
    results: list[tuple[Attempt, Outcome]]


class Answer(Struct, tag=True, array_like=True, gc=False):
    """From a worker."""


class Prepared(Answer):
    attempt: Attempt
    owner: Owner
    files: str = ""


class Started(Answer):
    attempt: Attempt
    pid: int


class NotStarted(Answer):
    attempt: Attempt
    cause: StartFailure
    detail: str
    passing: bool = False  # As in Outcome.


class Found(Answer):
    attempt: Attempt
    tracking_id: int
    session: int = 0
    age: float = 0.0
    tmpdir: str = ""
    files: str = ""


class Done(Answer):
    attempt: Attempt | None


class Probed(Answer):
    trouble: str


TaskAnswer = Prepared | Started | NotStarted | Found | Done | Probed
Event = (
    Orders
    | Tick
    | Terminated
    | AgentChanged
    | JournalChanged
    | Paused
    | Exited
    | Seen
    | ScriptEnded
    | Abandoned
    | OldKeeperReported
    | TaskAnswer
)
