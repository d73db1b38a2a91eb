"""A job: what was submitted, and what has become of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.ids import WHOLE, format_id
from batchbus.model.index_set import IndexSet
from batchbus.model.life_cycle import Phase, moved
from batchbus.model.request import Request, Slot
from batchbus.model.setback import Retry, Setback

DependencyKind = Literal["after", "afterok", "afternotok", "afterany"]
Cause = Literal[
    "exit", "signal", "walltime", "cput", "memory", "deleted", "dependency", "members",
    "not_started",  # By the job's own fault, or on every node that it was tried on.
    "lost",  # A node's failure cut it short.
    "unknown",  # It is over, and nobody knows how it went.
    # Only a keeper says these. The negotiator makes them another cause, or queues the job again.
    "stopped",  # As ordered.
    "turned_away",  # It did not start, by the node's fault.
    "start_failed",  # It did not start, and only a try on another node can tell whose fault that is.
    "interrupted",  # By a shutdown of the node.
]  # fmt: skip
HoldCause = Literal["fault", "restore"]
# The bounds on what a node reports keep a faulty one from breaking those who read it.
Count = Annotated[int, Meta(ge=0, le=limits.LARGEST_NUMBER)]
MOST_SECONDS = 1e15
Seconds = Annotated[float, Meta(ge=0, le=MOST_SECONDS)]
Remark = Annotated[str, Meta(max_length=limits.TEXT_BYTES)]
JobKey = tuple[int, int]  # The job's number, and its index or WHOLE.
Payer = tuple[str, str, str]  # A user, a project and a queue.
# A user, a project, a request, of which equal ones are one object, and the nodes to avoid.
Kind = tuple[str, str, int, tuple[str, ...]]
GRACE_SECONDS = 10.0  # Between SIGTERM and SIGKILL.
# A job with no walltime is planned for as if it had this one.
NO_LIMIT = 1e12
# PBS's exit statuses for jobs that did not end by themselves.
DELETED_STATUS, NOT_STARTED_STATUS, LOST_STATUS, RERUN_STATUS, OTHER_NODE_STATUS = 271, -1, -4, -11, -14
LIMIT_STATUSES: dict[Cause, int] = {"memory": -27, "cput": -28, "walltime": -29}


class Origin(Struct, frozen=True, omit_defaults=True, gc=False):
    """Who sent a request, when and from where. `key` and `digest` tell a retry from a new request."""

    user: str
    key: str
    time: float
    manager: bool = False
    host: str = ""
    workdir: str = ""
    digest: bytes = b""
    # The host as a gate vouches for it, or empty. `host` is the client's own word, and all that format 1 has.
    submit_host: str | None = None

    @property
    def vouched_host(self) -> str:
        return self.host if self.submit_host is None else self.submit_host

    @property
    def request(self) -> tuple[str, str]:
        """The same for a request and its retries."""
        return self.user, self.key


class Dependency(Struct, frozen=True, array_like=True, gc=False):
    kind: DependencyKind
    job: int


class ArraySpec(Struct, frozen=True, omit_defaults=True):
    ranges: list[tuple[int, int, int]]
    max_running: int = 0
    index_suffix: bool = False  # As in Torque, each member's output files end in a dash and its index.

    def indices(self) -> IndexSet:
        return IndexSet.union(range(*part) for part in self.ranges)


class Spec(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that was asked for besides resources, the script and the environment."""

    name: str
    command: tuple[str, ...] = ()
    stdout: str = ""
    stderr: str = ""
    join: str = "n"
    keep: str = "n"
    remove: str = ""
    shell: str = ""
    directory: str = ""
    umask: int = 0o077
    group: str = ""
    account: str = ""
    project: str = ""
    priority: int = 0
    rerunnable: bool = True
    exclusive: bool = False
    requirements: str = ""
    hold: bool = False
    start_after: int = 0
    array: ArraySpec | None = None
    depend: tuple[Dependency, ...] = ()
    # Shown by qstat under these names, and otherwise without effect.
    remarks: dict[str, str] | None = None


class Blob(Struct, frozen=True, weakref=True):
    """A script, or an environment as JSON. Jobs with equal ones share the object."""

    data: bytes


class Stop(Struct, frozen=True, omit_defaults=True):
    by: str
    rerun: bool = False
    force: bool = False  # With no grace, and no wait for a silent node.
    reservation: int = 0  # The one whose end it is for.


class SystemHold(Struct, frozen=True, omit_defaults=True):
    """Why batchbus itself has held a job."""

    cause: HoldCause
    detail: str = ""


class TopJob(Struct, frozen=True):
    """Room that is kept for the next job in order, which starts by `start` if nothing else changes."""

    job: int
    start: float
    slots: list[Slot]


class Outcome(Struct, frozen=True, omit_defaults=True, gc=False):
    cause: Cause
    exit_status: Annotated[int, Meta(ge=-1000, le=1000)] | None = None
    detail: Remark = ""
    walltime: Seconds = 0.0
    cput: Seconds = 0.0
    mem: Count = 0
    fault: Remark = ""  # Why its node must go offline until a manager puts it back.
    resource: Remark = ""  # The one whose limit it passed.
    passing: bool = False  # A start failed on a broken mount or the like, which may be mended soon.
    setback: Setback | None = None  # What ended it, if a node's trouble did.

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0


class Part(Struct, array_like=True, gc=False):
    """What an attempt has on one node. Its usage is known once it has ended."""

    phase: Phase
    cput: float = 0.0
    mem: int = 0
    orphaned: bool = False  # The node has lost the journal that knew of it, and its processes may live on.


