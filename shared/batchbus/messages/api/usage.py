"""Requests about what has been used."""

from typing import Literal

from msgspec import Struct, field

from batchbus.messages.api.base import Cursor, Message, Time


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
