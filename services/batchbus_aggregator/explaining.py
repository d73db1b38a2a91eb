"""A job's history, and its start as the real scheduler would bring it about if every job used all of its time."""

import heapq
import math
from collections.abc import Iterator

from batchbus.api import Explanation, Happening
from batchbus.feasibility.eligibility import never_runs, unplaceable
from batchbus.feasibility.pending_reasons import (
    DependsOnUnknown,
    NotKnown,
    OnHold,
    QueueGone,
    QueueStopped,
    ServiceDown,
    clock,
)
from batchbus.ids import WHOLE
from batchbus.messages import events
from batchbus.model.job import DELETED_STATUS, NO_LIMIT, Job, JobKey, Kind, Outcome
from batchbus.model.life_cycle import Phase
from batchbus.refusal import Code, Refused
from batchbus.scheduling.scheduler import Scheduler
from batchbus.scheduling.transaction import Transaction
from batchbus.state.cluster import State
from batchbus_aggregator.job_history import start_of
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews, ending

_STARTS_PER_STEP = 500
_REVIEWS_PER_STEP = 5000
_NO_TIME_HELPS = OnHold | DependsOnUnknown | QueueGone | QueueStopped | ServiceDown | NotKnown
_NO_ESTIMATE = "Its start cannot be estimated: "


class LookAhead:
    """The scheduler at work on a copy of the state. What it says is true wherever its steps are left off."""

    def __init__(self, model: ReadModel) -> None:
        self.starts: dict[JobKey, float] = {}  # An array's is that of its next member.
        self.reached = model.now
        self._state = model.state.fork()
        self._last_id, self._copied = model.state.last_id, model.state.time
        self._over = False

    def knows(self, job: Job) -> bool:
        """Whether the copy had the job as it is now."""
        return job.id <= self._last_id and job.modified <= self._copied

    def has_decided(self, job: Job) -> bool:
        return self._over or job.key in self.starts or job.id not in self._state.jobs

    def estimate(self, job: Job) -> tuple[float | None, str]:
        if start := self.starts.get(job.key):
            return start, f"Estimated start: {clock(start)}, if the jobs before it use all their time and no more come."
        if not self.has_decided(job):
            return None, f"It should start after {clock(self.reached)}: too many jobs go first to say more."
        if job.id in self._state.jobs:
            why = _what_remains(self._state, self._state.jobs[job.id])
        elif job.request.reservation:
            why = "its reservation ends first"
        else:
            why = "what it depends on would have to go otherwise"
        return None, f"{_NO_ESTIMATE}{why}."

    def steps(self) -> Iterator[None]:
        state = self._state
        transaction = Transaction(state)
        scheduler = Scheduler(transaction)
        now = transaction.now = self.reached
        ends: list[tuple[float, JobKey, int]] = []

        def note_ends(running: list[Job]) -> None:
            for job in running:
                assert job.run
                end = state.end_of(job.run)
                leaving = job.phase in (Phase.STOPPING, Phase.CLEANUP) and end < math.inf
                heapq.heappush(ends, (now if leaving else end, job.key, job.attempts))

        # A new scheduler looks at every job, which is too much for one step.
        unseen = [*transaction.changed, *(job for job in state.running.values() if job.index != WHOLE)]
        for first in range(0, len(unseen), _REVIEWS_PER_STEP):
            transaction.changed = dict.fromkeys(unseen[first : first + _REVIEWS_PER_STEP])
            note_ends(scheduler.settle())
            yield
        while True:
            transaction.events.clear()
            note_ends(scheduler.settle())
            note_ends(started := scheduler.start_jobs(_STARTS_PER_STEP))
            for job in started:
                self.starts.setdefault(job.key, now)
                self.starts.setdefault((job.id, WHOLE), now)
            yield
            if scheduler.busy:
                continue
            now = transaction.now = max(now, min(ends[0][0] if ends else math.inf, scheduler.next_time()))
            if now >= NO_LIMIT:
                self._over = True
                yield
                return
            self.reached = now
            while ends and ends[0][0] <= now:
                _, key, attempt = heapq.heappop(ends)
                if (due := state.running.get(key)) and due.run and due.attempts == attempt:
                    again = due.run.stop.rerun if due.run.stop else due.run.again
                    outcome = Outcome("exit", DELETED_STATUS if due.run.stop else 0)
                    transaction.make(events.Requeued(*key) if again else events.Ended(due.id, outcome, due.index))


class Explainer:
    """For one read. Jobs that ask for the same thing share one look at the nodes."""

    def __init__(self, model: ReadModel) -> None:
        self.views = JobViews(model)
        self._model = model
        self._never: dict[Kind, bool] = {}

    def needs_estimate(self, job: Job) -> bool:
        """Whether it waits for something that time alone may bring."""
        if not job.waits or isinstance(self.views.reason(job), _NO_TIME_HELPS):
            return False
        key = job.kind
        if key not in self._never:
            self._never[key] = bool(never_runs(self._model.state, job))
        return not self._never[key]

    def explanation(self, job: Job, full: bool = False) -> Explanation:
        """All but what takes a look ahead."""
        explanation = Explanation(self.views.view(job, full), _history(self._model, job))
        if job.waits and not self.needs_estimate(job):
            explanation.estimate = _NO_ESTIMATE + "it will not start until that changes."
        return explanation


def explain(model: ReadModel, job_id: str) -> tuple[Explanation, Iterator[None]]:
    """Each step of the iterator improves the explanation's estimate, which is true wherever it is left off."""
    job, explainer = one_job(model, job_id), Explainer(model)
    explanation = explainer.explanation(job)
    return explanation, _improve(LookAhead(model), job, explanation) if explainer.needs_estimate(job) else iter(())


def one_job(model: ReadModel, job_id: str) -> Job:
    job, indices = model.named(job_id)
    if indices is None:
        return job
    if len(indices) > 1:
        raise Refused(Code.BAD_VALUE, f"{job_id[:80]} names several members", "name one, or the whole array")
    return model.member(job, indices.first())


def _improve(ahead: LookAhead, job: Job, explanation: Explanation) -> Iterator[None]:
    for _ in ahead.steps():
        explanation.estimated_start, explanation.estimate = ahead.estimate(job)
        if ahead.has_decided(job):
            return
        yield


def _history(model: ReadModel, job: Job) -> list[Happening]:
    origin = job.origin
    history = [Happening(origin.time, f"submitted by {origin.user}" + f" from {origin.host}" * bool(origin.host))]
    history += model.history_of(job)
    if job.run:
        history.append(start_of(job.run))
    if job.members and job.members.began:
        history.append(Happening(job.members.began, "its first member started"))
    if job.outcome:
        history.append(Happening(job.modified, ending(job, job.outcome)))
    return sorted(history, key=lambda happening: happening.time)


def _what_remains(state: State, job: Job) -> str:
    """Why a job still waits once all that has a walltime has ended."""
    if stranded := state.stranded_jobs():
        assert stranded[0].run
        node = state.silent_nodes_of(stranded[0].run)[0]
        if job.unmet or not unplaceable(state, job):
            return f"it may depend on when node {node} answers again"
    if job.unmet:
        return "what it depends on has no time either"
    if not state.running or (not job.request.reservation and unplaceable(state, job)):
        return "it would still wait once all other jobs had ended"
    return "it waits for running jobs that have no walltime"