class Run(Struct, omit_defaults=True, gc=False):
    """One attempt. Its keepers must hear of every new `version`."""

    slots: list[Slot]
    started: float
    walltime: int | None  # What it was given, which is less than it asked for if it shrank to fit.
    usage: dict[str, int]  # What quotas and fair share charge it.
    parts: dict[str, Part] = {}  # By node, with the script's first.
    version: int = 0
    stop: Stop | None = None
    signals: tuple[int, ...] = ()
    held_back: bool = False  # The script may not start until every part is ready.
    result: Outcome | None = None  # Of the script, while some part has yet to end.
    setback: Setback | None = None  # The first that any part met.
    again: bool = False  # That setback will have it queued again.
    still_charged: dict[str, int] | None = None  # Once some parts have ended.
    awaited: tuple[str, ...] = ()  # Once it has ended with no result: the silent nodes that may yet give one.

    @property
    def end(self) -> float:
        return self.started + (NO_LIMIT if self.walltime is None else self.walltime)

    @property
    def first_node(self) -> str:
        """Where the script runs."""
        return self.slots[0].node

    @property
    def live_nodes(self) -> list[str]:
        return [node for node, part in self.parts.items() if part.phase is not Phase.ENDED]

    @property
    def live_slots(self) -> list[Slot]:
        if self.still_charged is None:
            return self.slots
        return [slot for slot in self.slots if self.parts[slot.node].phase is not Phase.ENDED]

    @property
    def charged(self) -> dict[str, int]:
        return self.usage if self.still_charged is None else self.still_charged

    def slots_on(self, node: str) -> list[Slot]:
        return [slot for slot in self.slots if slot.node == node]

    def copy(self) -> "Run":
        return replace(self, parts={node: replace(part) for node, part in self.parts.items()})


class Past(Struct, frozen=True, array_like=True, gc=False):
    """What a member that waits again keeps of its earlier attempts. The fields are Job's."""

    attempts: int
    rerun: bool
    node_failures: int
    retry: Retry | None = None


class Members(Struct):
    """An array's members. One has a record only once it starts."""

    every: IndexSet
    waiting: IndexSet
    running: "dict[int, Job]" = {}
    requeued: dict[int, Past] = {}
    began: float = 0.0
    failed: int = 0
    dropped: Outcome | None = None  # Why members ended without a start.
    dropped_count: int = 0
    given_up: bool = False  # On as a whole.
    unknown: int = 0  # How many have ended with their result unknown.


class Job(Struct, eq=False, gc=False):
    id: int
    origin: Origin
    spec: Spec
    request: Request
    script: Blob | None
    environment: Blob
    modified: float
    index: int = WHOLE
    holds: str = ""
    revision: int = 0
    attempts: int = 0
    rerun: bool = False  # An earlier attempt got as far as a process.
    node_failures: int = 0  # Attempts that a node lost or turned away.
    unmet: set[Dependency] | None = None
    impossible: Dependency | None = None
    members: Members | None = None
    run: Run | None = None
    outcome: Outcome | None = None
    freed: float = 0.0  # When a hold or a dependency last let go of it.
    system_hold: SystemHold | None = None
    phase: Phase = Phase.WAITING  # An array has only this and ENDED. Its members go through the rest.
    retry: Retry | None = None

    @property
    def key(self) -> JobKey:
        return self.id, self.index

    @property
    def payer(self) -> Payer:
        """Jobs with the same one come under the same quotas, and are totalled together."""
        return self.origin.user, self.spec.project, self.request.queue

    @property
    def kind(self) -> Kind:
        """Jobs of one kind can start or not for the same reasons, once nothing of their own is in the way."""
        return self.origin.user, self.spec.project, id(self.request), self.avoid

    @property
    def next_retry(self) -> Retry | None:
        """Of an array, that of the member which starts next."""
        members = self.members
        if members and members.requeued and members.waiting:
            past = members.requeued.get(members.waiting.first())
            return past.retry if past else None
        return self.retry

    @property
    def avoid(self) -> tuple[str, ...]:
        retry = self.next_retry if self.members else self.retry
        return retry.avoid if retry else ()

    @property
    def waits(self) -> bool:
        """Of an array, whether any member does."""
        return self.phase is Phase.WAITING and (self.members is None or bool(self.members.waiting))

    def move(self, phase: Phase) -> None:
        self.phase = moved(self.phase, phase)

    def name_on(self, server: str) -> str:
        return format_id(self.id, server, self.index, self.members is not None)

    def member(self, index: int) -> "Job":
        """A new record for one of this array's members."""
        assert self.members
        job = Job(self.id, self.origin, self.spec, self.request, self.script, self.environment, self.modified, index)
        job.freed = self.freed
        if past := self.members.requeued.get(index):
            job.attempts, job.rerun, job.node_failures = past.attempts, past.rerun, past.node_failures
            job.retry = past.retry
        return job

    def copy(self) -> "Job":
        """With nothing shared that the fold changes in place."""
        twin = replace(self, run=self.run and self.run.copy(), unmet=self.unmet and set(self.unmet))
        if members := self.members:
            running = {index: member.copy() for index, member in members.running.items()}
            waiting, requeued = members.waiting.copy(), dict(members.requeued)
            twin.members = replace(members, waiting=waiting, running=running, requeued=requeued)
        return twin

    def letter(self, now: float) -> str:
        """PBS's job_state."""
        if self.phase is Phase.ENDED:
            return "F"
        if self.phase is Phase.SUSPENDED:
            return "S"
        if self.run:
            # Tools take E for an end, so an attempt that a node's trouble sends back to the queue stays R.
            leaving = self.phase in (Phase.STOPPING, Phase.CLEANUP)
            return "E" if leaving and (self.run.stop or not self.run.again) else "R"
        if self.members and self.members.began and (self.members.running or not self.holds):
            return "B"
        if self.holds or self.unmet:
            return "H"
        return "W" if self.spec.start_after > now else "Q"
