"""Lists of jobs, searched, filtered and paged here so that a browser gets only what it shows."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from batchbus.ids import WHOLE
from batchbus.model.job import Job
from batchbus_aggregator.archive import WHOLE_JOBS
from batchbus_aggregator.web.panels.reading import Data, Reading
from batchbus_aggregator.web.query import PAGE_ROWS

OVER = {"finished": "", "failed": " AND NOT succeeded"}
_NEXT_ROWS = 6
# History has no column of names, so a search must unpack each record.
_MOST_SEARCHED = 20_000


async def job_list(reading: Reading) -> Data:
    if reading.query.state in OVER:
        return await _finished(reading)
    found = await _live(reading)
    return reading.query.paging(len(found)) | {"rows": await reading.rows(j.key for j in reading.query.rows_of(found))}


async def next_jobs(reading: Reading) -> Data:
    reading.query = replace(reading.query, state="waiting", sort="start")
    return {"rows": await reading.rows(job.key for job in (await _live(reading))[:_NEXT_ROWS])}


async def _live(reading: Reading) -> list[Job]:
    query, letter = reading.query, reading.explainer.views.letter
    tests: dict[str, Callable[[Job], object]] = {
        "running": lambda job: job.run or (job.members and job.members.running),
        "waiting": lambda job: job.waits,
        "held": lambda job: letter(job) == "H",
    }
    found: list[Job] = []
    async for jobs in reading.stint.batches(reading.live_jobs()):
        found += reading.matching(filter(tests.get(query.state), jobs))
    if query.sort == "newest":
        found.reverse()
    elif query.sort == "start":
        starts = reading.forecast.latest.starts if reading.forecast.latest else {}
        found.sort(key=lambda job: job.run.started if job.run else starts.get((job.id, WHOLE), math.inf))
    return found


async def _finished(reading: Reading) -> Data:
    """The latest first."""
    query, archive = reading.query, reading.model.archive
    where = WHOLE_JOBS + OVER[query.state] + " AND user = :user" * bool(query.user)
    where += " AND queue = :queue" * bool(query.queue)
    values = {"user": query.user, "queue": query.queue}

    async def numbers(first: int, most: int) -> list[int]:
        # The index by job would have SQLite sort all of history.
        sql = f"SELECT job FROM records NOT INDEXED WHERE {where} ORDER BY serial DESC LIMIT :most OFFSET :first"
        return [number for (number,) in await reading.history(sql, values | {"first": first, "most": most})]

    ((total,),) = await reading.history(f"SELECT count(*) FROM records WHERE {where}", values)
    if not query.q:
        shown = await numbers(query.first_row(total), PAGE_ROWS)
        return query.paging(total) | {"rows": await reading.rows((number, WHOLE) for number in shown)}
    found: list[int] = []
    async for batch in reading.stint.batches(await numbers(0, _MOST_SEARCHED)):
        found += (job.id for job in reading.matching(record.job for record in map(archive.find, batch) if record))
    rows = await reading.rows((number, WHOLE) for number in query.rows_of(found))
    return query.paging(len(found)) | {"rows": rows, "searched": _MOST_SEARCHED * (total > _MOST_SEARCHED)}
