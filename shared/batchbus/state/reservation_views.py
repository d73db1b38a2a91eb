"""Reservations as clients see them."""

from collections import Counter

from batchbus import api
from batchbus.ids import reservation_id
from batchbus.model.reservation import Booking, Reservation
from batchbus.model.resources import resource_list
from batchbus.state.cluster import State

_MOST_SHOWN = 1200
_MOST_NODES = 20_000


def booking_views(state: State, bookings: list[Booking]) -> list[api.BookingView]:
    """Those with the same times are shown as one."""
    merged: dict[tuple[int, int], dict[str, Counter[str]]] = {}
    for booking in bookings:
        for node, amounts in booking.amounts.items():
            merged.setdefault((booking.start, booking.end), {}).setdefault(node, Counter()).update(amounts)
    views, room = [], _MOST_NODES
    for (start, end), nodes in sorted(merged.items())[:_MOST_SHOWN]:
        shown = {node: resource_list(state.catalog.resources, +amounts) for node, amounts in nodes.items()}
        views.append(api.BookingView(start, end, shown))
        if (room := room - len(nodes)) <= 0:
            break
    return views


def reservation_view(state: State, reservation: Reservation, now: float) -> api.ReservationView:
    definition, origin = reservation.definition, reservation.origin
    ahead = [booking for booking in reservation.bookings if booking.end > now and not reservation.ending]
    # The times shown are those of the present or next occurrence, or else of the last.
    index = (ahead or reservation.bookings[-1:] or [Booking(0, 0, {})])[0].occurrence
    present = [(b.start, b.end) for b in reservation.bookings if b.occurrence == index] or [definition.windows[index]]
    degraded = definition.maintenance is None and any(not state.nodes[n].usable for b in ahead for n in b.amounts)
    running = any(booking.start <= now for booking in ahead)
    return api.ReservationView(
        id=reservation_id(reservation.id, state.catalog.name),
        name=definition.name,
        owner=origin.user,
        host=origin.host,
        state=reservation.ending or ("degraded" if degraded else "running" if running else "confirmed"),
        start=min(start for start, _ in present),
        end=max(end for _, end in present),
        users=definition.users,
        resource_list=resource_list(
            state.catalog.resources, definition.stages[0].gang.totals if definition.stages else {}
        ),
        occurrence=index + 1,
        occurrences=len(definition.windows),
        recurrence=definition.recurrence,
        timezone=definition.timezone,
        bookings=booking_views(state, ahead),
        history=[api.Happening(*entry) for entry in reservation.history],
    )
