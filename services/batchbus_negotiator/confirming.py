"""Confirms what the planner proposes, and turns it back where the state has moved on since."""

from msgspec.structs import replace

from batchbus.api import Problem
from batchbus.clock import TOLERANCE_SECONDS
from batchbus.feasibility.reservation_plan import all_fit, maintenance_bookings, planning_time, still_fits
from batchbus.messages import events
from batchbus.model.job import Origin
from batchbus.model.reservation import Denial, Reservation
from batchbus.refusal import Refused
from batchbus.scheduling.transaction import Transaction
from batchbus.state.cluster import State
from batchbus.state.ownership import reservation_to_change

_MOST_TRIES = 20
_ALWAYS_STALE = Denial(
    f"the room was taken or past each of the {_MOST_TRIES} times that it was found: give it a later start, "
    "and see that batchbus status shows no clock as wrong"
)


def ask_for_proposal(transaction: Transaction, request: events.Reserve) -> None:
    if _owner(transaction, request):
        transaction.make(
            events.ProposalWanted(request, request.reservation or _next_number(transaction.state, request.origin))
        )


def confirm(transaction: Transaction, proposal: events.Proposal) -> None:
    state, origin = transaction.state, proposal.origin
    wanted = state.calendar.wanted.get(origin.request)
    if wanted is None or wanted.tries != proposal.tries:
        return  # Two planners have answered.
    owner = _owner(transaction, wanted.request)
    if owner is None:
        return
    outcome = proposal.denial or proposal.bookings
    if proposal.definition.maintenance is not None:
        outcome = maintenance_bookings(state, proposal.definition)
    elif not proposal.denial:
        now = planning_time(origin, transaction.now)
        proposed = Reservation(wanted.reservation, owner, proposal.definition, proposal.bookings)
        if proposal.bookings[0].start < int(now) or not still_fits(state, now, proposed):
            if wanted.tries + 1 < _MOST_TRIES:
                transaction.make(replace(wanted, tries=wanted.tries + 1))
                return
            outcome = _ALWAYS_STALE
    if isinstance(outcome, Denial):
        transaction.make(events.Verdict(origin, [], wanted.reservation, outcome))
    else:
        transaction.make(events.Booked(wanted.reservation, origin, proposal.definition, outcome))
        transaction.make(events.Verdict(origin, [], wanted.reservation))


def confirm_repair(transaction: Transaction, command: events.Repair) -> None:
    """One that is stale is dropped. The planner sees that the plan still needs it, and proposes another."""
    state, now = transaction.state, transaction.now
    # A planner whose clock differs from ours has its own idea of what is past, and of how long nodes have been away.
    timely = abs(command.origin.time - now) <= TOLERANCE_SECONDS
    if timely and command.version == state.calendar.version and all_fit(state, now, command.changes):
        for change in command.changes:
            anything_left = any(booking.end > now for booking in change.bookings)
            transaction.make(change if anything_left else events.Unbooked(change.reservation, "given_up", change.why))


def _owner(transaction: Transaction, request: events.Reserve) -> Origin | None:
    """None if the request has been refused."""
    if not request.reservation:
        return request.origin
    try:
        return reservation_to_change(transaction.state, request.reservation, request.origin).origin
    except Refused as refused:
        transaction.make(events.Verdict(request.origin, [Problem.of(refused)]))
        return None


def _next_number(state: State, origin: Origin) -> int:
    """A request from before a restore gets the number that it had then, which its jobs name."""
    restored = state.restored
    least = restored.next_reservation if restored and origin.time >= restored.time else 0
    return max(state.calendar.last_id + 1, least)
