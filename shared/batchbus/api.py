"""The JSON messages that clients send and get. docs/api.md describes them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from batchbus import limits
from batchbus.jobs import Cause, HoldCause
from batchbus.refusal import Code, Refused
from batchbus.reservations import Order, Preference
from batchbus.values import Value

Key = Annotated[str, Meta(max_length=limits.KEY_BYTES)]
Text = Annotated[str, Meta(max_length=limits.TEXT_BYTES)]
Ids = Annotated[list[str], Meta(max_length=limits.IDS_PER_REQUEST)]
Cursor = tuple[Annotated[int, Meta(ge=0, le=1 << 38)], Annotated[int, Meta(ge=-2, le=1 << 31)]]
AlertKind = Literal["service", "replica", "nats", "stream", "disk", "node", "clock", "fault", "loss"]
Time = Annotated[float, Meta(ge=0, le=1 << 37)]


class Message(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A request. A misspelt field is refused, never ignored."""


class Problem(Struct, frozen=True, omit_defaults=True):
    code: Code
    message: str
    line: int = 0
    job: int | None = None

    @classmethod
    def of(cls, refused: Refused) -> "Problem":
        return cls(refused.code, str(refused), refused.line, refused.job)

    def refused(self) -> Refused:
        return Refused(self.code, self.message.removeprefix(f"line {self.line}: "), line=self.line, job=self.job)


class Failure(Struct):
    """The reply to any request that is refused."""

    error: Problem


class Options(Message):
    """What can be set at submit, and changed later. A field that is given beats the script's directive."""

    name: str | None = None
    queue: Text | None = None
    resources: dict[str, str | int | float | bool] | None = None
    stdout: Text | None = None
    stderr: Text | None = None
    join: Literal["oe", "eo", "n"] | None = None
    keep: Text | None = None
    remove: Text | None = None
    shell: Text | None = None
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    group: Text | None = None
    account: Text | None = None
    project: Text | None = None
    priority: int | None = None
    rerunnable: bool | None = None
    exclusive: bool | None = None
    requirements: Text | None = None
    start_after: int | None = None
    depend: str | None = None
    max_running: int | None = None
    run_as: Text | None = None
    mail_points: Text | None = None
    mail_users: Text | None = None
    checkpoint: Text | None = None


class JobRequest(Options):
    """One job: exactly one of `script`, `script_base64` (for a script that is not UTF-8) and `command`."""

    script: str | None = None
    script_base64: bytes | None = None
    command: list[str] | None = None
    hold: bool | None = None
    array: str | None = None
    index_suffix: bool | None = None
    variables: dict[str, str] | None = None
    directory: Text | None = None
    directive_prefix: Annotated[str, Meta(max_length=64)] | None = None
    submit_arguments: Text | None = None


class Submit(Message):
    """All of its jobs are stored, or none is."""

    jobs: list[JobRequest]
    key: Key = ""
    workdir: Text = ""
    host: Text = ""
    environment: dict[str, str] = {}


class Note(Struct, frozen=True):
    """Something that the user should know, of the job at position `job` and any later ones like it."""

    job: int
    message: str


class Accepted(Struct):
    ids: list[str]
    notes: list[Note]


class Preview(Struct):
    """What would become of a job."""

    name: str
    queue: str
    route: list[str]
    rules: list[str]
    asked: dict[str, str]
    resource_list: dict[str, str | int]
    fits: bool
    notes: list[str]


class AlterJob(Message):
    id: str
    changes: Options
    key: Key = ""


class ControlJobs(Message):
    ids: Ids
    key: Key = ""
    force: bool = False
    holds: Annotated[str, Meta(pattern="^[uos]{1,3}$")] = "u"
    signal: Annotated[int, Meta(ge=0, le=64)] = 15


class ChangeNodes(Message):
    nodes: Ids
    key: Key = ""
    offline: bool | None = None
    comment: Text | None = None
    remove: bool = False


