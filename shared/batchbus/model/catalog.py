"""The catalog: everything that a site file says, checked and typed, as one versioned value."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field

from batchbus.ids import names_server, reservation_in
from batchbus.model.resources import BUILT_IN, Resource
from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus.units import Value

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
    allocation: Allocation | None = None  # In place of the site's.
    reservable: float = 0  # The percentage of the cluster that its reservations may hold.

    def admits(self, user: str) -> bool:
        return self.users is None or user in self.users

    def bound_passed(self, totals: Mapping[str, Value], resources: Mapping[str, Resource]) -> tuple[str, bool] | None:
        """A resource of which a job has too much (True) or too little."""
        for bounds, sign in ((self.max, 1), (self.min, -1)):
            for name, bound in bounds.items():
                total = totals.get(name, 0 if resources[name].consumable else bound)
                if isinstance(total, int | float) and sign * total > sign * bound:
                    return name, sign > 0
        return None


class ReservationRules(Struct, frozen=True, omit_defaults=True):
    """Shares are percentages of a plan, and times are seconds."""

    users: list[str] = []  # Beside managers. "*" is everyone.
    step: int = 1
    instant: float = 100
    average: float = 100
    window: int = 86400
    move_to: str = ""
    grace: int = 30
    ahead: int | None = None


class NodeScripts(Struct, frozen=True, omit_defaults=True):
    """Paths on the nodes, and seconds."""

    prologue: str = ""
    epilogue: str = ""
    health_check: str = ""
    health_interval: int = 300
    timeout: int = 30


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
    reservations: ReservationRules = ReservationRules()
    scripts: NodeScripts = NodeScripts()
    requeue_after: int = 0  # The seconds of a node's silence after which its jobs are queued again. 0 is never.
    root_jobs: bool = False
    history: int = 30 * 86400  # For how many seconds finished jobs are kept.
    start_requirements: str = ""  # HTCondor's APPEND_REQUIREMENTS, with its macros expanded.
    # The files, as their author wrote them.
    source: str = ""
    condor_config: str | None = None

    def may_charge(self, user: str, project: str) -> bool:
        users = self.projects.get(project, [])
        return not (self.projects and project) or users is None or user in users

    def waiting_cap(self, user: str) -> Quota | None:
        caps = (quota for quota in self.quotas if quota.waiting is not None)
        return next((quota for quota in caps if quota.users is None or user in quota.users), None)

    @property
    def plans(self) -> dict[str, float]:
        """Each reservable queue's percentage. If the site names none, the whole cluster is the default queue's."""
        return {name: queue.reservable for name, queue in self.queues.items() if queue.reservable} or {
            self.default_queue: 100
        }

    def allocation_for(self, queue: str) -> Allocation:
        return (self.queues[queue].allocation if queue in self.queues else None) or self.allocation

    def runs_jobs(self, queue: str) -> bool:
        return not self.queues[queue].route_to if queue in self.queues else bool(reservation_in(queue))

    def find_queue(self, destination: str) -> Queue:
        """The queue named as queue, queue@server or @server."""
        name, _, server = destination.partition("@")
        if server and not names_server(server, self.name):
            raise Refused(Code.UNKNOWN_QUEUE, f"there is no server {quoted(server)}", f"this one is {self.name}")
        name = name or self.default_queue
        if number := reservation_in(name.partition(".")[0]):
            return Queue(f"R{number}")
        queue = self.queues.get(name) or next((q for q in self.queues.values() if q.name.lower() == name.lower()), None)
        if queue is None:
            fix = did_you_mean(name, self.queues) or f"the queues are {', '.join(self.queues)}"
            raise Refused(Code.UNKNOWN_QUEUE, f"Unknown queue {quoted(name)}", fix)
        return queue
