"""Mends the plan when capacity falls: moves what was lost, and only then gives up as little as it must."""

import heapq
import math
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from batchbus.feasibility.pending_reasons import clock, first_few
from batchbus.feasibility.reservation_plan import divisible
from batchbus.messages.events import Rebooked
from batchbus.model.request import Slot
from batchbus.model.reservation import POOL, Booking, Reservation, Track
from batchbus.placement.first_fit import fits
from batchbus.placement.slot_search import Window, room_over
from batchbus.state.cluster import State
from batchbus_planner.search.arranging import Arranger
from batchbus_planner.search.slots import SearchPlan, times

Key = tuple[int, int]  # A reservation, and one of its occurrences. A lower one is senior.


class _Unit(Struct):
    """An occurrence, which is kept or given up whole. One in which jobs are running keeps what it can."""

    reservation: Reservation
    original: list[Booking]
    promised: list[Booking]  # The same, but one that has begun may be cut in two where its trouble starts.
    placed: list[Booking]  # What stands for it on the plan.
    cause: str = ""  # What the cluster has lost.
    senior: int = 0  # The reservation that has taken its room for that, if one has.
    given_up: bool = False

    @property
    def why(self) -> str:
        return f"the older R{self.senior} needs its room, as {self.cause}" if self.senior else self.cause


def needs_repair(state: State, now: float) -> bool:
    """Whether more of anything is promised than there is, at any time to come."""
    plan = SearchPlan(state, now)
    tracks = (track for track in state.calendar.tracks if isinstance(track, str) or track[0] != "user")
    return any(min(plan.steps(t).room(plan.capacity(t), now, math.inf).values(), default=0) < 0 for t in tracks)


def repair(state: State, now: float) -> tuple[list[Rebooked], bool]:
    """The changes, and whether time alone may call for more.

    Nothing changes just after a restart, and nothing is given up while a booked node has only just gone.
    """
    rules = state.catalog.reservations
    if now < state.elected + rules.grace:
        return [], True
    booked = (state.nodes[track] for track in state.calendar.tracks if isinstance(track, str))
    patient = any(not node.up and now < node.changed + rules.grace for node in booked)
    # What a job on a silent node holds elsewhere is soon freed, so nothing is given up for it.
    for job in state.stranded_jobs():
        assert job.run
        held = (name for name in job.run.live_nodes if name in state.calendar.tracks and state.nodes[name].usable)
        patient = patient or any(held) or bool(job.request.pooled and job.run.walltime)
    return _Mending(state, now, patient).changes(), patient or rules.ahead is not None


