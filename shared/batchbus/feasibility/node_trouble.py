"""Adds to a job's reason the trouble with a node that is behind it."""

from batchbus.feasibility.matchmaking import matching
from batchbus.feasibility.pending_reasons import (
    AfterFailedStart,
    Depends,
    DependsOnUnknown,
    NoRoom,
    OverQuota,
    PoolShort,
    Reason,
    ReservationFull,
    Stranded,
    is_hopeless,
)
from batchbus.model.job import Job
from batchbus.state.cluster import State


def with_own_trouble(state: State, job: Job, reason: Reason) -> Reason:
    """What concerns this job alone: the jobs that it depends on, and its failed starts."""
    if isinstance(reason, Depends):
        for dependency in sorted(job.unmet or (), key=lambda item: (item.job, item.kind)):
            if state.dependencies.in_doubt(dependency):
                return DependsOnUnknown(dependency)
        awaited = {dependency.job for dependency in job.unmet or ()}
        return _behind(state, reason, [other for other in state.stranded_jobs() if other.id in awaited])
    retry = job.next_retry
    return AfterFailedStart(reason, retry.setback) if retry and retry.avoid else reason


def with_shared_trouble(state: State, job: Job, reason: Reason) -> Reason:
    """Names a job on a silent node that holds some of what this one, and any like it, waits for."""
    if not state.silent_nodes or is_hopeless(reason):
        return reason
    stranded = state.stranded_jobs()
    match reason:
        case OverQuota(account):
            holders = [other for other in stranded if account in state.quotas.accounts(other)]
        case PoolShort(resource):
            holders = [other for other in stranded if resource in other.request.pooled]
        case ReservationFull(number):
            holders = [other for other in stranded if other.request.reservation == number]
        case NoRoom():
            wanted = matching(state, job, state.usable_nodes())
            holders = [other for other in stranded if any(other.key in node.jobs for node in wanted)]
        case _:
            holders = []
    return _behind(state, reason, holders)


def _behind(state: State, reason: Reason, holders: list[Job]) -> Reason:
    if not holders:
        return reason
    holder = holders[0]
    assert holder.run
    return Stranded(reason, holder.name_on(state.catalog.name), state.silent_nodes_of(holder.run)[0])
