"""A user's job events after a cursor, which every replica understands.

Changes of state come from memory, and a client that falls far behind misses some. Ends come from history, so none is.
"""

import heapq
from collections.abc import Iterator
from itertools import islice, takewhile
from operator import itemgetter

from batchbus import api
from batchbus.ids import format_id
from batchbus_aggregator.archive import cursor_of, serial_of
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews

_MOST_EVENTS = 1000


def cursor_at(model: ReadModel, moment: float) -> api.Cursor:
    """Just before the first event since then."""
    first = model.archive.first_since(moment)
    newer = takewhile(lambda change: change.time >= moment, reversed(model.changes))
    return cursor_of(min([first or serial_of(model.position + 1), *(change.serial for change in newer)]) - 1)


def events_after(model: ReadModel, user: str, after: api.Cursor) -> api.Watched:
    latest = serial_of(model.position + 1) - 1
    start = serial_of(*after)
    if start >= latest:
        return api.Watched([], cursor_of(start))
    found = list(
        islice(heapq.merge(*(f(model, user, start) for f in (_changes, _ends)), key=itemgetter(0)), _MOST_EVENTS)
    )
    return api.Watched([event for _, event in found], cursor_of(found[-1][0] if len(found) == _MOST_EVENTS else latest))


def _changes(model: ReadModel, user: str, start: int) -> Iterator[tuple[int, api.JobEvent]]:
    server = model.state.catalog.name
    newer = list(takewhile(lambda change: change.serial > start, reversed(model.changes)))
    for change in reversed(newer):
        # An array changes with each of its members, which have events of their own.
        if change.owner == user and change.letter != "B":
            job_id = format_id(change.job, server, change.index, change.array)
            yield change.serial, api.JobEvent(cursor_of(change.serial), change.time, job_id, change.name, change.letter)


def _ends(model: ReadModel, user: str, start: int) -> Iterator[tuple[int, api.JobEvent]]:
    views, values = JobViews(model), {"user": user, "end": serial_of(model.position + 1)}
    for record in model.archive.records("final AND user = :user AND serial < :end", values, after=start):
        view, cursor = views.view(record.job), cursor_of(record.serial)
        ending = view.comment, view.cause, view.exit_status
        yield record.serial, api.JobEvent(cursor, record.job.modified, view.id, view.name, "F", *ending)
