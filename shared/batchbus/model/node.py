"""A node: what it has, and what runs on it."""

from collections.abc import Mapping

from msgspec import Struct

from batchbus.limits import LARGEST_NUMBER
from batchbus.model.job import Job, JobKey
from batchbus.model.request import LAYOUT
from batchbus.model.resources import Resource, find
from batchbus.model.timeline import Timeline
from batchbus.refusal import Code, Refused
from batchbus.units import Value

# A node that declares no vmem has the most that a number can be, so that any amount of one node can be stored.
UNLIMITED = {"vmem": LARGEST_NUMBER}


class FailingStarts(Struct, frozen=True):
    """Starts have failed on a node that then worked elsewhere. It is out of service for `pause` seconds."""

    why: str
    pause: float
    on_trial: bool = False  # The pause is over, and its next start decides.


class Node(Struct, eq=False):
    name: str
    incarnation: str = ""  # Changes when the node can no longer account for the attempts that it was given.
    declared: dict[str, str] = {}
    resources: dict[str, Value] = {}
    capacity: dict[str, int] = {}
    free: dict[str, int] = {}
    jobs: dict[JobKey, Job] = {}
    exclusive: bool = False
    up: bool = False
    silent: bool = False  # It has stopped answering. One that a new negotiator has yet to hear from is neither.
    offline: bool = False
    comment: str = ""
    fault: str = ""  # What is wrong with its declaration.
    health: str = ""  # Why its keeper takes no jobs for now.
    failing: FailingStarts | None = None
    format: int = 1  # The newest that it can read.
    cgroups: bool = False
    changed: float = 0.0
    timeline: Timeline | None = None  # Kept by State.timeline.

    @property
    def usable(self) -> bool:
        return self.up and self.in_service

    @property
    def in_service(self) -> bool:
        return not (self.offline or self.fault or self.health) and (self.failing is None or self.failing.on_trial)

    @property
    def comments(self) -> list[str]:
        """Why it is out of service, and what a manager has noted."""
        paused = ""
        if self.failing and not self.failing.on_trial:
            paused = f"starts fail here that work elsewhere, and it will try again by itself: {self.failing.why}"
        return [text for text in (self.fault, self.health, paused, self.comment) if text]

    def declare(self, resources: dict[str, Value]) -> None:
        capacity = UNLIMITED | {name: value for name, value in resources.items() if type(value) is int}
        self.free = {name: capacity.get(name, 0) - self.used(name) for name in capacity.keys() | self.free.keys()}
        self.resources = resources
        self.capacity = capacity

    def used(self, name: str) -> int:
        return self.capacity.get(name, 0) - self.free.get(name, 0)


class Nodes(dict[str, Node]):
    """By name. A job or a reservation may still name one that was removed, and finds it down."""

    def __init__(self) -> None:
        self.leaving: dict[str, Node] = {}  # Removed while jobs that ran elsewhere still held them.

    def __missing__(self, name: str) -> Node:
        return self.leaving.get(name) or Node(name)


def parse_declaration(declared: Mapping[str, str], resources: Mapping[str, Resource]) -> dict[str, Value]:
    parsed = {}
    for name, text in declared.items():
        resource = find(resources, name)
        if resource.scope != "chunk" or resource.name in LAYOUT:
            raise Refused(Code.BAD_VALUE, f"{resource.name} belongs to a job, and a node cannot have it")
        parsed[resource.name] = resource.parse(text)
    return parsed
