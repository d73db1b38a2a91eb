"""A request for a reservation as a command, and its outcome as a reply."""

import msgspec

from batchbus import api
from batchbus.bus.connection import Bus, NoReply
from batchbus.feasibility.pending_reasons import first_few
from batchbus.ids import parse_reservation_id, reservation_id
from batchbus.messages import dry_run, events
from batchbus.model.job import Origin
from batchbus.model.reservation import Denial, Reservation
from batchbus.pbs.option_values import plain
from batchbus.refusal import Code, Refused, internal_fault
from batchbus.state.cluster import State
from batchbus.state.ownership import reservation_to_change
from batchbus.state.reservation_views import booking_views
from batchbus_router.reservation_request import define
from batchbus_router.routing import Routing

_DRY_RUN_SECONDS = 8


def admit_reservation(routing: Routing, state: State, origin: Origin, request: api.Reserve) -> events.Reserve:
    plain(origin.host)
    number = parse_reservation_id(request.id, state.catalog.name) if request.id else 0
    owner = reservation_to_change(state, number, origin).origin.user if number else origin.user
    return events.Reserve(origin, define(routing, origin, owner, request, state.usable_capacity()["ncpus"]), number)


async def ask_for_dry_run(bus: Bus, command: events.Reserve) -> events.Proposal | events.Failed:
    try:
        reply = await bus.request(dry_run.SUBJECT, msgspec.msgpack.encode(command), _DRY_RUN_SECONDS)
    except NoReply:
        raise Refused(Code.UNAVAILABLE, "the planner, which works out a dry run, is down or behind") from None
    return dry_run.REPLIES.decode(reply)


def dry_run_answer(state: State, command: events.Reserve, proposal: events.Proposal | events.Failed) -> api.Reserved:
    if isinstance(proposal, events.Failed):
        raise internal_fault(proposal.why)
    outcome = proposal.denial or Reservation(0, command.origin, proposal.definition, proposal.bookings)
    return answer(state, command.reservation, outcome)


def answer(state: State, number: int, outcome: Reservation | Denial | None) -> api.Reserved:
    """`outcome` is None for one that was granted and is already over."""
    name = reservation_id(number, state.catalog.name) if number else ""
    if isinstance(outcome, Denial):
        return api.Reserved(name, False, cause=outcome.cause, earliest=outcome.earliest)
    if outcome is None:
        return api.Reserved(name, True)
    notes = [] if outcome.definition.maintenance is None else _not_drained(state, outcome)
    return api.Reserved(name, True, booking_views(state, outcome.bookings), notes)


def _not_drained(state: State, maintenance: Reservation) -> list[str]:
    first = maintenance.bookings[0]
    jobs = {
        job
        for name in first.amounts
        for job in state.nodes[name].jobs.values()
        if job.run and job.run.end > first.start
    }
    ids = [job.name_on(state.catalog.name) for job in sorted(jobs, key=lambda job: job.key)]
    return [f"jobs that already run there may not have ended by then: {first_few(ids, 20)}"] * bool(ids)
