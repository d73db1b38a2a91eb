"""The catalog: everything that a site file says, checked and typed, as one versioned value."""

from typing import Literal

from msgspec import Struct, field

from batchbus.ids import names_server
from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus.resources import BUILT_IN, Resource
from batchbus.values import Value

Trigger = Literal["submit", "alter", "move"]
Policy = Literal["fcfs", "easy", "default"]
Per = Literal["user", "project", "queue", "site"]


class Allocation(Struct, frozen=True, omit_defaults=True):
    """How each chunk is normalised."""

    calculator: Literal["dominant", "memory"] = "dominant"
    minimum: dict[str, int] = {}
    increment: dict[str, int] = {}
    maximum: dict[str, int] = {}


class Queue(Struct, frozen=True, omit_defaults=True):
    name: str
    default: dict[str, Value] = {}
    default_chunk: dict[str, Value] = {}
    min: dict[str, int | float] = {}
    max: dict[str, int | float] = {}
    route_to: list[str] = []
    users: list[str] | None = None
    enabled: bool = True
    started: bool = True


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Its expressions are kept as text: each service that needs them compiles them once."""

    name: str
    on: list[Trigger] = field(default_factory=lambda: ["submit", "alter", "move"])
    when: str = "true"
    refuse: str = ""
    route: str = ""
    set: dict[str, str] = {}
    set_chunk: dict[str, str] = {}
    default_chunk: dict[str, str] = {}
    place: str = ""


class Quota(Struct, frozen=True, omit_defaults=True):
    name: str
    per: Per
    running: dict[str, int] = {}
    users: list[str] | None = None
    projects: list[str] | None = None
    queues: list[str] | None = None
    waiting: int | None = None

    def applies(self, user: str, project: str, queue: str) -> bool:
        filters = (self.users, user), (self.projects, project), (self.queues, queue)
        return all(names is None or name in names for names, name in filters)


class Catalog(Struct, frozen=True):
    version: int = 0
    name: str = "batchbus"
    default_queue: str = "workq"
    managers: list[str] = []
    resources: dict[str, Resource] = field(default_factory=BUILT_IN.copy)
    queues: dict[str, Queue] = field(default_factory=lambda: {"workq": Queue("workq")})
    rules: list[Rule] = []
    allocation: Allocation = Allocation()
    quotas: list[Quota] = []
    projects: dict[str, list[str] | None] = {}  # Who may charge each. None is everyone.
    policy: Policy = "default"
    start_requirements: str = ""  # HTCondor's APPEND_REQUIREMENTS, with its macros expanded.
    # The files, as their author wrote them.
    source: str = ""
    condor_config: str | None = None

    def waiting_cap(self, user: str) -> Quota | None:
        caps = (quota for quota in self.quotas if quota.waiting is not None)
        return next((quota for quota in caps if quota.users is None or user in quota.users), None)

    def runs_jobs(self, queue: str) -> bool:
        return queue in self.queues and not self.queues[queue].route_to

    def find_queue(self, destination: str) -> Queue:
        """The queue named as queue, queue@server or @server."""
        name, _, server = destination.partition("@")
        if server and not names_server(server, self.name):
            raise Refused(Code.UNKNOWN_QUEUE, f"there is no server {quoted(server)}", f"this one is {self.name}")
        name = name or self.default_queue
        queue = self.queues.get(name) or next((q for q in self.queues.values() if q.name.lower() == name.lower()), None)
        if queue is None:
            fix = did_you_mean(name, self.queues) or f"the queues are {', '.join(self.queues)}"
            raise Refused(Code.UNKNOWN_QUEUE, f"Unknown queue {quoted(name)}", fix)
        return queue
