"""What must hold after every step of the machine, worked out apart from the code.

That no node is overcommitted, that a snapshot loses nothing and that nothing raises is checked by the pipeline.
"""

import math
from collections import Counter
from typing import NamedTuple

from batchbus.ids import WHOLE
from batchbus.messages import events
from batchbus.model.job import NO_LIMIT

LICENCES = 3


# Written out again, so that a change to the table is seen.
LEGAL = {
    "waiting": "setup running ended",
    "setup": "running stopping cleanup waiting ended",
    "running": "stopping cleanup waiting ended",
    "stopping": "cleanup waiting ended",
    "cleanup": "waiting ended",
    "ended": "",
}


def phases_of(job):
    parts = job.run.parts if job.run else {}
    return {None: job.phase} | {node: part.phase for node, part in parts.items()}


class Limits(NamedTuple):
    policy: str
    user_cpus: int
    site_jobs: int


class Checker:
    def __init__(self, site, limits):
        self.site, self.state, self.limits = site, site.state, limits
        self.seen = 0
        self.waiting = {}  # The indices of each live job that wait, from the events alone.
        self.requeue_after = False
        self.put_back_at = 0.0  # The latest time from which the clock has been put back.

    def watch_phases(self):
        """After every event, and not only after every step."""
        apply = self.state.apply

        def checked(event, time):
            key = getattr(event, "job", None), getattr(event, "index", WHOLE)
            job = self.state.running.get(key) or self.state.jobs.get(key[0])
            before = phases_of(job) if job else {}
            self.nothing_is_repeated_or_failed_on_silence_alone(event)
            apply(event, time)
            after = phases_of(job) if job else {}
            for name in before.keys() & after.keys():
                assert before[name] == after[name] or after[name] in LEGAL[before[name]].split(), (event, name)

        self.state.apply = checked

    def nothing_is_repeated_or_failed_on_silence_alone(self, event):
        if isinstance(event, events.Requeued):
            job = self.state.running[event.job, event.index]
            assert job.spec.rerunnable or not event.ran
            if event.retry and event.retry.setback.cause == "silent":
                assert self.requeue_after or not event.ran
        elif isinstance(event, events.Ended) and (job := self.state.running.get((event.job, event.index))):
            away = set(job.run.live_nodes) & self.state.silent_nodes
            assert not (away and event.outcome.succeeded and len(job.run.parts) > 1)

    def clock_stepped(self, seconds):
        if seconds < 0:
            self.put_back_at = max(self.put_back_at, self.site.now - seconds)

    def check(self):
        self.check_starts()
        self.waiting_jobs_are_counted()
        self.what_is_promised_is_there()
        self.every_wait_has_a_reason()
        self.silence_is_kept_count_of()
        if not self.state.calendar.live and not self.state.reserved_jobs:
            self.no_job_waits_that_could_start_without_delaying_the_top_job()

    def check_starts(self):
        """Nothing starts twice, after it was deleted, or above a quota."""
        for _, event in self.site.log[self.seen :]:
            self.follow(event)
            if isinstance(event, events.Started) and (job := self.state.running.get((event.job, event.index))):
                assert min(self.quota_room(job.origin.user)) >= 0
        self.seen = len(self.site.log)

    def follow(self, event):
        match event:
            case events.Submitted():
                for number, entry in enumerate(event.bundle.entries, event.first):
                    ranges = entry.spec.array.ranges if entry.spec.array else [(-1, 0)]
                    self.waiting[number] = {index for part in ranges for index in range(*part)}
            case events.Started():
                self.waiting[event.job].remove(event.index)
            case events.Requeued():
                assert event.index not in self.waiting[event.job]
                self.waiting[event.job].add(event.index)
            case events.Ended():
                self.waiting[event.job].discard(event.index)
            case events.Dropped(members=None):
                self.waiting[event.job].clear()
            case events.Dropped():
                self.waiting[event.job].difference_update(*(range(*part) for part in event.members))

    def waiting_jobs_are_counted(self):
        counts = Counter()
        self.waiting = {number: left for number, left in self.waiting.items() if left or number in self.state.jobs}
        for number, left in self.waiting.items():
            job = self.state.jobs[number]
            counts[job.origin.user] += len(left)
            if job.members:
                assert len(job.members.waiting) == len(left) and (not left or job.members.waiting.first() == min(left))
            else:
                assert bool(left) == (job.run is None)
        assert {user: tally.waiting for user, tally in self.state.shares.users.items() if tally.waiting} == +counts

    def what_is_promised_is_there(self):
        state, now = self.state, self.site.now
        if state.stranded_jobs():
            return  # Repairs give nothing up for room that such a job holds.
        # Bookings and jobs from before a step back were each given room in a time that has come twice.
        now = max(now, self.put_back_at)
        promises = (item for item in state.calendar.live.values() if item.definition.maintenance is None)
        bookings = [booking for item in promises for booking in item.bookings if booking.end > now]
        for moment in {max(booking.start, now) for booking in bookings}:
            present = [booking for booking in bookings if booking.start <= moment < booking.end]
            outside = (job for job in state.running.values() if not (job.request.reservation or job.run.result))
            jobs = [job for job in outside if job.run.end > moment]
            if booked := sum(booking.pooled.get("lic", 0) for booking in present):
                assert booked + sum(job.request.pooled.get("lic", 0) for job in jobs) <= LICENCES
            for node in state.nodes.values():
                held = sum(booking.amounts.get(node.name, {}).get("ncpus", 0) for booking in present)
                others = sum(self.cpus_on(node, job) for job in jobs)
                assert held + others <= node.capacity["ncpus"] and (node.usable or not held)

    def ends(self, job):
        if any(self.state.nodes[node].silent for node in job.run.live_nodes):
            return math.inf
        return -math.inf if job.run.result else job.run.end

    def silence_is_kept_count_of(self):
        assert self.state.silent_nodes == {node.name for node in self.state.nodes.values() if node.silent}
        assert all(job.run.awaited for job in self.state.awaiting.values() if job.run)

    def every_wait_has_a_reason(self):
        # When a job overruns, time alone changes what fits, which the scheduler sees at its next review.
        overrun = any(self.ends(job) <= self.site.now for job in self.state.running.values())
        for view in self.site.page().jobs:
            job = self.state.jobs[int(view.id.partition(".")[0].removesuffix("[]"))]
            assert overrun or "about to start" not in view.comment, view
            assert not (job.waits and job.request.reservation) or job.request.reservation in self.state.calendar.live

    def cpus_on(self, node, job):
        count = sum(slot.count for slot in job.run.live_slots if slot.node == node.name)
        return (
            node.capacity["ncpus"] if count and job.request.exclusive else count * job.request.chunks[0].needs["ncpus"]
        )

    def quota_room(self, user):
        running = self.state.running.values()
        own = (job for job in running if job.origin.user == user)
        cpus = sum(self.cpus_on(node, job) for job in own for node in self.state.nodes.values())
        return self.limits.user_cpus - cpus, self.limits.site_jobs - len(running)

    def eligible(self, job):
        cpus, jobs = self.quota_room(job.origin.user)
        array_full = job.members and 0 < job.spec.array.max_running <= len(job.members.running)
        kept_back = job.holds or job.unmet or array_full or job.spec.start_after > self.site.now
        return job.waits and not kept_back and job.request.usage["ncpus"] <= cpus and jobs >= 1

    def room(self, node, request, moment, top_job=None):
        """How many of the request's chunks the node could take at that moment."""
        running = (job for job in self.state.running.values() if moment is None or self.ends(job) > moment)
        present = [(job.request, job.run.live_slots) for job in running]
        present += [(self.state.jobs[top_job.job].request, top_job.slots)] if top_job else []
        here = [(other, slot.count) for other, slots in present for slot in slots if slot.node == node.name]
        if not node.usable or any(other.place.exclusive or request.exclusive for other, _ in here):
            return 0
        return min(
            (node.capacity[name] - sum(other.chunks[0].needs.get(name, 0) * count for other, count in here)) // need
            for name, need in request.chunks[0].needs.items()
            if need
        )

    def no_job_waits_that_could_start_without_delaying_the_top_job(self):
        state, top_job = self.state, self.state.top_job
        if top_job:
            held = state.jobs[top_job.job]
            assert self.eligible(held)
            for slot in top_job.slots:
                assert self.room(state.nodes[slot.node], held.request, top_job.start) >= slot.count
        if top_job and self.limits.policy == "fcfs":
            return
        largest = sorted((node.capacity["ncpus"] for node in state.nodes.values()), reverse=True)
        for job in filter(self.eligible, state.jobs.values()):
            request = job.request
            # What whole nodes cost depends on which they are, so here the worst is supposed.
            too_dear = (
                request.exclusive and sum(largest[: request.chunks[0].count]) > self.quota_room(job.origin.user)[0]
            )
            if too_dear or request.pooled.get("lic"):
                continue
            nodes = [node for node in state.nodes.values() if node.name not in job.avoid]
            rooms = [self.room(node, request, None) for node in nodes]
            if top_job and job.id != top_job.job and self.site.now + (request.walltime or 2 * NO_LIMIT) > top_job.start:
                rooms = map(min, rooms, (self.room(node, request, top_job.start, top_job) for node in nodes))
            combine = {"pack": max, "scatter": lambda rooms: sum(room > 0 for room in rooms)}
            assert combine.get(request.place.arrangement, sum)(rooms) < request.chunks[0].count
