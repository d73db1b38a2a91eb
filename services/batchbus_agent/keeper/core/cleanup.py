"""A part's way from its last process to its result: the epilogue, the delivery of output and the tidying up."""

from msgspec.structs import replace

from batchbus.model.job import Outcome
from batchbus.model.life_cycle import Phase
from batchbus_agent.keeper.core import events
from batchbus_agent.keeper.core.delivery import delivery
from batchbus_agent.keeper.core.instructions import Deliver, Log, RunScript, Tidy
from batchbus_agent.keeper.core.part import Part, Step
from batchbus_agent.keeper.core.script_arguments import epilogue_command


def close(part: Part, outcome: Outcome, ended: float | None = None) -> None:
    record = part.record
    if record.spawned or (record.phase is Phase.RUNNING and not record.first):
        walltime = (part.context.now if ended is None else ended) - record.started
        outcome = replace(outcome, walltime=max(walltime, 0.0), cput=record.cput, mem=record.mem)
    record.outcome = outcome
    if record.phase is Phase.WAITING:
        # It has nothing to clean up, but an earlier attempt's output may be waiting for its name.
        if task := delivery(record, None, outcome, b"", b""):
            part.tell(replace(task, attempt=None))
        _end(part)
        return
    part.move(Phase.CLEANUP, sync=outcome.cause == "interrupted")
    if record.epilogue and record.spawned:
        part.context.announced.append(part)
    run_epilogue(part)


def run_epilogue(part: Part) -> None:
    record = part.record
    assert record.outcome
    if record.epilogue is None:
        _deliver(part, b"")
        return
    command = epilogue_command(record.epilogue, record.session, record.outcome)
    task = RunScript("epilogue", command, record.epilogue.timeout, record)
    if part.step is Step.EPILOGUE_RETRY:
        # Its time still counts from the first try.
        part.step = Step.EPILOGUE
        part.tell(task)
    else:
        part.enter(Step.EPILOGUE, task)


def epilogue_ended(part: Part, event: events.ScriptEnded) -> None:
    record = part.record
    assert record.outcome and record.epilogue
    if not event.began and part.context.now < part.since + record.epilogue.timeout:
        part.step = Step.EPILOGUE_RETRY
        return
    if event.failure and not record.outcome.fault and not part.was_cut_short(event):
        record.outcome = replace(record.outcome, fault=event.failure)
    record.epilogue = None
    part.note()
    _deliver(part, event.output)


def _deliver(part: Part, epilogue: bytes) -> None:
    assert part.record.outcome
    prologue = part.job.preamble if part.job else b""
    if task := delivery(part.record, part.owner, part.record.outcome, prologue, epilogue):
        part.enter(Step.DELIVERY, task)
    else:
        done(part)


def done(part: Part) -> None:
    """The result does not wait for the tidying. A TMPDIR may hold a million files, and the next job has its own."""
    record = part.record
    part.tell(Tidy(None, record.tmpdir, record.files, record.tracking_id))
    _end(part)


def leave_behind(part: Part, event: events.Abandoned) -> None:
    """The work is tried once more with nobody waiting, so that it is done if the folder comes back."""
    record, task = part.record, event.task
    assert isinstance(task, Deliver)
    part.tell(Log({"event": "clean-up left behind", "job": record.job_id}))
    # A job that never started may be tried again elsewhere, and must not have its files moved under it.
    if record.spawned:
        part.tell(replace(task, attempt=None))
    done(part)


def old_keeper_gave(part: Part, outcome: Outcome) -> None:
    part.record.outcome = outcome
    _end(part)


def _end(part: Part) -> None:
    record = part.record
    assert record.outcome
    part.job = record.output = None
    part.move(Phase.ENDED, sync=record.outcome.cause == "interrupted")
    cause, status = record.outcome.cause, record.outcome.exit_status
    part.enter(Step.NOTHING, Log({"event": "ended", "job": record.job_id, "cause": cause, "exit_status": status}))
    part.context.ended.append(part)
