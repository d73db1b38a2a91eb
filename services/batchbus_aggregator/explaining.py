"""A job's history, and its start as the real scheduler would bring it about if every job used all of its time."""

import heapq
import math
from collections.abc import Iterator

from batchbus import events
from batchbus.api import Explanation, Happening
from batchbus.ids import WHOLE
from batchbus.jobs import DELETED_STATUS, NO_LIMIT, Job, Outcome
from batchbus.reasons import OnHold, QueueGone, QueueStopped, ServiceDown, clock
from batchbus.refusal import Code, Refused
from batchbus.scheduling.decisions import Decisions
from batchbus.scheduling.scheduler import Scheduler
from batchbus.state import State
from batchbus.waiting import never_runs, unplaceable
from batchbus_aggregator.happenings import start_of
from batchbus_aggregator.picture import Picture
from batchbus_aggregator.views import JobViews, ending

_STARTS_PER_STEP = 500
_NO_ESTIMATE = "Its start cannot be estimated: "


def explain(picture: Picture, job_id: str) -> tuple[Explanation, Iterator[None]]:
    """Each step of the iterator improves the explanation's estimate, which is true wherever it is left off."""
    job, indices = picture.named(job_id)
    if indices is not None:
        if len(indices) > 1:
            raise Refused(Code.BAD_VALUE, f"{job_id[:80]} names several members", "name one, or the whole array")
        job = picture.member(job, indices.first())
    views = JobViews(picture)
    explanation = Explanation(views.view(job), _history(picture, job))
    if job.outcome or job.run or (job.members and not job.members.waiting):
        return explanation, iter(())
    if isinstance(views.reason(job), OnHold | QueueGone | QueueStopped | ServiceDown) or never_runs(picture.state, job):
        explanation.estimate = _NO_ESTIMATE + "it will not start until that changes."
        return explanation, iter(())
    return explanation, _look_ahead(picture.state.fork(), job, picture.now, explanation)


def _history(picture: Picture, job: Job) -> list[Happening]:
    origin = job.origin
    history = [Happening(origin.time, f"submitted by {origin.user}" + f" from {origin.host}" * bool(origin.host))]
    history += picture.history_of(job)
    if job.run:
        history.append(start_of(job.run))
    if job.members and job.members.began:
        history.append(Happening(job.members.began, "its first member started"))
    if job.outcome:
        history.append(Happening(job.modified, ending(job, job.outcome)))
    return sorted(history, key=lambda happening: happening.time)


def _look_ahead(state: State, job: Job, now: float, explanation: Explanation) -> Iterator[None]:
    decisions = Decisions(state)
    scheduler = Scheduler(decisions)
    ends = sorted((other.run.end, other.key, other.attempts) for other in state.running.values() if other.run)
    while True:
        decisions.now = now
        decisions.events.clear()
        explanation.estimate = f"It should start after {clock(now)}: too many jobs go first to say more."
        changed = scheduler.settle()
        started = scheduler.start_jobs(_STARTS_PER_STEP)
        if any(job.id == other.id and job.index in (WHOLE, other.index) for other in started):
            explanation.estimated_start = now
            explanation.estimate = (
                f"Estimated start: {clock(now)}, if the jobs before it use all their time and no more come."
            )
            return
        if job.id not in state.jobs:
            why = (
                "its reservation ends first"
                if job.request.reservation
                else "what it depends on would have to go otherwise"
            )
            explanation.estimate = f"{_NO_ESTIMATE}{why}."
            return
        for other in (*changed, *started):
            assert other.run
            heapq.heappush(ends, (now if other.run.stop else other.run.end, other.key, other.attempts))
        yield
        if scheduler.busy:
            continue
        now = decisions.now = max(now, min(ends[0][0] if ends else math.inf, scheduler.next_time()))
        if now >= NO_LIMIT:
            explanation.estimate = f"{_NO_ESTIMATE}{_what_remains(state, state.jobs[job.id])}."
            return
        while ends and ends[0][0] <= now:
            _, key, attempt = heapq.heappop(ends)
            if (first := state.running.get(key)) and first.run and first.attempts == attempt:
                again = first.run.stop and first.run.stop.rerun
                outcome = Outcome("exit", DELETED_STATUS if first.run.stop else 0)
                decisions.make(events.Requeued(*key) if again else events.Ended(first.id, outcome, first.index))


def _what_remains(state: State, job: Job) -> str:
    """Why a job still waits once all that has a walltime has ended."""
    if job.unmet:
        return "what it depends on has no time either"
    if not state.running or (not job.request.reservation and unplaceable(state, job)):
        return "it would still wait once all other jobs had ended"
    return "it waits for running jobs that have no walltime"
