"""A site file's tables and keys, read from TOML with errors that say where."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from batchbus import limits
from batchbus.model.catalog import Catalog, Per, Policy
from batchbus.model.resources import Type
from batchbus.refusal import Code, Refused, did_you_mean, quoted

Table = dict[str, Any]
Amounts = dict[str, Any]
Percent = Annotated[float, Meta(ge=0, le=100)]
S = TypeVar("S", bound=Struct)


class ResourceEntry(Struct):
    type: Type
    scope: Literal["job", "chunk"] = "job"
    settable_by: Literal["users", "managers", "rules"] = "users"
    consumable: bool = False
    available: str | int | None = None


class QueueEntry(Struct):
    default: Amounts = {}
    default_chunk: Amounts = {}
    min: Amounts = {}
    max: Amounts = {}
    route_to: list[str] = []
    users: list[str] | None = None
    enabled: bool = True
    started: bool = True
    allocation: Table | None = None
    reservable: Percent = 0


class AllocationEntry(Struct):
    calculator: Literal["dominant", "memory"] | None = None
    minimum: Amounts = {}
    increment: Amounts = {}
    maximum: Amounts = {}


class QuotaEntry(Struct):
    name: str
    running: Amounts = {}
    waiting: Annotated[int, Meta(ge=0, le=limits.LARGEST_NUMBER)] | None = None
    per: Per = "user"
    users: list[str] | None = None
    projects: list[str] | None = None
    queues: list[str] | None = None


class ReservationsEntry(Struct):
    users: list[str] = []
    instant: Percent = 100
    average: Percent = 100
    move_to: str = ""
    step: Any = None
    window: Any = None
    grace: Any = None
    ahead: Any = None


class NodesEntry(Struct):
    prologue: str = ""
    epilogue: str = ""
    health_check: str = ""
    health_interval: Any = None
    timeout: Any = None
    requeue_after: Any = None


class ProjectEntry(Struct):
    users: list[str] | None = None


class SiteFile(Struct):
    name: str = Catalog().name
    default_queue: str = ""
    managers: list[str] = []
    root_jobs: bool = False
    history: Any = None
    nodes: Table = {}
    resources: dict[str, Table] = {}
    queues: dict[str, Table] = {}
    rules: list[Table] = []
    allocation: Table = {}
    quotas: list[Table] = []
    projects: dict[str, Table] = {}
    reservations: Table = {}
    policy: Policy = "default"
    condor_config: str | None = None


def bad(cause: str, fix: str = "") -> Refused:
    return Refused(Code.BAD_SITE, cause, fix)


@contextmanager
def within(where: str) -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        raise bad(f"{where}: {refused.cause}", refused.fix) from None


def read(table: Table, kind: type[S]) -> S:
    for key in table.keys() - set(kind.__struct_fields__):
        fix = did_you_mean(key.lower(), kind.__struct_fields__) or f"the keys are {', '.join(kind.__struct_fields__)}"
        raise bad(f"there is no key {quoted(key)}", fix)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise bad(str(error).replace("`$.", "`")) from None


def parse_site(source: str) -> SiteFile:
    limits.check("the site file", len(source.encode()), limits.SITE_BYTES)
    try:
        return read(tomllib.loads(source.removeprefix("\ufeff")), SiteFile)
    except (ValueError, RecursionError) as error:
        raise bad(f"the site file is not valid TOML: {error}") from None


def condor_file_of(source: str) -> str | None:
    return parse_site(source).condor_config
