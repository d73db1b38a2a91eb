"""Answers queries a page at a time, so that no reply passes the limit."""

from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
from msgspec import Raw

from batchbus import api, limits
from batchbus.ids import WHOLE, parse_reservation_id, unknown_reservation
from batchbus.model.index_set import Effort, IndexSet
from batchbus.model.job import Job
from batchbus.refusal import Code, Refused, quoted
from batchbus.state.reservation_views import reservation_view
from batchbus_aggregator.accounting import ended_in
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews, node_view

# An item, or None for one that the query passes over, with the cursor that resumes after it.
Item = tuple[api.Cursor, api.JobView | api.NodeView | api.ReservationView | api.Problem | None]
_MOST_EXAMINED = 100_000
_ENCODER = msgspec.json.Encoder()


def job_page(model: ReadModel, query: api.JobQuery, views: JobViews) -> dict[str, object]:
    """An api.JobPage."""
    queue = None if query.queue is None or query.queue.startswith("@") else model.state.catalog.find_queue(query.queue)

    def shown(job: Job | api.Problem) -> api.JobView | api.Problem | None:
        if isinstance(job, api.Problem):
            return job
        wanted = (
            (query.finished or not job.outcome or job.id in model.state.jobs)
            and (queue is None or job.request.queue == queue.name)
            and (query.users is None or job.origin.user in query.users)
            and (query.states is None or views.letter(job) in query.states)
        )
        return views.view(job, query.full, query.size) if wanted else None

    return _page(
        model, "jobs", ((cursor, shown(job)) for cursor, job in _jobs(model, query, queue.name if queue else None))
    )


def _jobs(model: ReadModel, query: api.JobQuery, queue: str | None) -> Iterator[tuple[api.Cursor, Job | api.Problem]]:
    """A cursor is a job's number, or its place among the ids asked for, and then a member's index."""
    after = query.after or (0, WHOLE - 1)
    if query.ids is None:
        first = max(after[0], 1)
        users = query.users
        for job in model.all_jobs(first, users, queue) if query.finished else model.live_jobs_of(users, first):
            yield from _with_members(model, job, job.id, None, query.members, after)
        return
    effort = Effort(limits.RANGE_WORK)
    for place, text in enumerate(query.ids[after[0] :], after[0]):
        try:
            job, indices = model.named(text, effort)
            if job.outcome and not query.finished:
                name = job.name_on(model.state.catalog.name)
                raise Refused(
                    Code.FINISHED, f"{name} Job has finished, use -x or -H to obtain historical job information"
                )
        except Refused as refused:
            if (place, WHOLE) > after:
                yield (place, WHOLE), api.Problem.of(refused)
        else:
            yield from _with_members(model, job, place, indices, query.members, after)


def _with_members(
    model: ReadModel, job: Job, place: int, named: IndexSet | None, members: bool, after: api.Cursor
) -> Iterator[tuple[api.Cursor, Job]]:
    if named is None and (place, WHOLE) > after:
        yield (place, WHOLE), job
    if job.members and (members or named):
        for index in (named or job.members.every).after(after[1] if place == after[0] else WHOLE):
            yield (place, index), model.member(job, index)


def history_page(model: ReadModel, query: api.HistoryQuery) -> dict[str, object]:
    """An api.JobPage."""
    views = JobViews(model)
    return _page(model, "jobs", ((cursor, views.view(job, full=True)) for cursor, job in ended_in(model, query)))


def node_page(model: ReadModel, query: api.NodeQuery) -> dict[str, object]:
    """An api.NodePage."""
    nodes = model.state.nodes
    first = query.after[0] + 1 if query.after else 0

    def shown(name: str) -> api.NodeView | api.Problem:
        if name not in nodes:
            return api.Problem.of(Refused(Code.UNKNOWN_NODE, f"Unknown node {quoted(name)}"))
        return node_view(model, nodes[name])

    names = list(nodes) if query.names is None else query.names
    return _page(model, "nodes", (((place, 0), shown(name)) for place, name in enumerate(names[first:], first)))


def reservation_page(model: ReadModel, query: api.ReservationQuery) -> dict[str, object]:
    """An api.ReservationPage. One that is asked for by its id is shown even if it is over."""
    state, first = model.state, query.after[0] + 1 if query.after else 0
    calendar, server = state.calendar, state.catalog.name

    def shown(text: str) -> api.ReservationView | api.Problem:
        try:
            number = parse_reservation_id(text, server)
            if reservation := calendar.live.get(number) or calendar.ended.get(number):
                return reservation_view(state, reservation, model.now)
            raise unknown_reservation(text, server)
        except Refused as refused:
            return api.Problem.of(refused)

    numbers = sorted([*calendar.live, *(calendar.ended if query.finished else ())])
    places = enumerate(query.ids) if query.ids is not None else ((number, f"R{number}") for number in numbers)
    return _page(model, "reservations", (((place, 0), shown(text)) for place, text in places if place >= first))


def _page(model: ReadModel, field: str, items: Iterable[Item]) -> dict[str, object]:
    found: list[Raw] = []
    refusals: list[Raw] = []
    room, last, examined = limits.REPLY_BYTES - 1024, None, 0
    for cursor, item in islice(items, _MOST_EXAMINED):
        if item is not None:
            data = _ENCODER.encode(item)
            room -= len(data) + 1
            if room < 0 and last:
                break
            (refusals if isinstance(item, api.Problem) else found).append(Raw(data))
        last, examined = cursor, examined + 1
    else:
        last = last if examined == _MOST_EXAMINED else None
    return {"server": model.state.catalog.name, field: found, "refusals": refusals, "next": last}
