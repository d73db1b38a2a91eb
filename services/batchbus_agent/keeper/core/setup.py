"""A part's way from its launch to its script: the owner, the prologue, its files and the start."""

from msgspec.structs import replace

from batchbus.model.job import NOT_STARTED_STATUS, Outcome
from batchbus.model.life_cycle import Phase
from batchbus.model.output_paths import output_path
from batchbus_agent.keeper.core import cleanup, events, patience, supervision
from batchbus_agent.keeper.core.instructions import Log, Look, Prepare, RunScript, Search, Start
from batchbus_agent.keeper.core.part import SHUTTING_DOWN, Part, Step
from batchbus_agent.keeper.core.record import Epilogue
from batchbus_agent.keeper.core.script_arguments import prologue_arguments

_LONGEST_DETAIL = 500
_JOURNAL_LOST = "its node lost its journal while it ran, so its exit status is not known"


def begin(part: Part) -> None:
    """Its cpus and GPUs have been set aside."""
    record, job, scripts = part.record, part.job, part.context.health.scripts
    assert job and scripts
    part.scripts, record.started = scripts, part.context.now
    record.spawned = job.launch.adopt and record.first
    part.move(Phase.SETUP)
    if scripts.prologue or job.launch.adopt:
        part.enter(Step.LOOK_UP, Prepare(record.attempt, record.user, job.spec.group))
    else:
        _make_files(part)


def turn_away(part: Part, why: str, fault: str = "") -> None:
    cleanup.close(part, Outcome("turned_away", detail=why[:_LONGEST_DETAIL], fault=fault))


def prepared(part: Part, answer: events.Prepared) -> None:
    record, job, scripts = part.record, part.job, part.scripts
    assert job
    part.owner, record.uid, record.files = answer.owner, answer.owner.uid, answer.files
    if scripts.epilogue and not record.epilogue:
        arguments = prologue_arguments(record, job, answer.owner.group)
        record.epilogue = Epilogue(scripts.epilogue, scripts.timeout, arguments)
    if job.launch.adopt and record.first:
        part.enter(Step.SEARCH, Search(record.attempt, answer.owner, record.job_id, record.tracking_id))
    elif record.terms.stop:
        cleanup.close(part, Outcome("stopped"))
    elif part.step is Step.FILES or job.launch.adopt:
        _become_ready(part)
    else:
        command = [scripts.prologue, *prologue_arguments(record, job, answer.owner.group)]
        part.note()
        part.enter(Step.PROLOGUE, RunScript("prologue", command, scripts.timeout, record))


def prologue_ended(part: Part, event: events.ScriptEnded) -> None:
    assert part.job
    if not event.began:
        part.context.health.cannot_start_jobs(event.failure, part.record.user, part.context.now)
        turn_away(part, event.failure)
    elif part.was_cut_short(event):
        turn_away(part, SHUTTING_DOWN)
    elif event.failure:
        turn_away(part, event.failure, fault=event.failure)
    elif part.record.terms.stop:
        cleanup.close(part, Outcome("stopped"))
    else:
        part.job = replace(part.job, preamble=event.output)
        part.record.started = part.context.now
        _make_files(part)


def found(part: Part, answer: events.Found) -> None:
    record = part.record
    record.tracking_id, record.session = answer.tracking_id, answer.session
    record.tmpdir, record.files = answer.tmpdir, answer.files
    record.started = part.context.now - answer.age
    part.job, part.why_unknown = None, _JOURNAL_LOST
    part.move(Phase.RUNNING)
    part.enter(Step.PROCESSES, Look(record))


def started(part: Part, answer: events.Started) -> None:
    record = part.record
    record.session, part.is_parent, part.job = answer.pid, True, None
    part.note()
    part.enter(Step.PROCESSES, Log({"event": "started", "job": record.job_id, "pid": answer.pid}))
    # Its terms may have changed while it was on its way.
    supervision.carry_out(part, record.terms.signals)


def not_started(part: Part, cause: events.StartFailure, detail: str, passing: bool = False) -> None:
    assert part.job
    if part.job.launch.adopt:
        _adopt_unseen(part)
        return
    part.record.spawned = False
    if cause == "turned_away":
        part.context.health.cannot_start_jobs(detail[:_LONGEST_DETAIL], part.record.user, part.context.now)
        turn_away(part, detail)
    else:
        cleanup.close(part, Outcome(cause, NOT_STARTED_STATUS, detail[:_LONGEST_DETAIL], passing=passing))


def abandoned(part: Part, event: events.Abandoned) -> None:
    if part.job and part.job.launch.adopt:
        _adopt_unseen(part)
    elif part.step is Step.START and event.committed:
        why = f"it may have started, but {event.error or 'its start did not return'}"
        part.exit = part.reason_to_go() or Outcome("unknown", detail=why)
        part.job, part.kill_at = None, part.context.now
        part.enter(Step.PROCESSES)
    elif event.error:
        not_started(part, "turned_away", event.error)
    elif outcome := part.reason_to_go():
        cleanup.close(part, outcome)
    else:
        _start_hung(part, event.committed)


def _start_hung(part: Part, committed: bool) -> None:
    record, job, late = part.record, part.job, f"did not answer within {patience.START_SECONDS:g} s"
    assert job
    if part.step is Step.START:
        assert part.owner
        paths = [job.spec.directory or part.owner.home, *job.spec.command[:1]]
        if record.output:
            paths += [output_path(job.spec, record.output.workdir, record.job_id, letter) for letter in ("o", "e")]
        not_started(part, "start_failed", f"one of its paths {late}: {', '.join(dict.fromkeys(paths))}")
    elif committed:
        not_started(part, "turned_away", f"{part.context.tmpdir} or the spool {late}")
    else:
        not_started(part, "start_failed", f"the look-up of the user {record.user} {late}")


def _adopt_unseen(part: Part) -> None:
    """Its owner or its processes could not be looked up. Its tracking id may still find them."""
    if part.record.first:
        found(part, events.Found(part.record.attempt, part.record.tracking_id))
    else:
        _become_ready(part)


def _make_files(part: Part) -> None:
    record, job = part.record, part.job
    assert job
    record.tmpdir = f"{part.context.tmpdir}/batchbus.{part.name}"
    part.note()
    task = Prepare(record.attempt, record.user, job.spec.group, part.name, job.node_file(), job.script)
    task.tracking_id, task.cpus, task.mem = record.tracking_id, job.amount("ncpus"), record.terms.mem
    part.enter(Step.FILES, task)


def _become_ready(part: Part) -> None:
    assert part.job
    if part.scripts.prologue or part.job.has_several_nodes:
        part.context.announced.append(part)
    part.record.started = part.context.now
    part.move(Phase.RUNNING)
    part.enter(Step.TERMS)
    follow_when_ready(part)


def follow_when_ready(part: Part) -> None:
    record, job = part.record, part.job
    if record.terms.stop:
        cleanup.close(part, Outcome("stopped"))
    elif part.context.shutdown.certain and record.first:
        turn_away(part, SHUTTING_DOWN)
    elif part.context.shutdown.certain:
        cleanup.close(part, Outcome("interrupted", detail=SHUTTING_DOWN))
    elif record.first and not record.terms.wait:
        assert job and part.owner
        record.spawned, record.started = True, part.context.now
        part.note()
        # The script is in its file by now.
        sent = job if job.script is None else replace(job, script=b"")
        part.enter(Step.START, Start(record.attempt, part.owner, sent, record))
