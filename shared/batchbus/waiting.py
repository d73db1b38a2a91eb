"""Why a job waits: found from the state by the checks that the negotiator makes, and put into words."""

import time

from msgspec import Struct

from batchbus.catalog import Catalog
from batchbus.ids import format_id
from batchbus.jobs import NO_LIMIT, BackfillHold, Dependency, Job
from batchbus.matching import cores_in_use, gives_error, matching, meeting_own, site_allows
from batchbus.placement import Shortage, free_room, in_doubt, place, shortage, whole_room
from batchbus.quotas import Account
from batchbus.refusal import printable
from batchbus.request import Request
from batchbus.resources import format_value
from batchbus.state import State
from batchbus.timelines import Outlook, fit_in_reservation, fit_now, place_within, pool_free, smallest_first
from batchbus.values import Value


class OnHold(Struct, frozen=True):
    holds: str


class Depends(Struct, frozen=True):
    first: Dependency
    count: int


class NotBefore(Struct, frozen=True):
    time: int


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


class BehindHold(Struct, frozen=True):
    """It fits now, but another job goes first."""

    hold: BackfillHold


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


JobReason = OnHold | Depends | NotBefore | ArrayFull
LimitReason = QueueGone | QueueStopped | NotBegun | NotInProject | OverQuota | SiteRequirements
RoomReason = PoolShort | NoMatch | NoNodes | NodesAway | NoRoom | TooIntricate | BehindHold | Reserved | ReservationFull
Reason = JobReason | LimitReason | RoomReason | ServiceDown | Starting


def own_obstacle(job: Job, now: float) -> JobReason | None:
    """What keeps this job in particular from starting."""
    if job.holds:
        return OnHold(job.holds)
    if job.unmet:
        return Depends(next(iter(job.unmet)), len(job.unmet))
    if job.spec.start_after > now:
        return NotBefore(job.spec.start_after)
    if job.members and job.spec.array and 0 < job.spec.array.max_running <= len(job.members.running):
        return ArrayFull(job.spec.array.max_running)
    return None


def limit_obstacle(state: State, job: Job, now: float) -> LimitReason | None:
    """What keeps every job of the same owner, project and request from starting, wherever there is room."""
    request = job.request
    if not state.catalog.runs_jobs(request.queue):
        return QueueGone(request.queue)
    if request.reservation:
        reservation = state.calendar.live.get(request.reservation)
        if not (reservation and any(booking.start <= now < booking.end for booking in reservation.bookings)):
            return NotBegun(request.reservation, reservation.next_start(now) if reservation else None)
    elif not state.catalog.queues[request.queue].started:
        return QueueStopped(request.queue)
    if not state.catalog.may_charge(job.origin.user, job.spec.project):
        return NotInProject(job.origin.user, job.spec.project)
    if over := over_quota(state, job, _least_usage(state, job)):
        return over
    return None if site_allows(state, job) else SiteRequirements(job.origin.user, cores_in_use(state, job.origin.user))


def over_quota(state: State, job: Job, usage: dict[str, int]) -> OverQuota | None:
    for account in state.quotas.accounts(job):
        if name := account.lacks(usage):
            return OverQuota(account, name, usage[name])
    return None


def _least_usage(state: State, job: Job) -> dict[str, int]:
    request = job.request
    if not (request.place.exclusive and state.quotas.accounts(job)):
        return request.usage
    return state.usage(
        request, place(request, smallest_first(matching(state, job, state.usable_nodes())), whole_room) or []
    )


def never_runs(state: State, job: Job) -> Reason | None:
    """What would keep the job from starting even on an idle cluster."""
    request = job.request
    usage = _least_usage(state, job)
    for account in state.quotas.accounts(job):
        for name, limit in account.quota.running.items():
            if usage.get(name, 0) > limit:
                return OverQuota(account, name, usage[name])
    if not site_allows(state, job, idle=True) and not site_allows(state, job):
        return SiteRequirements(job.origin.user, 0, ever=True)
    if reservation := state.calendar.live.get(request.reservation):
        starts = dict.fromkeys(booking.start for booking in reservation.bookings)
        fits = any(place_within(state, job, reservation.held_at(start), idle=True) for start in starts)
        return None if fits else ReservationFull(reservation.id, ever=True)
    if short := _pool_shortage(state, request, ever=True):
        return short
    if not state.nodes:
        return NoNodes(0)
    if not (nodes := meeting_own(request, state.nodes.values())):
        return NoMatch(request.requirements, gives_error(request, next(iter(state.nodes.values()))))
    if place(request, nodes, whole_room) is None:
        return (
            TooIntricate()
            if in_doubt(request, nodes, whole_room)
            else NoRoom(shortage(request, nodes, whole_room), True, len(nodes) < len(state.nodes))
        )
    return None


def unplaceable(state: State, job: Job) -> bool:
    """Whether the job would find no room even if every running job ended."""
    usable = matching(state, job, state.usable_nodes())
    return bool(_pool_shortage(state, job.request, ever=True)) or place(job.request, usable, whole_room) is None


