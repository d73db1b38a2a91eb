"""Requests about nodes."""

from msgspec import Struct

from batchbus.messages.api.base import Cursor, Ids, Key, Message, Problem, Text
from batchbus.units import Value


class ChangeNodes(Message):
    nodes: Ids
    key: Key = ""
    offline: bool | None = None
    comment: Text | None = None
    remove: bool = False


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
