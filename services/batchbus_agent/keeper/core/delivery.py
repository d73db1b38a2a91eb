"""What becomes of a job's output files when its attempt is over."""

import os

from msgspec.structs import replace

from batchbus.model.job import LIMIT_STATUSES, Outcome, Spec
from batchbus_agent.keeper.core.instructions import Deliver
from batchbus_agent.keeper.core.record import Output, Owner, Record

_FAILED_STARTS = ("not_started", "start_failed")


def output_of(job_id: str, workdir: str, spec: Spec) -> Output | None:
    """Without the long parts of the spec, as it is in every line of the journal."""
    no_stdout = spec.stdout == os.devnull or spec.join == "eo"
    no_stderr = spec.stderr == os.devnull or spec.join == "oe"
    if no_stdout and no_stderr:
        return None
    array = replace(spec.array, ranges=[]) if spec.array else None
    return Output(job_id, workdir, replace(spec, command=(), requirements="", depend=(), remarks=None, array=array))


def will_run_again(record: Record, outcome: Outcome) -> bool:
    """A job that ended by itself before a stop reached it keeps its result, so it does not."""
    terms = record.terms
    if outcome.cause == "stopped":
        return terms.again
    if outcome.cause in ("interrupted", "turned_away") and terms.stop:
        return terms.again
    if outcome.cause == "interrupted":
        return record.rerunnable
    return outcome.cause == "turned_away"


def delivery(record: Record, owner: Owner | None, outcome: Outcome, prologue: bytes, epilogue: bytes) -> Deliver | None:
    """`prologue` and `epilogue` are what those wrote, and is not yet in the output."""
    if record.output is None:
        return None
    task = Deliver(record.attempt, owner or record.user, record.output, rename=not will_run_again(record, outcome))
    if outcome.cause in _FAILED_STARTS:
        task.create, task.rerun = True, record.rerun
        task.stdout, task.stderr = prologue + epilogue, f"=>> PBS: job could not start: {outcome.detail}\n".encode()
    elif record.spawned:
        task.stdout, task.remove = epilogue, outcome.succeeded
        if outcome.cause in LIMIT_STATUSES:
            task.stderr = f"=>> PBS: job killed: {outcome.detail}\n".encode()
    elif not record.rerun:
        return None  # It has written nothing, and a file of that name is another job's.
    return task if task.rename or task.stdout or task.stderr else None
