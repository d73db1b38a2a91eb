"""How much jobs held over time. It is summed from history, so a restart or another replica gives the same."""

import math

from batchbus_aggregator.archive import ENDED_SINCE, serial_of
from batchbus_aggregator.web.panels.reading import Data, Reading
from batchbus_aggregator.web.query import SPANS

_BUCKETS = 120
_COLUMNS = {"ncpus": "cpus", "mem": "mem", "ngpus": "gpus"}
# Runs that begin in one bucket and end in one bucket add up as one. Times are in buckets, from the first.
_SUMS = f"""
SELECT CAST(a AS INTEGER), CAST(b AS INTEGER), total(amount), total(amount * a), total(amount * b)
FROM (SELECT {{}} AS amount, (max(started, :since) - :since) / :width AS a, (min(ended, :until) - :since) / :width AS b
    FROM records WHERE {ENDED_SINCE} AND started < :until AND serial < :end)
GROUP BY 1, 2
"""


async def utilisation(reading: Reading) -> Data:
    model, resource = reading.model, reading.query.resource
    until = model.now
    # Read together, as a job may end while history is summed.
    runs, end = [job.run for job in reading.state.running.values() if job.run], serial_of(model.position + 1)
    span = SPANS.get(reading.query.span) or _fitting_span(reading, min((run.started for run in runs), default=until))
    width = span / _BUCKETS
    # Edges that stay put keep the past from shimmering at each update.
    since = (math.ceil(until / width) - _BUCKETS) * width
    last = (until - since) / width
    values = {"since": since, "until": until, "width": width, "end": end}
    sums = await reading.history(_SUMS.format(_COLUMNS[resource]), values)
    # For each bucket: by how much the level changes in it, and how much of the bucket came before those changes.
    rises, early = [0.0] * (_BUCKETS + 1), [0.0] * (_BUCKETS + 1)

    def change(bucket: int, amount: float, weighted_time: float) -> None:
        rises[bucket] += amount
        early[bucket] += weighted_time - amount * bucket

    for first, final, amount, starts, ends in sums:
        change(first, amount, starts)
        change(final, -amount, -ends)
    async for batch in reading.stint.batches(runs):
        for run in batch:
            amount, start = run.usage.get(resource, 0), min(max(run.started - since, 0) / width, last)
            change(int(start), amount, amount * start)
    level, means = 0.0, []
    for bucket in range(_BUCKETS):
        level += rises[bucket]
        elapsed = min(last - bucket, 1)
        means.append(round(max(level - early[bucket] / elapsed, 0), 3))
    capacity = reading.state.shares.capacity.get(resource, 0)
    return {"resource": resource, "since": since, "width": width, "means": means, "capacity": capacity}


def _fitting_span(reading: Reading, first_start: float) -> int:
    """The shortest that shows all that has run, up to a day."""
    oldest = reading.model.archive.query("SELECT coalesce(started, ended) FROM records ORDER BY serial LIMIT 1", {})
    age = reading.model.now - min([first_start, *(start for (start,) in oldest)])
    return min(span for span in SPANS.values() if span >= min(age, SPANS["24h"]))
