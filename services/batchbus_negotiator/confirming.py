"""Confirms what the planner proposes. Where the state has moved on since, the same code works it out again here."""

from msgspec.structs import replace

from batchbus.api import Problem
from batchbus.clock import TOLERANCE_SECONDS
from batchbus.messages import events
from batchbus.model.job import Origin
from batchbus.model.reservation import Denial, Reservation
from batchbus.refusal import Refused
from batchbus.reserving.proposing import planning_time, propose, still_fits
from batchbus.reserving.repairing import all_fit, repair
from batchbus.scheduling.transaction import Transaction
from batchbus.state.cluster import State
from batchbus.state.ownership import reservation_to_change


def confirm(transaction: Transaction, command: events.Reserve) -> None:
    state, origin = transaction.state, command.origin
    try:
        owner = reservation_to_change(state, command.reservation, origin).origin if command.reservation else origin
    except Refused as refused:
        transaction.make(events.Verdict(origin, [Problem.of(refused)]))
        return
    number, now = command.reservation or _next_number(state, origin), planning_time(origin, transaction.now)
    wanted = Reservation(number, owner, command.definition, command.bookings)
    outcome = command.denial or command.bookings
    if not command.denial and not (
        command.bookings and command.bookings[0].start >= int(now) and still_fits(state, now, wanted)
    ):
        outcome = propose(state, now, replace(wanted, bookings=[]))
    if not isinstance(outcome, Denial):
        transaction.make(events.Booked(number, origin, command.definition, outcome))
    transaction.make(events.Verdict(origin, [], number, outcome if isinstance(outcome, Denial) else None))


def _next_number(state: State, origin: Origin) -> int:
    """A request from before a restore gets the number that it had then, which its jobs name."""
    restored = state.restored
    least = restored.next_reservation if restored and origin.time >= restored.time else 0
    return max(state.calendar.last_id + 1, least)


def confirm_repair(transaction: Transaction, command: events.Repair) -> None:
    state, now = transaction.state, transaction.now
    # A planner whose clock differs from ours has its own idea of what is past, and of how long nodes have been away.
    timely = abs(command.origin.time - now) <= TOLERANCE_SECONDS
    current = timely and command.version == state.calendar.version and all_fit(state, now, command.changes)
    for change in command.changes if current else repair(state, now)[0]:
        anything_left = any(booking.end > now for booking in change.bookings)
        transaction.make(change if anything_left else events.Unbooked(change.reservation, "given_up", change.why))
