"""Tells a job that cannot start from a node that cannot start jobs, by trying the job on another node."""

import math

from msgspec import Struct
from msgspec.structs import replace

from batchbus.feasibility.eligibility import fits_one_day
from batchbus.messages import events
from batchbus.model.job import Job, JobKey
from batchbus.model.node import FailingStarts, Node
from batchbus.model.setback import Retry, Setback
from batchbus.scheduling.transaction import Transaction
from batchbus.state.avoidance import MOST_STARTS_FOR_A_TRIAL

_MOST_NODES = 5
_MOST_STARTS = 20
_TURNED_AWAY_FREELY = 2  # A keeper that turns a job away says that it is sick, and gets no more until it is well.
_PASSING_WAITS = (5, 15, 40, 120, 420, 1200, 1800)  # Seconds. An hour in all.
_PROOFS = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 600
_MOST_SUSPECTS = 50
_MOST_REMEMBERED = 1000
Setting = tuple[str, str]  # An owner and a folder. What a node lacks for one such job, it may well lack for all.


class Failures(Struct):
    """On one node and in one setting, since a start last worked there."""

    latest: float = 0.0
    why: dict[JobKey, str] = {}
    proven: set[JobKey] = set()  # Those that have since started elsewhere.


class Evidence(Struct):
    """What a term has seen. A new term gathers its own."""

    failures: dict[str, dict[Setting, Failures]] = {}  # By node.
    paused_at: dict[str, float] = {}  # On our monotonic clock.


class FailedStarts:
    def __init__(self, transaction: Transaction, evidence: Evidence) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._failures, self._paused_at = evidence.failures, evidence.paused_at

    def retry(self, job: Job, setback: Setback) -> Retry | None:
        """How the job is to wait again, or None if it has had its chances."""
        before = job.retry or Retry(setback)
        retry = replace(before, setback=setback, failed_starts=before.failed_starts + 1, not_before=0)
        if setback.cause == "not_started" or retry.failed_starts >= _MOST_STARTS:
            return None
        node = self._state.nodes[setback.node]
        if setback.cause == "turned_away" and retry.failed_starts <= _TURNED_AWAY_FREELY:
            return retry
        self._note_failure(job, node, setback)
        retry = replace(retry, failed_on=tuple(dict.fromkeys((*retry.failed_on, node.name))))
        if sum(self._state.nodes[name].failing is None for name in retry.failed_on) >= _MOST_NODES:
            return None
        # A node that fails starts is always free, so jobs would go from one such to the next.
        suspects = [name for name, failures in self._failures.items() if _setting(job) in failures][:_MOST_SUSPECTS]
        for avoid in (tuple(sorted({*retry.failed_on, *suspects})), tuple(sorted(retry.failed_on))):
            # One other node is worth a wait even if it is away. After two have failed, the fault is likely the job's.
            if fits_one_day(self._state, job, avoid, in_service=len(retry.failed_on) > 1 or bool(avoid[1:])):
                return replace(retry, avoid=avoid)
        if setback.passing and retry.failed_starts <= len(_PASSING_WAITS):
            wait = _PASSING_WAITS[retry.failed_starts - 1]
            return replace(retry, avoid=(), not_before=math.ceil(self._transaction.now + wait))
        node_at_fault = node.failing is not None and retry.failed_starts <= MOST_STARTS_FOR_A_TRIAL
        return replace(retry, avoid=()) if node_at_fault or setback.cause == "turned_away" else None

    def worked(self, job: Job, node: Node) -> None:
        """The job's script has started, and this is one of its nodes."""
        assert job.run
        if node.failing and node.failing.on_trial and job.run.started >= node.changed:
            self._transaction.make(events.StartsJudged(node.name, None))
        here = self._failures.get(node.name, {})
        if _setting(job) in here and job.run.started > here[_setting(job)].latest:
            del here[_setting(job)]
            if not here:
                del self._failures[node.name]
        for name in job.retry.failed_on if job.retry else ():
            if name not in job.run.parts and name in self._state.nodes:
                self._prove(job, self._state.nodes[name])

    def watches(self, node: Node) -> bool:
        """Whether a start that works there would tell anything of that node."""
        return node.failing is not None or node.name in self._failures

    def end_pauses(self, now: float) -> None:
        paused = [node for node in self._state.nodes.values() if node.failing and not node.failing.on_trial]
        for name in self._paused_at.keys() - {node.name for node in paused}:
            del self._paused_at[name]
        for node in paused:
            assert node.failing
            if now >= self._paused_at.setdefault(node.name, now) + node.failing.pause:
                self._transaction.make(events.StartsJudged(node.name, replace(node.failing, on_trial=True)))

    def _note_failure(self, job: Job, node: Node, setback: Setback) -> None:
        if node.failing and node.failing.on_trial:
            self._pause(node, setback.detail, min(2 * node.failing.pause, _LONGEST_PAUSE_SECONDS))
        here = self._failures.setdefault(node.name, {})
        if _setting(job) not in here and len(here) >= _MOST_REMEMBERED:
            del here[next(iter(here))]
        failures = here.setdefault(_setting(job), Failures())
        failures.latest = self._transaction.now
        if len(failures.why) < _MOST_REMEMBERED:
            failures.why[job.key] = setback.detail

    def _prove(self, job: Job, node: Node) -> None:
        here = self._failures.get(node.name, {})
        failures = here.get(_setting(job))
        if node.failing or failures is None or job.key not in failures.why or job.key in failures.proven:
            return
        failures.proven.add(job.key)
        if sum(len(other.proven) for other in here.values()) >= _PROOFS:
            self._pause(node, failures.why[job.key], _FIRST_PAUSE_SECONDS)
            del self._failures[node.name]

    def _pause(self, node: Node, why: str, seconds: float) -> None:
        self._paused_at.pop(node.name, None)
        self._transaction.make(events.StartsJudged(node.name, FailingStarts(why, seconds)))


def _setting(job: Job) -> Setting:
    return job.origin.user, job.spec.directory or job.origin.workdir