class ApplySiteFile(Message):
    source: str
    condor_config: str | None = None
    key: Key = ""


class Done(Struct):
    """The command was applied to all that it named, but for these."""

    refusals: list[Problem]
    notes: list[str] = []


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
    held_for: HoldCause | None = None  # If batchbus itself has held it.
    slots: list[SlotView] = []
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


class UsageQuery(Message):
    since: Time = 0
    until: Time = 0
    by: list[Literal["user", "project", "queue"]] = field(default_factory=lambda: ["user"])


class UsageRow(Struct):
    of: dict[str, str]
    jobs: int
    failed: int
    cpu_hours: float
    gpu_hours: float
    memory_gb_hours: float
    cpu_hours_used: float
    mean_wait_s: float


class Usage(Struct):
    """`since` and `until` are the period that was totalled. Before `kept_since` there are only whole days' totals."""

    server: str
    since: float
    until: float
    kept_since: float
    rows: list[UsageRow]


class HistoryQuery(Message):
    since: Time = 0
    until: Time = 0
    after: Cursor | None = None


class Explain(Message):
    id: str


class Happening(Struct):
    time: float
    text: str


class Explanation(Struct):
    """`estimate` says in words when a waiting job should start, or why that cannot be told."""

    job: JobView
    history: list[Happening]
    estimated_start: float | None = None
    estimate: str = ""


class NodeQuery(Message):
    names: Ids | None = None
    after: Cursor | None = None


class NodeView(Struct):
    name: str
    state: str
    comment: str
    changed: float
    resources: dict[str, Value]
    used: dict[str, int]
    resources_available: dict[str, str | int]
    resources_assigned: dict[str, str | int]
    jobs: dict[str, int]  # The cpus that each has here.
    enforcement: str  # How it keeps jobs within their limits.


class NodePage(Struct):
    server: str
    nodes: list[NodeView]
    refusals: list[Problem]
    next: Cursor | None


class QueueView(Struct):
    name: str
    enabled: bool
    started: bool
    route_to: list[str]
    users: list[str] | None
    states: dict[str, int]
    resources: dict[str, dict[str, str | int]]  # Under PBS's names, such as resources_max.


class ReplicaView(Struct):
    service: str
    replica: str
    host: str
    pid: int
    role: str
    lag: int
    lag_seconds: float
    trouble: str = ""  # Why it is not healthy.
    faults: dict[str, int] = {}  # How many it has contained, by the part of its work.


class ServerView(Struct):
    """A NATS server. One that has not answered since the aggregator started has no name."""

    name: str
    up: bool
    version: str = ""


class StreamView(Struct):
    name: str
    leader: str  # Empty if it has none, and then nothing can be written to it.
    replicas: int
    current: int  # How many of the replicas keep up.
    bytes: int


class DiskView(Struct):
    """The store's disk, as a router on that host sees it."""

    host: str
    free: int
    total: int


class Alert(Struct):
    """`critical` means that jobs cannot be taken or started."""

    kind: AlertKind
    critical: bool
    message: str


class Health(Struct):
    alerts: list[Alert] = []
    servers: list[ServerView] = []
    streams: list[StreamView] = []
    disks: list[DiskView] = []
    clock_skew: float = 0.0  # Of the clock that is furthest from the rest, in seconds.


class Status(Struct):
    server: str
    default_queue: str
    catalog_version: int
    services: dict[str, bool]
    queues: list[QueueView]
    nodes: dict[str, int]
    replicas: list[ReplicaView]
    health: Health = field(default_factory=Health)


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


class SiteQuery(Message):
    version: int | None = None


class SiteVersion(Struct):
    version: int
    time: float
    by: str


class SiteView(Struct):
    version: int
    source: str
    condor_config: str | None
    history: list[SiteVersion]


class WebPage(Struct):
    url: str  # With its token. Empty if the page is off.
