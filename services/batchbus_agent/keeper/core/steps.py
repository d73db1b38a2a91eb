"""What can reach a part at any step: new terms, the passing of time, a task that is abandoned, and a new keeper."""

import math

from batchbus.messages.node_protocol import RunLimits
from batchbus.model.job import GRACE_SECONDS, Outcome
from batchbus.model.life_cycle import Phase
from batchbus_agent.keeper.core import cleanup, events, limits, patience, setup, supervision
from batchbus_agent.keeper.core.instructions import GiveUp, Look, TellOldKeeper
from batchbus_agent.keeper.core.part import SAMPLE_SECONDS, SETUP_TASKS, Part, Step


def resume(part: Part, is_parent: bool) -> None:
    """Where an earlier keeper left it."""
    record = part.record
    if record.in_old_keeper:
        part.enter(Step.OLD_KEEPER, TellOldKeeper(record))
    elif record.phase is Phase.CLEANUP:
        cleanup.run_epilogue(part)
    elif record.spawned:
        part.is_parent = is_parent
        if record.stopping:
            part.kill_at = part.context.now + GRACE_SECONDS
        part.enter(Step.PROCESSES, Look(record))
    elif record.phase is Phase.RUNNING and (part.job or not record.first):
        part.enter(Step.TERMS)
        setup.follow_when_ready(part)
    else:
        setup.turn_away(part, "its keeper was killed before it had started")


def follow(part: Part, terms: RunLimits) -> None:
    record = part.record
    if terms.version <= record.terms.version:
        return
    signals, record.terms = terms.signals[len(record.terms.signals) :], terms
    if part.step is Step.ROOM:
        if terms.stop:
            cleanup.close(part, Outcome("stopped"))
        return
    part.note()
    if part.step is Step.TERMS:
        setup.follow_when_ready(part)
    elif part.step is Step.PROCESSES:
        supervision.carry_out(part, signals)
    elif part.step is Step.OLD_KEEPER:
        part.tell(TellOldKeeper(record))


def tick(part: Part, sample: bool) -> None:
    record, step, now = part.record, part.step, part.context.now
    if step is Step.PROCESSES:
        urgent = record.stopping or part.exit or limits.walltime_passed(record, now)
        if urgent or (sample and now >= part.since + SAMPLE_SECONDS / 2):
            part.tell(Look(record))
    elif step is Step.TERMS:
        setup.follow_when_ready(part)
    elif step is Step.DOUBT:
        supervision.conclude(part)
    elif step is Step.EPILOGUE_RETRY:
        cleanup.run_epilogue(part)
    elif now >= part.since + _patience(part) and not part.giving_up:
        part.giving_up = True
        part.tell(GiveUp(record.attempt))


def _patience(part: Part) -> float:
    if part.step in SETUP_TASKS:
        adopted = part.job and part.job.launch.adopt
        return patience.HURRIED_SECONDS if part.reason_to_go() and not adopted else patience.START_SECONDS
    if part.step is Step.DELIVERY:
        turned_away = part.record.outcome and part.record.outcome.cause == "turned_away"
        if turned_away or part.hung or part.record.terms.kill:
            return patience.HURRIED_SECONDS
        return patience.CLEANUP_SECONDS
    return math.inf


def abandoned(part: Part, event: events.Abandoned) -> None:
    if not event.error:
        part.hung = True
    if part.step is Step.DELIVERY:
        cleanup.leave_behind(part, event)
    else:
        setup.abandoned(part, event)
