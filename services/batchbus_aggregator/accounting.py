"""What was used over a period, from history and from the jobs that still run."""

from collections.abc import Iterator
from typing import Any

from batchbus import api
from batchbus.jobs import Job
from batchbus_aggregator.archive import ENDED_SINCE, cursor_of, serial_of
from batchbus_aggregator.picture import Picture

_GIB = 1 << 30
_SUMS = f"""
SELECT user, project, queue, sum(final), sum(final AND NOT succeeded), total(cpus * seconds), total(gpus * seconds),
    total(mem * seconds), total(cput * coalesce(seconds / (ended - started), 1)), total(final * (started - submitted))
FROM (SELECT *, max(min(ended, :until) - max(started, :since), 0) AS seconds FROM records
    WHERE {ENDED_SINCE} AND started < :until AND serial < :end)
GROUP BY user, project, queue
"""


async def usage(picture: Picture, query: api.UsageQuery) -> api.Usage:
    """A run counts for its part of the period, with all that it held."""
    kept_since = picture.now - picture.state.catalog.history
    since, until = query.since or kept_since, min(query.until or picture.now, picture.now)
    # Read together, as a job may end while history is summed.
    running = [_running(picture, job, since, until) for job in picture.state.running.values()]
    values = {"since": since, "until": until, "end": serial_of(picture.position + 1)}
    finished = await picture.archive.slow_query(_SUMS, values)
    totals: dict[tuple[str, ...], list[float]] = {}
    for user, project, queue, *sums in (*finished, *filter(None, running)):
        names = {"user": user, "project": project, "queue": queue}
        total = totals.setdefault(tuple(names[field] for field in query.by), [0] * len(sums))
        total[:] = (a + b for a, b in zip(total, sums, strict=True))
    rows = [
        api.UsageRow(
            dict(zip(query.by, key, strict=True)),
            int(jobs),
            int(failed),
            _hours(cpus),
            _hours(gpus),
            _hours(mem / _GIB),
            _hours(cput),
            round(waited / jobs, 3) if jobs else 0,
        )
        for key, (jobs, failed, cpus, gpus, mem, cput, waited) in sorted(totals.items())
    ]
    return api.Usage(picture.state.catalog.name, since, until, kept_since, rows)


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)


def _running(picture: Picture, job: Job, since: float, until: float) -> tuple[Any, ...] | None:
    assert job.run
    started, held = job.run.started, picture.held_by_node(job)
    if (seconds := until - max(started, since)) <= 0:
        return None
    amounts = (job.run.usage.get(name, 0) * seconds for name in ("ncpus", "ngpus", "mem"))
    cput = held.cput * seconds / (picture.now - started) if held else 0
    return job.origin.user, job.spec.project, job.request.queue, 1, 0, *amounts, cput, started - job.origin.time


def ended_in(picture: Picture, query: api.HistoryQuery) -> Iterator[tuple[api.Cursor, Job]]:
    """Every job and cut-off run that was submitted before the period's end, and ended after its start."""
    values = {"since": query.since, "until": query.until or picture.now}
    after = serial_of(*query.after) if query.after else (picture.archive.first_since(query.since) or 1 << 62) - 1
    for record in picture.archive.records("ended >= :since AND submitted < :until", values, after=after):
        yield cursor_of(record.serial), record.job
