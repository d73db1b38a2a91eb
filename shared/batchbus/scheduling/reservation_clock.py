"""Acts on reservations as their times come: clears their nodes, and turns out the jobs that they no longer cover."""

import heapq
import math
import signal
from collections.abc import Container

from msgspec.structs import replace

from batchbus.feasibility.backfill import clear_until, take_from
from batchbus.feasibility.reservation_plan import maintenance_bookings
from batchbus.messages import events
from batchbus.model.job import NO_LIMIT, Job, Outcome, Stop
from batchbus.model.request import Request
from batchbus.model.reservation import POOL, Reservation
from batchbus.scheduling.blame import Blame
from batchbus.scheduling.transaction import Transaction

_AGAIN_SECONDS = 1


class ReservationClock:
    def __init__(self, transaction: Transaction, set_aside: Container[int]) -> None:
        self._set_aside = set_aside
        self._transaction = transaction
        self._state = state = transaction.state
        self._due = dict.fromkeys(state.calendar.live, -math.inf)
        self._times = [(-math.inf, number) for number in sorted(state.calendar.live)]
        self._maintenance: set[int] = set()
        self._waiting: dict[int, dict[Job, None]] = {}  # By reservation.
        self._waits_in: dict[Job, int] = {}

    def next_time(self) -> float:
        return self._times[0][0] if self._times else math.inf

    def look_at(self, number: int, time: float = -math.inf) -> None:
        self._due[number] = time
        heapq.heappush(self._times, (time, number))

    def keep_time(self) -> bool:
        """True if any reservation's time came."""
        now, numbers = self._transaction.now, []
        while self.next_time() <= now:
            time, number = heapq.heappop(self._times)
            if self._due.get(number) == time:
                del self._due[number]
                numbers.append(number)
        sure = []
        for number in numbers:
            if number in self._set_aside or self._in_doubt(number):
                self.look_at(number, now + _AGAIN_SECONDS)
            else:
                sure.append(number)
        for number in sure:
            with Blame(number):
                self._act_on(number)
        # Only now, as the job in one reservation's way may be one that another has just turned out.
        for reservation in filter(None, map(self._state.calendar.live.get, sure)):
            with Blame(reservation.id):
                self._clear_nodes(reservation)
        return bool(numbers)

    def _in_doubt(self, number: int) -> bool:
        """Whether a booking has begun or ended only if the clock is right."""
        certain, now = self._transaction.certain, self._transaction.now
        reservation = self._state.calendar.live.get(number)
        return certain < now and reservation is not None and (reservation.next_change(certain) or math.inf) <= now

    def _act_on(self, number: int) -> None:
        self._refresh_maintenance(number)
        if reservation := self._state.calendar.live.get(number):
            if change := reservation.next_change(self._transaction.now):
                self.look_at(number, change)
            else:
                self._transaction.make(events.Unbooked(number, "finished", "its time is over"))
        self._turn_out(number)

    def nodes_changed(self) -> None:
        for number in self._maintenance:
            self.look_at(number)

    def _refresh_maintenance(self, number: int) -> None:
        """It holds whole nodes, and all of them if it said so, also when one grows or joins."""
        reservation = self._state.calendar.live.get(number)
        if reservation is None or reservation.definition.maintenance is None:
            self._maintenance.discard(number)
            return
        self._maintenance.add(number)
        bookings = maintenance_bookings(self._state, reservation.definition)
        if isinstance(bookings, list) and bookings != reservation.bookings:
            self._transaction.make(events.Rebooked(number, bookings, "a node joined or changed, and is held whole too"))

    def review(self, job: Job, waits: bool) -> None:
        """Notes which reservation a job waits in, if any. That may have ended while the job was on its way."""
        number = job.request.reservation if waits else 0
        before = self._waits_in.get(job, 0)
        if before and before != number:
            del self._waits_in[job], self._waiting[before][job]
            if not self._waiting[before]:
                del self._waiting[before]
        if number:
            self._waits_in[job] = number
            self._waiting.setdefault(number, {})[job] = None
            if number not in self._state.calendar.live:
                self.look_at(number)

    def _turn_out(self, number: int) -> None:
        state, reservation = self._state, self._state.calendar.live.get(number)
        left = reservation.held_at(self._transaction.now) if reservation else {}
        active = bool(left)
        for job in list(state.reserved_jobs.get(number, ())):
            assert job.run
            if reservation and job.run.started > self._transaction.now:
                continue  # The clock was put back, to before its reservation began.
            take_from(left, job)
            # A node that is taken offline keeps its jobs, though the reservation has moved off it.
            nodes = [name for name in job.run.live_nodes if not active or state.nodes[name].usable]
            if any(-left[track] for track in nodes) or (job.request.pooled and -left[POOL]):
                take_from(left, job, -1)
                self._expire(job, number)
        for job in list(self._waiting.get(number, ())) if reservation is None else ():
            if job.outcome is None and job.run is None and job.request.reservation == number:
                self._expire(job, number)

    def _expire(self, job: Job, number: int) -> None:
        by, make = f"the end of R{number}", self._transaction.make
        if job.run and job.run.stop and not job.run.stop.rerun:
            return
        if request := self._moved(job):
            make(events.Altered(job.id, job.spec, request, by, job.index))
        elif job.run:
            make(events.Stopping(job.id, Stop(by, reservation=number), job.index))
        else:
            self._transaction.end_unstarted(job, Outcome("deleted", None, by))

    def _moved(self, job: Job) -> Request | None:
        """The job's request in the queue that the site names, if it fits there. One that runs must fit where it is."""
        state, now = self._state, self._transaction.now
        queue = state.catalog.queues.get(state.catalog.reservations.move_to)
        if queue is None or not queue.enabled or not queue.admits(job.origin.user):
            return None
        walltime = queue.default.get("walltime", queue.max.get("walltime"))
        resources = job.request.resources | ({"walltime": walltime} if walltime and not job.request.walltime else {})
        request = replace(job.request, queue=queue.name, resources=resources)
        if queue.bound_passed(request.totals, state.catalog.resources):
            return None
        if job.run is None:
            return request
        before, after = (state.quotas.accounts(replace(job, request=asked)) for asked in (job.request, request))
        end = job.run.started + (request.walltime or NO_LIMIT)
        fits = end > now and not any(account.lacks(request.usage) for account in after if account not in before)
        return request if fits and clear_until(state, job, now, end) else None

    def _clear_nodes(self, reservation: Reservation) -> None:
        """A job that is on its way out loses the rest of its grace if it is in the way."""
        now = self._transaction.now
        left = reservation.held_at(now)
        for job in self._state.reserved_jobs.get(reservation.id, ()):
            take_from(left, job)
        for name, amounts in left.items():
            node = self._state.nodes[name] if isinstance(name, str) else None
            if node and (node.exclusive or any(node.free.get(key, 0) < amount for key, amount in amounts.items())):
                for job in list(node.jobs.values()):
                    run, outsider = job.run, job.request.reservation != reservation.id
                    if run and outsider and (run.stop or run.end <= now) and signal.SIGKILL not in run.signals:
                        by = f"the start of R{reservation.id}"
                        self._transaction.make(events.Signalled(job.id, int(signal.SIGKILL), by, job.index))
