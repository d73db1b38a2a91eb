"""The reasons for which a job waits, and their words."""

import time
from collections.abc import Sequence
from typing import assert_never

from msgspec import Struct

from batchbus.ids import format_id
from batchbus.model.catalog import Catalog
from batchbus.model.job import NO_LIMIT, Dependency, SystemHold, TopJob
from batchbus.model.resources import format_value
from batchbus.model.setback import Setback
from batchbus.placement.first_fit import Shortage
from batchbus.refusal import printable
from batchbus.state.quota_usage import Account
from batchbus.units import Value


class OnHold(Struct, frozen=True):
    holds: str
    why: SystemHold | None = None


class Depends(Struct, frozen=True):
    first: Dependency
    count: int


class DependsOnUnknown(Struct, frozen=True):
    dependency: Dependency


class NotBefore(Struct, frozen=True):
    time: int


class RetryLater(Struct, frozen=True):
    time: int
    setback: Setback


class ArrayFull(Struct, frozen=True):
    limit: int


class QueueGone(Struct, frozen=True):
    queue: str


class QueueStopped(Struct, frozen=True):
    queue: str


class OverQuota(Struct, frozen=True):
    account: Account
    resource: str
    need: int


class SiteRequirements(Struct, frozen=True):
    user: str
    cores: int
    ever: bool = False


class NotInProject(Struct, frozen=True):
    user: str
    project: str


class NoMatch(Struct, frozen=True):
    requirements: str
    error: bool


class BehindTopJob(Struct, frozen=True):
    """It fits now, but another job goes first."""

    top_job: TopJob


class NotBegun(Struct, frozen=True):
    """Its reservation holds nothing at present."""

    reservation: int
    start: int | None


class ReservationFull(Struct, frozen=True):
    reservation: int
    ever: bool


class Reserved(Struct, frozen=True):
    """It fits now, but could still be running when a reservation needs the room."""

    reservation: int
    start: int


class PoolShort(Struct, frozen=True):
    resource: str
    need: int
    free: int
    total: int


class NoNodes(Struct, frozen=True):
    known: int


class NodesAway(Struct, frozen=True):
    """It would fit if these nodes were back."""

    nodes: list[str]


class NoRoom(Struct, frozen=True):
    shortage: Shortage
    ever: bool
    choosy: bool  # Requirements rule out other nodes.


class TooIntricate(Struct, frozen=True):
    pass


class ServiceDown(Struct, frozen=True):
    service: str


class Starting(Struct, frozen=True):
    pass


class NotKnown(Struct, frozen=True):
    """To look for the reason raised this error."""

    error: str


class Stranded(Struct, frozen=True):
    """It waits, for that reason, on a job that has a part on a silent node."""

    reason: "Reason"
    job: str
    node: str


class AfterFailedStart(Struct, frozen=True):
    """That reason holds among the nodes that it is not kept off."""

    reason: "Reason"
    setback: Setback


JobReason = OnHold | Depends | NotBefore | RetryLater | ArrayFull
LimitReason = QueueGone | QueueStopped | NotBegun | NotInProject | OverQuota | SiteRequirements
RoomReason = (
    PoolShort | NoMatch | NoNodes | NodesAway | NoRoom | TooIntricate | BehindTopJob | Reserved | ReservationFull
)
NodeTrouble = DependsOnUnknown | Stranded | AfterFailedStart
Reason = JobReason | LimitReason | RoomReason | NodeTrouble | ServiceDown | Starting | NotKnown


def first_few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def clock(moment: float) -> str:
    return time.strftime("%a %b %d %H:%M:%S %Y %Z", time.localtime(moment))


def name_of(reason: Reason) -> str:
    """As the API gives it."""
    return type(reason).__name__


def is_hopeless(reason: Reason) -> bool:
    """Whether it would hold on an idle cluster too."""
    match reason:
        case OverQuota(account, name, need):
            return need > account.quota.running[name]
        case PoolShort(need=need, total=total):
            return need > total
        case SiteRequirements(ever=ever) | ReservationFull(ever=ever) | NoRoom(ever=ever):
            return ever
        case _:
            return isinstance(reason, NoMatch)


