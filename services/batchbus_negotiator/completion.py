"""What becomes of a running job whose attempt is over: its end, or another wait in the queue."""

from msgspec.structs import replace

from batchbus.messages import events
from batchbus.model.job import DELETED_STATUS, LIMIT_STATUSES, LOST_STATUS, NOT_STARTED_STATUS, Job, Outcome

_MOST_ATTEMPTS = 5


def concluded(job: Job, outcome: Outcome, now: float) -> events.Ended | events.Requeued:
    """From its keeper's result. A job that ended by itself before a stop reached it keeps its own."""
    assert job.run
    stop, node = job.run.stop, job.run.slots[0].node
    if outcome.cause in ("stopped", "turned_away") and stop:
        if stop.rerun:
            return events.Requeued(job.id, job.index, ran=outcome.cause == "stopped")
        outcome = replace(outcome, cause="deleted", exit_status=DELETED_STATUS, detail=stop.by)
    elif outcome.cause == "stopped":
        outcome = replace(outcome, cause="lost", exit_status=LOST_STATUS, detail=f"node {node} stopped it unasked")
    elif outcome.cause == "turned_away":
        why = f"on node {node} {outcome.detail[:500]}"
        if job.node_failures + 1 < _MOST_ATTEMPTS:
            return events.Requeued(job.id, job.index, why, ran=False)
        outcome = Outcome("not_started", NOT_STARTED_STATUS, f"it has been tried {job.attempts} times, and {why}")
    elif outcome.cause == "signal" and job.run.signals and job.run.end <= now:
        # A reservation's start cut it off a moment before its keeper would have.
        outcome = replace(outcome, cause="walltime", exit_status=LIMIT_STATUSES["walltime"], detail="")
    return events.Ended(job.id, outcome, job.index)


def lost(job: Job, what_happened: str, now: float) -> events.Ended | events.Requeued:
    """Its attempt is known to be gone, with no result."""
    assert job.run
    if job.run.stop:
        return concluded(job, Outcome("stopped"), now)
    if job.spec.rerunnable and job.node_failures + 1 < _MOST_ATTEMPTS:
        return events.Requeued(job.id, job.index, what_happened)
    why = f"it has been tried {job.attempts} times" if job.spec.rerunnable else "it is not rerunnable"
    return events.Ended(job.id, Outcome("lost", LOST_STATUS, f"{what_happened}, and {why}"), job.index)
