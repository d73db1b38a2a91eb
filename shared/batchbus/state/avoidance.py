"""When a job that is kept off the nodes where its start failed may have them again."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from batchbus.model.job import Job
from batchbus.model.setback import Retry

if TYPE_CHECKING:
    from batchbus.state.cluster import State

# Trials go round the waiting jobs, so that a node which stays broken uses up no job's tries.
MOST_STARTS_FOR_A_TRIAL = 3


def avoids_any(job: Job) -> bool:
    retries = [past.retry for past in job.members.requeued.values()] if job.members else [job.retry]
    return job.waits and any(retry and retry.avoid for retry in retries)


def try_again(state: "State", node: str) -> None:
    def change(retry: Retry) -> Retry:
        if retry.failed_starts > MOST_STARTS_FOR_A_TRIAL:
            return retry
        return replace(retry, avoid=_without(retry.avoid, node))

    _change_all(state, change)


def forgive(state: "State", node: str) -> None:
    def change(retry: Retry) -> Retry:
        return replace(retry, avoid=_without(retry.avoid, node), failed_on=_without(retry.failed_on, node))

    _change_all(state, change)


def forget(job: Job) -> None:
    """For when the other nodes that it was to have may no longer suit it. Its next failure will tell."""
    _change(job, _anywhere)


def forget_all(state: "State") -> None:
    _change_all(state, _anywhere)


def _anywhere(retry: Retry) -> Retry:
    return replace(retry, avoid=())


def _change_all(state: "State", change: Callable[[Retry], Retry]) -> None:
    for number in sorted(state.avoiding):
        job = state.jobs[number]
        _change(job, change)
        if not avoids_any(job):
            state.avoiding.remove(number)
        state.on_change(job)


def _change(job: Job, change: Callable[[Retry], Retry]) -> None:
    if job.members:
        for index, past in job.members.requeued.items():
            if past.retry and past.retry.avoid:
                job.members.requeued[index] = replace(past, retry=change(past.retry))
    elif job.waits and job.retry and job.retry.avoid:
        job.retry = change(job.retry)


def _without(nodes: tuple[str, ...], node: str) -> tuple[str, ...]:
    return tuple(name for name in nodes if name != node)