def in_words(reason: Reason, catalog: Catalog) -> str:
    """As qstat's comment. The openings are PBS's, which users and their tools look for."""

    def amount(name: str, value: Value) -> str:
        return format_value(catalog.resources, name, value)

    match reason:
        case OnHold(why=SystemHold() as why):
            return f"Job held, as {hold_in_words(why)}: a manager's qrls -h s releases it"
        case OnHold(holds):
            return "Job held by " + ("its owner or a manager" if holds == "u" else "a manager") + ": qrls releases it"
        case Depends(first, count):
            more = f" and {count - 1} more" if count > 1 else ""
            return f"Job held by its dependency {first.kind}:{format_id(first.job, catalog.name)}{more}"
        case DependsOnUnknown(dependency):
            named = f"{dependency.kind}:{format_id(dependency.job, catalog.name)}"
            return f"Job held by its dependency {named}, whose result is unknown: qrls lets it run, and qdel ends it"
        case Stranded(inner, job, node):
            return f"{in_words(inner, catalog)}; it waits on job {job}, whose node {node} is not answering"
        case AfterFailedStart(inner, setback):
            return f"{in_words(inner, catalog)}; it is to try another node, as {printable(setback.in_words())}"
        case NotBefore(moment):
            text = f"its start time is {clock(moment)}"
        case RetryLater(moment, setback):
            text = f"it is tried again at {clock(moment)}, as {printable(setback.in_words())}"
        case ArrayFull(limit):
            text = f"the array already runs its limit of {limit} members"
        case QueueGone(queue):
            return f"Job held as its queue {queue} no longer runs jobs: qmove it to another"
        case QueueStopped(queue):
            text = f"queue {queue} is stopped"
        case OverQuota(account, name, need):
            quota = account.quota
            holder = "the site" if quota.per == "site" else f"{quota.per} {account.holder or '(none)'}"
            text = (
                f'quota "{quota.name}" limits {holder} to {name}={amount(name, quota.running[name])} running: '
                f"{amount(name, account.used[name])} in use, and this job needs {amount(name, need)}"
            )
        case NotInProject(user, project):
            text = f"{user} may no longer charge project {project}: qalter -P gives it another"
        case SiteRequirements(user, cores):
            text = f"the site's APPEND_REQUIREMENTS does not hold, with {user} using {cores} cores"
        case NoMatch(requirements, error):
            fault = (
                "its requirements give an error, or take too many steps" if error else "no node meets its requirements"
            )
            text = f"{fault}: {printable(requirements[:200])}"
        case BehindTopJob(top_job) if catalog.policy == "fcfs":
            text = f"jobs start in order, and job {format_id(top_job.job, catalog.name)} is ahead of it"
        case BehindTopJob(top_job):
            when = (
                f"is planned for {clock(top_job.start)}"
                if top_job.start < NO_LIMIT
                else "waits for jobs with no walltime"
            )
            text = f"it would delay job {format_id(top_job.job, catalog.name)}, which is next and {when}"
        case NotBegun(number, start):
            text = f"reservation R{number} " + (f"starts at {clock(start)}" if start else "is over")
        case ReservationFull(number, never):
            text = f"it asks for more than reservation R{number} " + ("ever holds" if never else "has free")
        case Reserved(number, start):
            text = f"it could still be running while reservation R{number} needs the room, from {clock(start)}"
        case PoolShort(name, need, free, total):
            text = (
                f"Insufficient amount of server resource: {name} (it needs {amount(name, need)}, "
                f"and {amount(name, free)} of {amount(name, total)} are free)"
            )
        case NoNodes(known):
            text = f"all {known} nodes are down or offline" if known else "no node has joined the cluster"
        case NodesAway(nodes):
            text = f"it needs nodes that are down or offline: {first_few(nodes)}"
        case NoRoom(short, never, choosy):
            text = shortage_in_words(short, never, catalog) + ", among the nodes that requirements allow it" * choosy
        case TooIntricate():
            text = "no way was found to fit its unlike chunks on the nodes: ask for fewer kinds, or leave more room"
        case ServiceDown(service):
            text = f"the job is stored, and waits for the {service}, which is down or behind"
        case NotKnown(error):
            text = f"its reason cannot be told, as that met a fault in batchbus ({error})"
        case Starting():
            text = "it fits now, and is about to start"
        case _:
            assert_never(reason)
    return f"{'Can Never Run' if is_hopeless(reason) else 'Not Running'}: {text}"


def hold_in_words(why: SystemHold) -> str:
    match why.cause:
        case "fault":
            return f"it met a fault in batchbus ({why.detail})"
        case "restore":
            return "the store was restored, and it may have run since"


def shortage_in_words(short: Shortage, ever: bool, catalog: Catalog) -> str:
    need = format_value(catalog.resources, short.resource, short.need)
    chunks = f"room for {short.fitted} of its {short.wanted} chunks" if short.wanted > 1 else ""
    if short.resource == "nodes":
        return f"Not enough {'' if ever else 'free '}nodes available" + (f" ({chunks})" if chunks else "")
    if short.most is None:
        wanted = ":".join(
            f"{name}={format_value(catalog.resources, name, value)}" for name, value in short.selectors.items()
        )
        facts = f"no {'other ' * bool(short.fitted)}node has {wanted[:300]}"
    else:
        most = format_value(catalog.resources, short.resource, short.most)
        nodes = "1 node has" if short.nodes == 1 else f"{short.nodes} nodes have at most"
        facts = f"it needs {need} on a node, and {nodes} {most}" + (" left" if short.fitted else " free" * (not ever))
        if not ever and isinstance(short.need, int):
            facts += f", which is {format_value(catalog.resources, short.resource, short.need - short.most)} short"
    return f"Insufficient amount of resource: {short.resource} ({'; '.join(filter(None, (facts, chunks)))})"
