"""Requests that list, explain and follow jobs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from batchbus.messages.api.base import Cursor, Happening, Ids, Message, Problem, Text, Time
from batchbus.model.job import Cause, HoldCause
from batchbus.model.life_cycle import Phase
from batchbus.model.setback import Setback
from batchbus.units import Value


class JobQuery(Message):
    ids: Ids | None = None
    queue: Text | None = None
    users: list[str] | None = None
    mine: bool = False  # In place of `users`.
    states: str | None = None
    finished: bool = False
    members: bool = False
    size: bool = False
    full: bool = False
    after: Cursor | None = None


class SlotView(Struct):
    node: str
    count: int
    resources: dict[str, str | int]


class PartView(Struct, omit_defaults=True):
    """What an attempt has on one node. Its cpus and GPUs are by index, and are given while it is alive."""

    node: str
    phase: Phase
    cput: float = 0.0
    mem: int = 0
    cpus: tuple[int, ...] = ()
    gpus: tuple[int, ...] = ()


class ArrayView(Struct):
    submitted: str
    remaining: str
    max_running: int
    queued: int
    running: int
    finished: int


class JobDetail(Struct, omit_defaults=True):
    host: str
    workdir: str
    submitted: float
    eligible: float  # Since when no hold, dependency or start time has kept it.
    modified: float
    resources: dict[str, Value]
    resource_list: dict[str, str | int]
    stdout: str
    stderr: str
    join: str
    keep: str
    holds: str
    priority: int
    rerunnable: bool
    attempts: int
    umask: int
    remove: str = ""
    shell: str = ""
    group: str = ""
    account: str = ""
    project: str = ""
    directory: str = ""
    depend: str = ""
    requirements: str = ""
    start_after: int = 0
    started: float = 0.0
    walltime: int = 0
    mem: int = 0
    session: int = 0
    deleted_by: str = ""
    failed_depend: str = ""  # The dependency that can no longer be met, written as in `depend`.
    held_for: HoldCause | None = None  # If batchbus itself has held it.
    phase: Phase = Phase.WAITING
    stopped_for: Literal["delete", "rerun", "reservation", "setback"] | None = None
    setback: Setback | None = None  # The trouble with a node that stops it, ended it or last queued it again.
    slots: list[SlotView] = []
    parts: list[PartView] = []
    array: ArrayView | None = None
    # Only the owner and managers see these.
    command: list[str] = []
    variables: dict[str, str] = {}
    remarks: dict[str, str] = {}


class JobSize(Struct, omit_defaults=True, gc=False):
    """The figures of qstat -a, at a fraction of the cost of the detail."""

    chunks: int
    ncpus: int
    mem: int | None = None
    time_limit: int | None = None  # Its cput, or else its walltime.
    elapsed: int | None = None
    session: int = 0


class JobView(Struct, omit_defaults=True, gc=False):
    id: str
    name: str
    owner: str
    queue: str
    state: str
    comment: str
    cput: int | None = None
    cause: Cause | None = None
    exit_status: int | None = None
    size: JobSize | None = None
    detail: JobDetail | None = None
    reason: str = ""  # Of a job that waits: the kind of reason that `comment` puts into words.
    can_never_run: bool = False  # Not even on an idle cluster, unless it or the site is changed.


class JobPage(Struct):
    server: str
    jobs: list[JobView]
    refusals: list[Problem]
    next: Cursor | None


class TableQuery(Message):
    after: Cursor | None = None


class TablePage(Struct):
    """The rows that a bare qstat prints, in blocks that are each compressed with zlib."""

    blocks: list[bytes]
    next: Cursor | None


class Wait(Message):
    """Without `ids`, every job of the caller's up to number `through`, which the first reply gives."""

    ids: Ids | None = None
    through: int | None = None
    timeout: Annotated[float, Meta(ge=0, le=50)] = 5.0


class Waited(Struct):
    """`jobs` has the jobs named, or without `ids` the first that failed."""

    done: bool
    through: int
    succeeded: int = 0
    failed: int = 0
    jobs: list[JobView] = []


class Watch(Message):
    """Without `after`, it starts `ago` seconds back."""

    after: Cursor | None = None
    ago: Time = 0
    timeout: Annotated[float, Meta(ge=0, le=50)] = 5.0


class JobEvent(Struct, omit_defaults=True):
    """A job took this state. The rest is only for F."""

    cursor: Cursor
    time: float
    id: str
    name: str
    state: str
    comment: str = ""
    cause: Cause | None = None
    exit_status: int | None = None


class Watched(Struct):
    events: list[JobEvent]
    next: Cursor


class Explain(Message):
    id: str


class Explanation(Struct):
    """`estimate` says in words when a waiting job should start, or why that cannot be told."""

    job: JobView
    history: list[Happening]
    estimated_start: float | None = None
    estimate: str = ""
