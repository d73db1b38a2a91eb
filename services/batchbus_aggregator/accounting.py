"""What was used over a period: whole days from the daily totals, their ends from history, and the jobs that run."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from batchbus import api
from batchbus.model.job import Job, Payer
from batchbus_aggregator.archive import ENDED_SINCE, cursor_of, serial_of
from batchbus_aggregator.daily_totals import TotalsImage
from batchbus_aggregator.read_model import ReadModel

_GIB = 1 << 30
# A run counts as a job only if it began at or after :began.
_SUMS = f"""
SELECT user, project, queue, sum(counts), sum(counts AND NOT succeeded), total(cpus * seconds), total(gpus * seconds),
    total(mem * seconds), total(cput * coalesce(seconds / (ended - started), 1)), total(counts * (started - submitted))
FROM (SELECT *, max(min(ended, :until) - max(started, :since), 0) AS seconds, final AND started >= :began AS counts
    FROM records WHERE {ENDED_SINCE} AND started < :until AND serial < :end)
GROUP BY user, project, queue
"""
Sums = tuple[Any, ...]  # As the rows of that query.


async def usage(model: ReadModel, query: api.UsageQuery) -> api.Usage:
    """A run counts for its part of the period, with all that it held."""
    now, kept_since, totals = model.now, model.kept_since, model.totals
    since, until = _period_known(model, query.since or kept_since, min(query.until or now, now))
    if since >= until:
        return api.Usage(model.state.catalog.name, since, until, kept_since, [])
    # The whole days. Today so far is one, as nothing ends after now.
    first: float = max(totals.edge_after(since), totals.since)
    last: float = totals.edge_after(until) if until == now else totals.edge_before(until)
    if first >= last:
        first = last = until
    # Read together, as a job may end while history is summed.
    running = [_running(model, job, since, until) for job in model.state.running.values()]
    image, end = totals.image(), serial_of(model.position + 1)
    sums = [*filter(None, running), *await asyncio.to_thread(_whole_days, image, first, last, first == since)]
    for start, stop, began in ((since, first, 0), (last, until, last)):
        if start < stop:
            sums += await model.archive.slow_query(_SUMS, {"since": start, "until": stop, "began": began, "end": end})
    return api.Usage(model.state.catalog.name, since, until, kept_since, _rows(sums, query))


def _period_known(model: ReadModel, since: float, until: float) -> tuple[float, float]:
    """The nearest period that can be totalled in full. Where single jobs have expired, that ends at a midnight."""
    kept_since, totals = model.kept_since, model.totals
    since = max(since, min(kept_since, totals.since))
    if since < kept_since and since < until:
        since = min(totals.nearest_edge(since), totals.edge_before(until - 1))
        if until < model.now and totals.edge_before(until) < kept_since:
            until = min(max(totals.nearest_edge(until), totals.edge_after(since + 1)), model.now)
    return since, until


def _whole_days(image: TotalsImage, first: float, last: float, from_the_start: bool) -> list[Sums]:
    totals: dict[Payer, list[float]] = {}
    for start, payer, day in image.days(first, last):
        used = day.cpu_seconds, day.gpu_seconds, day.byte_seconds, day.cput
        _add(totals, payer, (day.began.jobs, day.began.failed, *used, day.began.waited))
        if from_the_start and start == first:
            _add(totals, payer, (day.carried.jobs, day.carried.failed, 0, 0, 0, 0, day.carried.waited))
    return [(*payer, *total) for payer, total in totals.items()]


def _add(totals: dict[Any, list[float]], key: tuple[str, ...], sums: Sequence[float]) -> None:
    total = totals.setdefault(key, [0] * len(sums))
    total[:] = (a + b for a, b in zip(total, sums, strict=True))


def _rows(sums: list[Sums], query: api.UsageQuery) -> list[api.UsageRow]:
    totals: dict[tuple[str, ...], list[float]] = {}
    for user, project, queue, *figures in sums:
        names = {"user": user, "project": project, "queue": queue}
        _add(totals, tuple(names[field] for field in query.by), figures)
    return [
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


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)


def _running(model: ReadModel, job: Job, since: float, until: float) -> Sums | None:
    assert job.run
    started = job.run.started
    if (seconds := until - max(started, since)) <= 0:
        return None
    amounts = (job.run.usage.get(name, 0) * seconds for name in ("ncpus", "ngpus", "mem"))
    cput = model.used_so_far(job)[0] * seconds / (model.now - started)
    return *job.payer, 1, 0, *amounts, cput, started - job.origin.time


def ended_in(model: ReadModel, query: api.HistoryQuery) -> Iterator[tuple[api.Cursor, Job]]:
    """Every job and cut-off run that was submitted before the period's end, and ended after its start."""
    values = {"since": query.since, "until": query.until or model.now}
    after = serial_of(*query.after) if query.after else (model.archive.first_since(query.since) or 1 << 62) - 1
    # A router's clock may be ahead of the negotiator's.
    for record in model.archive.records("ended >= :since AND min(submitted, ended) < :until", values, after=after):
        yield cursor_of(record.serial), record.job
