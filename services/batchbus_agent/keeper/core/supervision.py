"""A part while it has processes: its limits and its stop, and how it ended."""

import signal

from batchbus.model.job import GRACE_SECONDS, Outcome
from batchbus.model.life_cycle import Phase
from batchbus_agent.keeper.core import cleanup, events, limits, patience
from batchbus_agent.keeper.core.instructions import Log, Look, Signal
from batchbus_agent.keeper.core.part import SHUTTING_DOWN, Part, Step
from batchbus_agent.keeper.core.shutdown import seconds_in_doubt


def carry_out(part: Part, signals: tuple[int, ...]) -> None:
    if signals:
        part.tell(Signal(part.record, signals))
    # It is stopped only if it is seen alive, as one that has just ended by itself keeps its own result.
    if part.record.terms.stop:
        part.tell(Look(part.record))


def exited(part: Part, event: events.Exited) -> None:
    record, now = part.record, part.context.now
    part.is_parent = False
    if part.step is not Step.PROCESSES:
        return
    _note_usage(part, event.usage)
    part.handles_sigterm = part.handles_sigterm or event.handles_sigterm
    _first_process_ended(part, event.code)
    if event.code is not None:
        part.doubt_until = now + seconds_in_doubt(event.code, part.handles_sigterm)
    if event.empty:
        conclude(part)
    else:
        part.tell(Look(record))


def seen(part: Part, event: events.Seen) -> None:
    record, now = part.record, part.context.now
    if part.step is not Step.PROCESSES:
        return
    _note_usage(part, event.usage)
    part.handles_sigterm = part.handles_sigterm or event.handles_sigterm
    leader_gone = not event.alive or (record.session and not event.leader_alive)
    if leader_gone and not part.is_parent and not part.exit:
        _first_process_ended(part, None)
    if part.exit and not event.alive:
        conclude(part)
        return
    if event.leader_alive or (event.alive and not record.session):
        _keep_limits(part, event.usage)
    if record.terms.kill:
        part.kill_at = min(part.kill_at, now)
    if now >= part.killed_at + patience.UNKILLABLE_SECONDS:
        part.unkillable = part.hung = True
        cleanup.close(part, record.stopping or part.exit or Outcome("unknown", detail="it could not be killed"))
    elif now >= part.kill_at:
        part.killed_at = min(part.killed_at, now)
        part.tell(Signal(record, (signal.SIGKILL,)))


def _keep_limits(part: Part, usage: events.Usage) -> None:
    record, now = part.record, part.context.now
    if part.exit or record.phase is Phase.STOPPING:
        return
    outcome = limits.usage_passed(record, usage, part.context.cgroups) or part.reason_to_go()
    if outcome is None:
        return
    record.stopping = outcome
    part.move(Phase.STOPPING)
    part.tell(Log({"event": "stopping", "job": record.job_id, "cause": outcome.cause}))
    # Given a grace, a job that is over its memory could take the whole node's.
    if outcome.cause == "memory" or record.terms.kill:
        part.kill_at = now
    else:
        part.kill_at = now + GRACE_SECONDS
        part.tell(Signal(record, (signal.SIGTERM, signal.SIGCONT)))


def _note_usage(part: Part, usage: events.Usage) -> None:
    record = part.record
    record.cput, record.mem = max(record.cput, usage.cput), max(record.mem, usage.mem)
    if usage.out_of_memory:
        record.mem = max(record.mem, record.terms.mem)
        if record.stopping is None:
            record.stopping, part.kill_at = limits.killed_for_memory(record), part.context.now


def _first_process_ended(part: Part, code: int | None) -> None:
    if code is None:
        part.exit = Outcome("unknown", detail=part.why_unknown)
    elif code < 0:
        part.exit = Outcome("signal", 128 - code, f"signal {-code} ({signal.strsignal(-code)})")
    else:
        part.exit = Outcome("exit", code)
    part.exited_at = part.context.now
    # What is left of a job that has been told to go has the rest of its grace.
    if not part.record.stopping:
        part.kill_at = part.context.now


def conclude(part: Part) -> None:
    """It has no process left."""
    record, shutdown, now = part.record, part.context.shutdown, part.context.now
    assert part.exit
    in_doubt = part.doubt_until > part.exited_at
    ended = part.since if part.step is Step.DOUBT else now
    if record.stopping or not in_doubt:
        cleanup.close(part, record.stopping or part.exit)
    elif shutdown.explains(record.started, part.exited_at, part.handles_sigterm):
        shutdown.certain = True
        cleanup.close(part, Outcome("interrupted", detail=SHUTTING_DOWN), ended)
    elif now >= part.doubt_until:
        cleanup.close(part, part.exit, ended)
    elif part.step is not Step.DOUBT:
        part.enter(Step.DOUBT)