class _Mending:
    def __init__(self, state: State, now: float, patient: bool) -> None:
        self._patient = patient
        self._plan = plan = SearchPlan(state, now)
        plan.with_user_caps = False
        self.units: dict[Key, _Unit] = {}
        for reservation in state.calendar.live.values():
            for booking in reservation.bookings if reservation.definition.maintenance is None else ():
                if booking.end > now:
                    unit = self.units.setdefault((reservation.id, booking.occurrence), _Unit(reservation, [], [], []))
                    for bookings in (unit.original, unit.promised, unit.placed):
                        bookings.append(booking)
        todo = sorted(key for key, unit in self.units.items() if self._is_short(unit))
        # Each first keeps what it still can, so that a senior's lost chunks go to room that is really free.
        for key in todo:
            self._put(self.units[key], [])
        for unit in (self.units[key] for key in todo):
            self._keep_what_fits(unit)
        while todo:
            key = heapq.heappop(todo)
            for displaced in self._mend(key):
                if displaced not in todo:
                    heapq.heappush(todo, displaced)

    def changes(self) -> list[Rebooked]:
        by_reservation: dict[int, dict[int, _Unit]] = {}
        for (number, occurrence), unit in self.units.items():
            if unit.placed != unit.original:
                by_reservation.setdefault(number, {})[occurrence] = unit
        changes = []
        for number, units in by_reservation.items():
            old = self._plan.state.calendar.live[number].bookings
            bookings = [b for b in old if b.occurrence not in units or b.end <= self._plan.now]
            bookings += [booking for unit in units.values() for booking in unit.placed]
            told = [_in_words(unit) for unit in sorted(units.values(), key=lambda unit: not unit.given_up)]
            why = "; ".join(told[:3]) + f"; and {len(told) - 3} more occurrences changed" * (len(told) > 3)
            changes.append(Rebooked(number, sorted(bookings, key=lambda booking: booking.start), why))
        return changes

    def _is_short(self, unit: _Unit) -> bool:
        plan = self._plan
        soon = [b for b in unit.promised if plan.rules.ahead is None or b.start < plan.now + plan.rules.ahead]
        if excess := plan.excess(unit.reservation, soon):
            unit.cause = self._cause(*excess)
        return bool(excess)

    def _cause(self, track: Track, name: str) -> str:
        if not isinstance(track, str):
            away = [node.name for node in self._plan.state.nodes.values() if not node.usable and track != POOL]
            without = f" without {first_few(away)}" if away else ""
            return f"{'the site' if track == POOL else 'the plan'} no longer has enough {name}{without}"
        node = self._plan.state.nodes[track]
        if not node.usable:
            return f"node {track} is {'offline' if node.up else 'down'}"
        return f"node {track} no longer has enough {name} free then"

    def _mend(self, key: Key) -> list[Key]:
        """Gives the juniors that had to make way. Each then gets its own turn, and may well fit after all."""
        unit = self.units[key]
        if self._settle(unit):
            return []
        if self._patient:
            self._put(unit, unit.original)
            return []
        start, end = min(b.start for b in unit.promised), max(b.end for b in unit.promised)
        juniors = [
            other
            for other, junior in self.units.items()
            if other > key and any(booking.start < end and booking.end > start for booking in junior.placed)
        ]
        removed: dict[Key, list[Booking]] = {}
        for other in sorted(juniors, reverse=True):
            removed[other] = self.units[other].placed
            self._put(self.units[other], [])
            if self._settle(unit, in_time=False):
                for junior in (self.units[other] for other in removed):
                    junior.senior, junior.cause = key[0], unit.cause
                return list(removed)
        for other, placed in removed.items():
            self._put(self.units[other], placed)
        unit.given_up = True
        if self._has_begun(unit):
            self._keep_what_fits(unit)
            in_use = unit.reservation.id in self._plan.state.reserved_jobs
            kept = [b for b in unit.placed if b.slots and (in_use or b in unit.promised)]
            self._put(unit, [b for b in kept if not self._plan.excess(unit.reservation, [b])])
        return []

    def _has_begun(self, unit: _Unit) -> bool:
        occurrence = unit.original[0].occurrence
        return any(b.start <= self._plan.now for b in unit.reservation.bookings if b.occurrence == occurrence)

    def _keep_what_fits(self, unit: _Unit) -> None:
        self._cut(unit)
        for booking in unit.promised:
            self._add(unit, self._kept(unit, booking))

    def _cut(self, unit: _Unit) -> None:
        """Trouble that is hours away must not move or end what is running now. The unit is off the plan."""
        plan, parts = self._plan, []
        plan.book(unit.reservation, unit.promised)
        for booking in unit.promised:
            trouble = plan.first_excess(unit.reservation, booking) if booking.start <= plan.now else None
            cuts = trouble and trouble[0] > plan.now and math.floor(trouble[0])
            parts += (
                [replace(booking, end=cuts), replace(booking, start=cuts)] if cuts and cuts > plan.now else [booking]
            )
        plan.book(unit.reservation, unit.promised, -1)
        unit.promised = parts

    def _settle(self, unit: _Unit, in_time: bool = True) -> bool:
        """At the same times if it can be, and else, if it has not begun, anywhere in its window."""
        plan, reservation = self._plan, unit.reservation
        self._put(unit, [])
        self._cut(unit)
        for booking in unit.promised:
            if (whole := self._completed(unit, booking)) is None:
                break
            self._add(unit, whole)
        else:
            if not plan.excess(reservation, unit.placed):
                return True
        self._put(unit, [])
        occurrence, definition = unit.promised[0].occurrence, reservation.definition
        if in_time and not self._has_begun(unit):
            found = Arranger(plan, reservation, occurrence, definition.prefer).arrange(*definition.windows[occurrence])
            self._put(unit, found or [])
            if plan.excess(reservation, unit.placed) or plan.above_average(reservation, unit.placed):
                self._put(unit, [])
        return bool(unit.placed)

    def _kept(self, unit: _Unit, booking: Booking) -> Booking:
        """The part of a booking that can stay where it is."""
        plan, gang = self._plan, unit.reservation.definition.stages[booking.stage].gang
        start, slots = max(booking.start, plan.now), []
        rooms: dict[str, dict[str, int] | None] = {}
        for slot in booking.slots:
            node, chunk = plan.state.nodes[slot.node], gang.chunks[slot.chunk]
            if slot.node not in rooms:
                room = room_over(gang, node, plan.timeline(node), start, booking.end)
                rooms[slot.node] = dict(room) if room and node.usable else None
            if (left := rooms[slot.node]) and (count := fits(chunk, node, left, slot.count)):
                slots.append(Slot(slot.node, slot.chunk, count))
                left |= {name: left.get(name, 0) - count * amount for name, amount in chunk.needs.items()}
        return replace(booking, slots=slots, amounts=plan.amounts(unit.reservation, gang, slots))

    def _completed(self, unit: _Unit, booking: Booking) -> Booking | None:
        """With its lost chunks placed elsewhere. A gang that must keep together is placed afresh."""
        plan, reservation = self._plan, unit.reservation
        gang, kept = times(reservation.definition.stages[booking.stage].gang, booking.gangs), self._kept(unit, booking)
        if kept.slots == booking.slots:
            return kept
        start, everywhere = max(booking.start, plan.now), plan.nodes
        window = Window(start, start, booking.end - start)
        lost = Counter({number: chunk.count for number, chunk in enumerate(gang.chunks)})
        for slot in kept.slots:
            lost[slot.chunk] -= slot.count
        numbers, slots = list(+lost), None
        if gang.place.arrangement != "pack" and not gang.place.group:
            rest = replace(
                gang, chunks=[replace(gang.chunks[number], count=lost[number]) for number in numbers], pooled={}
            )
            plan.nodes = (
                everywhere if divisible(gang) else [node for node in everywhere if node.name not in kept.amounts]
            )
            plan.book(reservation, [kept])
            if found := plan.search(reservation, rest, window):
                slots = kept.slots + [Slot(slot.node, numbers[slot.chunk], slot.count) for slot in found[1]]
            plan.book(reservation, [kept], -1)
            plan.nodes = everywhere
        if slots is None and (found := plan.search(reservation, gang, window)):
            slots = found[1]
        return replace(booking, slots=slots, amounts=plan.amounts(reservation, gang, slots)) if slots else None

    def _add(self, unit: _Unit, booking: Booking) -> None:
        self._plan.book(unit.reservation, [booking])
        unit.placed = [*unit.placed, booking]

    def _put(self, unit: _Unit, bookings: list[Booking]) -> None:
        self._plan.book(unit.reservation, unit.placed, -1)
        self._plan.book(unit.reservation, bookings)
        unit.placed = bookings


def _in_words(unit: _Unit) -> str:
    changed = next((booking for booking in unit.promised if booking not in unit.placed), unit.promised[0])
    part = f"its time from {clock(changed.start)}"
    if unit.given_up:
        return f"{part} was {'cut down' if unit.placed else 'given up'}, as {unit.why}, and there is no room elsewhere"
    if unit.placed[0].start != unit.promised[0].start:
        return f"{part} moved to {clock(unit.placed[0].start)}, as {unit.why}"
    nodes = sorted({name for booking in unit.placed if booking.end > changed.start for name in booking.amounts})
    return f"{part} is now on {first_few(nodes)}, as {unit.why}"