def shared_obstacle(state: State, job: Job, now: float) -> Reason:
    """The reason of a job that has no obstacle of its own."""
    if reason := never_runs(state, job) or limit_obstacle(state, job, now):
        return reason
    request, hold = job.request, state.hold
    if reservation := state.calendar.live.get(request.reservation):
        return (
            Starting()
            if fit_in_reservation(state, reservation, job, now)
            else ReservationFull(reservation.id, ever=False)
        )
    if anywhere := fit_now(state, job):
        # Whole nodes cost what they have, and those that it could get may be larger than the smallest.
        fit = Outlook(state, now, hold).fit(job) or anywhere
        if over := over_quota(state, job, state.usage(request, fit.slots)):
            return over
        if not Outlook(state, now).fit(job):
            return _in_the_way(state, job, {slot.node for slot in anywhere.slots}, now)
        behind = hold and (state.catalog.policy == "fcfs" or not Outlook(state, now, hold).fit(job))
        return BehindHold(hold) if hold and behind else Starting()
    usable = state.usable_nodes()
    if not usable:
        return NoNodes(len(state.nodes))
    if unplaceable(state, job):
        nodes = matching(state, job, [*usable, *(node for node in state.nodes.values() if not node.usable)])
        if slots := place(request, nodes, whole_room):
            return NodesAway(sorted({slot.node for slot in slots if not state.nodes[slot.node].usable}))
        return SiteRequirements(job.origin.user, cores_in_use(state, job.origin.user))
    short = _pool_shortage(state, request, ever=False)
    allowed = matching(state, job, usable)
    return short or NoRoom(shortage(request, allowed, free_room(request)), False, len(allowed) < len(usable))


def _in_the_way(state: State, job: Job, nodes: set[str], now: float) -> Reserved:
    """The first booking to come on those nodes, or of the job's licences."""
    start, number = min(
        (booking.start, reservation.id)
        for reservation in state.calendar.live.values()
        for booking in reservation.bookings
        if booking.end > now and (nodes & booking.amounts.keys() or job.request.pooled.keys() & booking.pooled.keys())
    )
    return Reserved(number, start)


def _pool_shortage(state: State, request: Request, ever: bool) -> PoolShort | None:
    for name, need in request.pooled.items():
        total = pool_free(state, name) + state.pool_used[name]
        free = total if ever else pool_free(state, name)
        if need > free:
            return PoolShort(name, need, max(free, 0), total)
    return None


def clock(moment: float) -> str:
    return time.strftime("%a %b %d %H:%M:%S %Y %Z", time.localtime(moment))


def in_words(reason: Reason, catalog: Catalog) -> str:
    """As qstat's comment. The openings are PBS's, which users and their tools look for."""

    def amount(name: str, value: Value) -> str:
        return format_value(catalog.resources, name, value)

    never = False
    match reason:
        case OnHold(holds):
            return "Job held by " + ("its owner or a manager" if holds == "u" else "a manager") + ": qrls releases it"
        case Depends(first, count):
            more = f" and {count - 1} more" if count > 1 else ""
            return f"Job held by its dependency {first.kind}:{format_id(first.job, catalog.name)}{more}"
        case NotBefore(moment):
            text = f"its start time is {clock(moment)}"
        case ArrayFull(limit):
            text = f"the array already runs its limit of {limit} members"
        case QueueGone(queue):
            return f"Job held as its queue {queue} no longer runs jobs: qmove it to another"
        case QueueStopped(queue):
            text = f"queue {queue} is stopped"
        case OverQuota(account, name, need):
            quota = account.quota
            holder = "the site" if quota.per == "site" else f"{quota.per} {account.holder or '(none)'}"
            never = need > quota.running[name]
            text = (
                f'quota "{quota.name}" limits {holder} to {name}={amount(name, quota.running[name])} running: '
                f"{amount(name, account.used[name])} in use, and this job needs {amount(name, need)}"
            )
        case NotInProject(user, project):
            text = f"{user} may no longer charge project {project}: qalter -P gives it another"
        case SiteRequirements(user, cores, never):
            text = f"the site's APPEND_REQUIREMENTS does not hold, with {user} using {cores} cores"
        case NoMatch(requirements, error):
            fault = (
                "its requirements give an error, or take too many steps" if error else "no node meets its requirements"
            )
            never, text = True, f"{fault}: {printable(requirements[:200])}"
        case BehindHold(hold) if catalog.policy == "fcfs":
            text = f"jobs start in order, and job {format_id(hold.job, catalog.name)} is ahead of it"
        case BehindHold(hold):
            when = f"is planned for {clock(hold.start)}" if hold.start < NO_LIMIT else "waits for jobs with no walltime"
            text = f"it would delay job {format_id(hold.job, catalog.name)}, which is next and {when}"
        case NotBegun(number, start):
            text = f"reservation R{number} " + (f"starts at {clock(start)}" if start else "is over")
        case ReservationFull(number, never):
            text = f"it asks for more than reservation R{number} " + ("ever holds" if never else "has free")
        case Reserved(number, start):
            text = f"it could still be running while reservation R{number} needs the room, from {clock(start)}"
        case PoolShort(name, need, free, total):
            never = need > total
            text = (
                f"Insufficient amount of server resource: {name} (it needs {amount(name, need)}, "
                f"and {amount(name, free)} of {amount(name, total)} are free)"
            )
        case NoNodes(known):
            text = f"all {known} nodes are down or offline" if known else "no node has joined the cluster"
        case NodesAway(nodes):
            text = f"it needs nodes that are down or offline: {', '.join(nodes[:5])}" + ", ..." * (len(nodes) > 5)
        case NoRoom(short, never, choosy):
            text = shortage_in_words(short, never, catalog) + ", among the nodes that requirements allow it" * choosy
        case TooIntricate():
            text = "no way was found to fit its unlike chunks on the nodes: ask for fewer kinds, or leave more room"
        case ServiceDown(service):
            text = f"the job is stored, and waits for the {service}, which is down or behind"
        case Starting():
            text = "it fits now, and is about to start"
    return f"{'Can Never Run' if never else 'Not Running'}: {text}"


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
