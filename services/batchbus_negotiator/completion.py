"""What becomes of a job as its parts end: its own end, or another wait in the queue."""

from msgspec.structs import replace

from batchbus.limits import LARGEST_NUMBER
from batchbus.messages import events
from batchbus.model.job import (
    DELETED_STATUS,
    LIMIT_STATUSES,
    LOST_STATUS,
    MOST_SECONDS,
    NOT_STARTED_STATUS,
    OTHER_NODE_STATUS,
    Job,
    Outcome,
    Run,
)
from batchbus.model.setback import FAILED_STARTS, Retry, Setback
from batchbus.scheduling.transaction import Transaction
from batchbus_negotiator.failed_starts import FailedStarts

_MOST_ATTEMPTS = 5


def setback_in(outcome: Outcome, node: str) -> Setback | None:
    """Of a keeper's result."""
    match outcome.cause:
        case "turned_away" if outcome.fault:
            return Setback("prologue", node, outcome.detail[:500])
        case "turned_away" | "start_failed" | "not_started":
            return Setback(outcome.cause, node, outcome.detail[:500], outcome.passing)
        case "interrupted":
            return Setback("shutdown", node)
    return None


class Completion:
    def __init__(self, transaction: Transaction, failed_starts: FailedStarts) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._failed_starts = failed_starts

    def end_part(self, job: Job, node: str, outcome: Outcome, setback: Setback | None = None) -> None:
        """It is known to be empty, or someone who may has said to take it so."""
        run, make = job.run, self._transaction.make
        assert run
        if run.result and node == run.first_node and (setback or outcome.cause in ("stopped", "unknown")):
            outcome, setback = run.result, None  # It was lost only in its epilogue.
        if job.outcome:
            self._end_awaited_part(job, run, node, outcome, setback)
        elif len(run.parts) == 1:
            make(self._verdict(job, run, outcome, setback))
        else:
            again = setback is not None and (run.held_back or _may_run_again(job))
            make(events.PartEnded(job.id, node, outcome, job.index, setback, again))
            if not run.live_nodes:
                make(self._verdict(job, run, _with_all_usage(run), run.setback))

    def end_without(self, job: Job, silent: list[str], used: Outcome) -> None:
        """Only parts on silent nodes are left, and it has waited long enough for them."""
        run = job.run
        assert run
        if run.result:
            used = _with_all_usage(run)
        verdict = self._verdict(job, run, used, run.setback) if run.result else None
        if run.stop and not run.stop.rerun and not run.result:
            verdict = self._verdict(job, run, replace(used, cause="stopped"), None)
        # A success counts only if its work on the other nodes is known to have ended.
        in_doubt = isinstance(verdict, events.Ended) and verdict.outcome.succeeded and silent != [run.first_node]
        if verdict and not in_doubt:
            self._transaction.make(verdict)
            return
        setback = Setback("silent", silent[0])
        outcome = _ending(used, Outcome("unknown", LOST_STATUS, setback.in_words(), setback=setback))
        self._transaction.make(events.Ended(job.id, outcome, job.index, tuple(silent)))

    def _end_awaited_part(self, job: Job, run: Run, node: str, outcome: Outcome, setback: Setback | None) -> None:
        assert job.outcome
        self._transaction.make(events.PartEnded(job.id, node, outcome, job.index, setback))
        if run.awaited:
            return
        result = _with_all_usage(run)
        if run.setback and run.setback.cause == "removed":
            result = job.outcome
        elif run.setback:
            result = _ending(result, _cut_short(run, run.setback, "by then its walltime was over"))
        elif result.cause == "stopped":
            result = _ending(result, Outcome("walltime", LIMIT_STATUSES["walltime"], resource="walltime"))
        else:
            result = _own_result(run, result, self._transaction.now)
        self._transaction.make(events.ResultCame(job.id, result, job.index))

    def _verdict(self, job: Job, run: Run, result: Outcome, setback: Setback | None) -> events.Ended | events.Requeued:
        """A job that ended by itself before a stop reached it keeps its own result."""
        ran = not run.held_back and result.cause not in FAILED_STARTS
        if run.stop and (setback or result.cause == "stopped"):
            if run.stop.rerun:
                return events.Requeued(job.id, job.index, ran=ran, used=result)
            outcome = _ending(result, Outcome("deleted", DELETED_STATUS, run.stop.by))
        elif setback is None:
            outcome = _own_result(run, result, self._transaction.now)
        elif not ran and setback.cause in FAILED_STARTS and setback.cause != "prologue":
            return self._after_failed_start(job, setback)
        elif job.node_failures + 1 >= _MOST_ATTEMPTS:
            outcome = _ending(result, _cut_short(run, setback, f"it has been tried {job.attempts} times"))
        elif ran and not job.spec.rerunnable:
            outcome = _ending(result, _cut_short(run, setback, "it is not rerunnable"))
        else:
            return events.Requeued(job.id, job.index, ran=ran, retry=Retry(setback), counts=True, used=result)
        return events.Ended(job.id, outcome, job.index)

    def _after_failed_start(self, job: Job, setback: Setback) -> events.Ended | events.Requeued:
        if retry := self._failed_starts.retry(job, setback):
            return events.Requeued(job.id, job.index, ran=False, retry=retry)
        detail = setback.detail
        if job.retry and job.retry.failed_starts:
            detail = f"it has been tried {job.attempts} times, and {setback.in_words()}"
        return events.Ended(job.id, Outcome("not_started", NOT_STARTED_STATUS, detail, setback=setback), job.index)


def _may_run_again(job: Job) -> bool:
    return job.spec.rerunnable and job.node_failures + 1 < _MOST_ATTEMPTS


def _own_result(run: Run, result: Outcome, now: float) -> Outcome:
    if result.cause == "stopped":
        return _ending(result, Outcome("lost", LOST_STATUS, f"node {run.first_node} stopped it unasked"))
    if result.cause == "unknown":
        return replace(result, exit_status=LOST_STATUS)
    if result.cause == "signal" and run.signals and run.end <= now:
        # A reservation's start cut it off a moment before its keeper would have.
        return _ending(result, Outcome("walltime", LIMIT_STATUSES["walltime"], resource="walltime"))
    return result


def _cut_short(run: Run, setback: Setback, why_not_again: str) -> Outcome:
    if setback.cause in FAILED_STARTS:
        return Outcome("not_started", NOT_STARTED_STATUS, f"{why_not_again}, and {setback.in_words()}", setback=setback)
    status = LOST_STATUS if setback.node == run.first_node else OTHER_NODE_STATUS
    return Outcome("lost", status, f"{setback.in_words()}, and {why_not_again}", setback=setback)


def _ending(used: Outcome, ending: Outcome) -> Outcome:
    return replace(ending, walltime=used.walltime, cput=used.cput, mem=used.mem)


def _with_all_usage(run: Run) -> Outcome:
    assert run.result
    parts = run.parts.values()
    cput = max(sum(part.cput for part in parts), run.result.cput)
    mem = max(sum(part.mem for part in parts), run.result.mem)
    return replace(run.result, cput=min(cput, MOST_SECONDS), mem=min(mem, LARGEST_NUMBER))
