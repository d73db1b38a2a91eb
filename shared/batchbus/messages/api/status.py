"""The cluster's queues, services and health."""

from typing import Literal

from msgspec import Struct, field

AlertKind = Literal["service", "replica", "nats", "stream", "disk", "node", "clock", "fault", "loss", "upgrade"]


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
    format: int = 1  # The newest that it can read.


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
    format: int = 1  # Of what is stored.


class WebPage(Struct):
    url: str  # With its token. Empty if the page is off.
