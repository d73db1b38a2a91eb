"""Gives a definition its bookings, or says why not and what would work."""

import math

from msgspec.structs import replace

from batchbus.feasibility.pending_reasons import clock, shortage_in_words
from batchbus.feasibility.reservation_plan import maintenance_bookings, planning_time
from batchbus.messages.events import Proposal, Reserve
from batchbus.model.job import NO_LIMIT
from batchbus.model.normalise import normalise_request
from batchbus.model.reservation import POOL, Booking, Definition, Denial, Preference, Reservation, Stage, Track
from batchbus.model.resources import format_value
from batchbus.placement.first_fit import place, shortage, whole_room
from batchbus.state.cluster import State
from batchbus.units import format_duration
from batchbus_planner.search.arranging import Arranger
from batchbus_planner.search.slots import SearchPlan

_AVERAGE_TRIES = 100


def _normalised(definition: Definition, state: State) -> Definition:
    """What is reserved is what jobs will really be given: rounded chunks, for whole steps of time."""
    allocation, step = state.catalog.allocation_for(definition.queue), state.catalog.reservations.step
    stages = [
        Stage(normalise_request(s.gang, allocation), s.gangs, -(-s.duration // step) * step) for s in definition.stages
    ]
    return replace(definition, stages=stages)


def proposal_for(state: State, now: float, command: Reserve, tries: int = 0) -> Proposal:
    definition, old = _normalised(command.definition, state), state.calendar.live.get(command.reservation)
    wanted = Reservation(command.reservation, old.origin if old else command.origin, definition, [])
    outcome = _propose(state, planning_time(command.origin, now), wanted)
    if isinstance(outcome, Denial):
        return Proposal(command.origin, tries, definition, denial=outcome)
    return Proposal(command.origin, tries, definition, outcome)


def _plan_without(state: State, now: float, reservation: Reservation) -> SearchPlan:
    """An update may reuse the room of what it replaces, and goes to the same nodes if it can."""
    plan = SearchPlan(state, now)
    if old := state.calendar.live.get(reservation.id):
        plan.book(old, old.bookings, -1)
        own = {name for booking in old.bookings for name in booking.amounts}
        plan.familiar = old.held_at(now)
        plan.nodes = sorted(plan.nodes, key=lambda node: node.name not in own)
    return plan


def _propose(state: State, now: float, reservation: Reservation) -> list[Booking] | Denial:
    """`reservation` has a normalised definition, and its bookings are not looked at."""
    definition = reservation.definition
    if definition.maintenance is not None:
        return maintenance_bookings(state, definition)
    plan = _plan_without(state, now, reservation)
    bookings: list[Booking] = []
    for number, (arrival, deadline) in enumerate(definition.windows):
        found, cause = _acceptable(plan, reservation, number, definition.prefer, arrival, deadline)
        if not found:
            return _denial(plan, reservation, number, cause)
        bookings += found
        if number + 1 < len(definition.windows):
            plan.book(reservation, found)
    return bookings


def _acceptable(
    plan: SearchPlan, reservation: Reservation, number: int, prefer: Preference, arrival: float, deadline: float
) -> tuple[list[Booking] | None, str]:
    """Where an arrangement meets an objection, the window is narrowed past it. Gives the objection if none will do."""
    cause, stride = "", math.ceil(2 * plan.rules.window / _AVERAGE_TRIES)
    for _ in range(_AVERAGE_TRIES):
        if not (found := Arranger(plan, reservation, number, prefer).arrange(arrival, deadline)):
            break
        if not (cause := _objection(plan, reservation, found)):
            return found, ""
        if prefer == "latest":
            deadline = max(booking.end for booking in found) - stride
        else:
            arrival = found[0].start + stride
    return None, cause


def _objection(plan: SearchPlan, reservation: Reservation, bookings: list[Booking]) -> str:
    """What the search does not see: the average, and the whole of nodes that are taken exclusively."""
    rules, user = plan.rules, reservation.origin.user
    if rules.average >= 100 and not any(stage.gang.place.exclusive for stage in reservation.definition.stages):
        return ""
    plan.book(reservation, bookings)
    excess, average = plan.excess(reservation, bookings), plan.above_average(reservation, bookings)
    plan.book(reservation, bookings, -1)
    if average:
        window = format_duration(rules.window)
        return f"{user} would have over {rules.average:g}% of the plan's {average}, averaged over {window}"
    return f"its whole nodes come to more {excess[1]} than {_whose(plan, excess[0])} has free" if excess else ""


def _whose(plan: SearchPlan, track: Track) -> str:
    if track == POOL:
        return "the site"
    return f"the plan of queue {track[1]}" if track[0] == "plan" else f"one user's {plan.rules.instant:g}% of the plan"


def _impossible(plan: SearchPlan, reservation: Reservation, stage: Stage) -> str:
    gang, catalog = stage.gang, plan.state.catalog
    if not plan.nodes:
        return "no node is up"
    if place(gang, plan.nodes, whole_room) is None:
        short = shortage_in_words(shortage(gang, plan.nodes, whole_room), True, catalog)
        return f"a gang does not fit on the nodes that are up: {short}"
    for name, need in gang.usage.items():
        for track in [POOL] if name in gang.pooled else plan.totals(reservation) if name != "jobs" else ():
            if need > (most := plan.capacity(track).get(name, 0)):
                shown, has = (format_value(catalog.resources, name, amount) for amount in (need, most))
                return f"a gang needs {name}={shown}, and {_whose(plan, track)} is {has}"
    return ""


def _denial(plan: SearchPlan, reservation: Reservation, number: int, cause: str) -> Denial:
    definition = reservation.definition
    faults = [_impossible(plan, reservation, stage) for stage in definition.stages]
    if all(faults) if definition.order == "any" else any(faults):
        return Denial(next(filter(None, faults)))
    arrival, deadline = definition.windows[number]
    if not cause:
        plan.with_user_caps = False
        capped = plan.rules.instant < 100 and Arranger(plan, reservation, number, "earliest").arrange(arrival, deadline)
        plan.with_user_caps = True
        cause = (
            f"{reservation.origin.user} would have over {plan.rules.instant:g}% of the plan at once" if capped else ""
        )
    window = f"from {clock(max(arrival, plan.now))} to {clock(deadline)}"
    cause = cause or f"running jobs and other reservations leave no room {window}"
    found, objection = _acceptable(plan, reservation, number, "earliest", arrival, NO_LIMIT)
    which = f"occurrence {number + 1}: " * (len(definition.windows) > 1)
    if not found:
        why = "" if objection else ", as when jobs with no walltime hold the nodes"
        return Denial(f"{which}{cause}; no later time was found either{why}")
    start, end = found[0].start, max(booking.end for booking in found)
    if end - start > deadline - arrival:
        needs = f"its stages and waves take {format_duration(end - start)}, from {clock(start)} at the earliest"
        return Denial(f"{which}{needs}, so it needs a deadline of {clock(end)} or later")
    return Denial(f"{which}{cause}; the earliest start that would work is {clock(start)}", None if which else start)
