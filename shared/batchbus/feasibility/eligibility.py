"""Finds why a job waits, from the state, by the checks that the scheduler makes."""

from collections.abc import Iterator

from msgspec.structs import replace

from batchbus.feasibility.backfill import (
    Fit,
    Outlook,
    fit_in_reservation,
    fit_now,
    place_within,
    pool_free,
    smallest_first,
)
from batchbus.feasibility.matchmaking import cores_in_use, gives_error, matching, meeting_own, site_allows
from batchbus.feasibility.pending_reasons import (
    ArrayFull,
    BehindTopJob,
    Depends,
    JobReason,
    LimitReason,
    NodesAway,
    NoMatch,
    NoNodes,
    NoRoom,
    NotBefore,
    NotBegun,
    NotInProject,
    OnHold,
    OverQuota,
    PoolShort,
    QueueGone,
    QueueStopped,
    Reason,
    ReservationFull,
    Reserved,
    RetryLater,
    SiteRequirements,
    Starting,
    TooIntricate,
)
from batchbus.model.job import Job
from batchbus.model.request import Request, Slot
from batchbus.model.reservation import Reservation
from batchbus.model.setback import Retry, Setback
from batchbus.placement.first_fit import free_room, in_doubt, place, shortage, whole_room
from batchbus.state.cluster import State


def own_obstacle(job: Job, now: float) -> JobReason | None:
    """What keeps this job in particular from starting."""
    if job.holds:
        return OnHold(job.holds, job.system_hold)
    if job.unmet:
        return Depends(next(iter(job.unmet)), len(job.unmet))
    if job.spec.start_after > now:
        return NotBefore(job.spec.start_after)
    retry = job.next_retry
    if retry and retry.not_before > now:
        return RetryLater(retry.not_before, retry.setback)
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
    # The pass prices a job in a reservation once it has a place, which is less work than a look at every booking.
    if over := over_quota(state, job, request.usage if request.reservation else _least_usage(state, job)):
        return over
    return None if site_allows(state, job) else SiteRequirements(job.origin.user, cores_in_use(state, job.origin.user))


def over_quota(state: State, job: Job, usage: dict[str, int]) -> OverQuota | None:
    for account in state.quotas.accounts(job):
        if name := account.lacks(usage):
            return OverQuota(account, name, usage[name])
    return None


def over_quota_at(state: State, job: Job, fit: Fit) -> OverQuota | None:
    """Whole nodes cost what they have, so the price of an exclusive job is known only once it has a place."""
    return over_quota(state, job, state.usage(job.request, fit.slots)) if job.request.exclusive else None


def _least_usage(state: State, job: Job) -> dict[str, int]:
    request = job.request
    if not (request.exclusive and state.quotas.accounts(job)):
        return request.usage
    if reservation := state.calendar.live.get(request.reservation):
        prices = (state.usage(request, slots) for slots in _places_within(state, job, reservation))
        return min(prices, key=lambda usage: usage.get("ncpus", 0), default=request.usage)
    smallest = smallest_first(matching(state, job, state.usable_nodes()))
    return state.usage(request, place(request, smallest, whole_room) or [])


def _places_within(state: State, job: Job, reservation: Reservation) -> Iterator[list[Slot]]:
    """Where the job could go in its reservation, if that were idle, at each time that a booking starts."""
    tried = []
    for start in dict.fromkeys(booking.start for booking in reservation.bookings):
        held = reservation.held_at(start)
        if held not in tried:
            tried.append(held)
            if slots := place_within(state, job, held, idle=True):
                yield slots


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
        fits = any(_places_within(state, job, reservation))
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


def fits_one_day(state: State, job: Job, avoid: tuple[str, ...], in_service: bool) -> bool:
    """Whether the job fits the idle cluster less those nodes, and with `in_service` less any that is away."""
    assert job.run
    if in_service:
        avoid += tuple(node.name for node in state.nodes.values() if node.silent or not node.in_service)
    trial = replace(job, retry=Retry(Setback("start_failed", job.run.first_node), avoid=avoid))
    if reservation := state.calendar.live.get(job.request.reservation):
        return any(_places_within(state, trial, reservation))
    return place(job.request, matching(state, trial, state.nodes.values()), whole_room) is not None


def shared_obstacle(state: State, job: Job, now: float) -> Reason:
    """The reason of a job that has no obstacle of its own."""
    if reason := never_runs(state, job) or limit_obstacle(state, job, now):
        return reason
    request, top_job = job.request, state.top_job
    if reservation := state.calendar.live.get(request.reservation):
        if within := fit_in_reservation(state, reservation, job, now):
            return over_quota_at(state, job, within) or Starting()
        return ReservationFull(reservation.id, ever=False)
    if anywhere := fit_now(state, job):
        fit = Outlook(state, now, top_job).fit(job) or anywhere
        if over := over_quota_at(state, job, fit):
            return over
        if not Outlook(state, now).fit(job):
            return _in_the_way(state, job, {slot.node for slot in anywhere.slots}, now)
        behind = top_job and (state.catalog.policy == "fcfs" or not Outlook(state, now, top_job).fit(job))
        return BehindTopJob(top_job) if top_job and behind else Starting()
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
