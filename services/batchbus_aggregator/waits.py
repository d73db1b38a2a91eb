"""Answers a wait once its jobs have finished."""

import asyncio
from collections.abc import Iterator
from itertools import islice

from batchbus import api, limits
from batchbus.ids import WHOLE
from batchbus.model.index_set import Effort
from batchbus.model.job import Job, JobKey
from batchbus.state.ownership import unknown_job
from batchbus_aggregator.archive import WHOLE_JOBS
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews

_MOST_FAILURES_LISTED = 100
_OWN = f"{WHOLE_JOBS} AND user = :user AND job <= :through"


async def wait_for(follower: Follower, user: str, wait: api.Wait) -> api.Waited:
    model = await follower.current()
    through = model.last_id if wait.through is None else min(max(wait.through, 0), model.last_id)
    if wait.ids is None:
        # The last first: by its end most of the others have ended too, and need no wake-up each.
        keys = [job.key for job in model.live_jobs_of([user]) if job.id <= through][::-1]
    else:
        keys = list(islice(_keys(model, wait.ids), limits.IDS_PER_REQUEST + 1))
        limits.check("the wait", len(keys), limits.IDS_PER_REQUEST, "or more jobs", "wait for the whole array")
    try:
        async with asyncio.timeout(wait.timeout):
            for number, index in keys:
                while _is_live(model, number, index):
                    await follower.change_of(number)
    except TimeoutError:
        return api.Waited(False, through)
    if wait.ids is None:
        values = {"user": user, "through": through}
        counting = f"SELECT count(*), total(succeeded) FROM records INDEXED BY records_by_user WHERE {_OWN}"
        ((count, succeeded),) = await model.archive.slow_query(counting, values)
        failed = model.archive.records(f"{_OWN} AND NOT succeeded", values, "job")
        jobs = [record.job for record in islice(failed, min(count - int(succeeded), _MOST_FAILURES_LISTED))]
    else:
        jobs = [_find(model, *key) for key in keys]
        count, succeeded = len(jobs), sum(bool(job.outcome and job.outcome.succeeded) for job in jobs)
    return api.Waited(True, through, int(succeeded), count - int(succeeded), list(map(JobViews(model).view, jobs)))


def _keys(model: ReadModel, ids: list[str]) -> Iterator[JobKey]:
    effort = Effort(limits.RANGE_WORK)
    for text in ids:
        job, indices = model.named(text, effort)
        yield from ((job.id, index) for index in indices) if indices else [job.key]


def _is_live(model: ReadModel, number: int, index: int) -> bool:
    job = model.state.jobs.get(number) or model.undecided.get(number)
    if job and job.members and index != WHOLE:
        return index in job.members.running or index in job.members.waiting
    return job is not None


def _find(model: ReadModel, number: int, index: int) -> Job:
    if (job := model.job(number)) is None:
        raise unknown_job(number, model.state.catalog.name)
    return job if index == WHOLE else model.member(job, index)
