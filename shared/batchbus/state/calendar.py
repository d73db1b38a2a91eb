"""The part of the state that is about reservations: the live ones, and timelines of what they hold."""

import math

from msgspec.structs import replace

from batchbus.messages import events
from batchbus.model.reservation import Reservation, Track
from batchbus.model.timeline import Timeline

_MOST_HISTORY = 100
_MOST_ENDED = 1000


class Calendar:
    def __init__(self) -> None:
        self.live: dict[int, Reservation] = {}
        self.ended: dict[int, Reservation] = {}
        self.tracks: dict[Track, Timeline] = {}
        # The requests that wait for the planner, by user and key, the oldest first.
        self.wanted: dict[tuple[str, str], events.ProposalWanted] = {}
        self.last_id = 0
        self.version = 0  # Changes with all that a repair is worked out from, except running jobs.

    def copy(self) -> "Calendar":
        twin = Calendar()
        twin.live, twin.tracks = dict(self.live), {track: steps.copy() for track, steps in self.tracks.items()}
        twin.ended, twin.last_id, twin.version = dict(self.ended), self.last_id, self.version
        twin.wanted = dict(self.wanted)
        return twin

    def covers(self, number: int, node: str, time: float) -> bool:
        """Whether a job of that reservation is counted on the node's timeline, as part of a booking."""
        bookings = self.live[number].bookings if number in self.live else ()
        return any(booking.start <= time < booking.end and node in booking.amounts for booking in bookings)

    def apply(self, event: events.Booked | events.Rebooked | events.Unbooked, time: float, memory: int) -> set[Track]:
        """Gives the timelines that changed. What is past stays on them for `memory` seconds, for users' averages."""
        old = self.live.get(event.reservation)
        if isinstance(event, events.Booked):
            new = replace(
                old or Reservation(event.reservation, event.origin, event.definition, []),
                definition=event.definition,
                bookings=event.bookings,
            )
            text = f"{'updated by' if old else 'confirmed for'} {event.origin.user}"
        else:
            assert old
            new = (
                replace(old, bookings=event.bookings)
                if isinstance(event, events.Rebooked)
                else replace(old, ending=event.ending)
            )
            text = event.why
        new = replace(new, history=[*new.history[:1], *new.history[1:][-_MOST_HISTORY:], (time, text)])
        self.live[new.id], self.last_id, self.version = new, max(self.last_id, new.id), self.version + 1
        changed = self._count(old, time, -1) if old else set()
        if not new.ending:
            changed |= self._count(new, time, 1)
        for track in changed:
            self.tracks[track].forget_before(time - memory)
            # A node with nothing to come is scheduled without a look at its timeline.
            if isinstance(track, str) and self.tracks[track].times[-1] <= time:
                del self.tracks[track]
        if new.ending:
            del self.live[new.id]
            self.ended[new.id] = new
            if len(self.ended) > _MOST_ENDED:
                del self.ended[next(iter(self.ended))]
        return changed

    def rewind(self, time: float) -> None:
        """The clock was put back, and the timelines lack what had passed and is now to come again."""
        self.tracks = {}
        for reservation in self.live.values():
            self._count(reservation, time, 1)

    def _count(self, reservation: Reservation, time: float, sign: int) -> set[Track]:
        changed: set[Track] = set()
        for booking in reservation.bookings:
            for track, amounts in reservation.tracks(booking):
                steps = self.tracks.get(track) or self.tracks.setdefault(track, Timeline())
                steps.add(max(booking.start, math.floor(time)), booking.end, amounts, sign)
                changed.add(track)
        return changed
