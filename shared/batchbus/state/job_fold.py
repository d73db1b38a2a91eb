"""The part of the fold that is about jobs: each event moves a job, or one of its parts, through its life cycle."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from batchbus.ids import WHOLE
from batchbus.messages import events
from batchbus.model.index_set import IndexSet
from batchbus.model.job import Job, Members, Outcome, Part, Past, Run
from batchbus.model.life_cycle import Phase, can_move, moved
from batchbus.state import avoidance
from batchbus.state.dependencies import fate_of

if TYPE_CHECKING:
    from batchbus.state.cluster import State


def _submitted(state: "State", event: events.Submitted) -> None:
    state.dependencies.add_jobs(event.first, len(event.bundle.entries))
    tally = state.shares.users[event.origin.user]
    for job in state.jobs_in(event):
        state.jobs[job.id] = job
        tally.waiting += len(job.members.every) if job.members else 1
        if job.spec.depend:
            state.dependencies.link(job)
        state.on_change(job)


def _altered(state: "State", event: events.Altered) -> None:
    job = state.running.get((event.job, event.index)) or state.jobs[event.job]
    if run := job.run:
        # Its walltime is on timelines, and its queue decides which quotas and which reservation it counts in.
        state.occupy(job, run, -1)
        if event.request.walltime != job.request.walltime:
            run.walltime = event.request.walltime
        job.spec, job.request = event.spec, state.shared_request(event.request)
        run.version += 1
        state.occupy(job, run, 1)
    else:
        if job.unmet:
            job.freed = state.time
        state.dependencies.unlink(job)
        job.spec, job.request = event.spec, state.shared_request(event.request)
        state.dependencies.link(job)
        avoidance.forget(job)
    _touch(state, job)


def _held(state: "State", event: events.Held) -> None:
    job = state.jobs[event.job]
    if job.holds and not (event.holds or job.run):
        job.freed = state.time
    job.holds = event.holds
    job.system_hold = (event.why or job.system_hold) if "s" in event.holds else None
    _touch(state, job)


def _started(state: "State", event: events.Started) -> None:
    job = whole = state.jobs[event.job]
    first = True
    if members := whole.members:
        members.waiting.remove(event.index)
        first = not members.began
        members.began = members.began or state.time
        job = members.running[event.index] = whole.member(event.index)
        members.requeued.pop(event.index, None)
        state.on_change(whole)
    phase = Phase.SETUP if event.setup else Phase.RUNNING
    job.move(phase)
    job.attempts += 1
    parts = {slot.node: Part(phase) for slot in event.slots}
    job.run = Run(event.slots, state.time, event.walltime, state.usage(job.request, event.slots), parts)
    job.run.held_back = event.setup and len(parts) > 1
    state.shares.started(job, state.time)
    state.occupy(job, job.run, 1)
    _touch(state, job)
    if first:
        _tell_dependents(state, event.job)


def _part_moved(state: "State", event: events.PartMoved) -> None:
    job, run = _running(state, event.job, event.index)
    part = run.parts[event.node]
    part.phase = moved(part.phase, event.phase)
    if event.phase is Phase.STOPPING:
        run.version += 1
        _touch(state, job)
    elif event.result:
        run.result = event.result
        _wind_up(state, job, run, Phase.CLEANUP)
    elif job.phase is Phase.SETUP and all(other.phase is Phase.RUNNING for other in run.parts.values()):
        job.move(Phase.RUNNING)
        if run.held_back:
            run.held_back = False
            run.version += 1
        _touch(state, job)


def _part_orphaned(state: "State", event: events.PartOrphaned) -> None:
    _running(state, event.job, event.index)[1].parts[event.node].orphaned = True


def _part_ended(state: "State", event: events.PartEnded) -> None:
    job = state.running.get((event.job, event.index)) or state.awaiting[event.job, event.index]
    run = job.run
    assert run
    part = run.parts[event.node]
    part.cput, part.mem = event.outcome.cput, event.outcome.mem
    first_setback = event.setback is not None and run.setback is None
    if first_setback:
        run.setback, run.again = event.setback, event.again
    if event.node == run.first_node:
        run.result = event.outcome
    if job.phase is Phase.ENDED:
        run.awaited = tuple(node for node in run.awaited if node != event.node)
        return
    state.free_part(job, run, event.node)
    if event.node == run.first_node:
        _wind_up(state, job, run, Phase.CLEANUP)
    elif first_setback:
        _wind_up(state, job, run, Phase.STOPPING)


def _wind_up(state: "State", job: Job, run: Run, phase: Phase) -> None:
    """Every part that is left is to go."""
    if can_move(job.phase, phase):
        job.move(phase)
    if len(run.parts) > 1:
        run.version += 1
    state.forget_timelines(job)
    _touch(state, job)


def _stopping(state: "State", event: events.Stopping) -> None:
    job, run = _running(state, event.job, event.index)
    if job.phase not in (Phase.STOPPING, Phase.CLEANUP):
        job.move(Phase.STOPPING)
    run.stop = event.stop
    if job.request.reservation:  # If it has been turned out, timelines no longer count it.
        state.forget_timelines(job)
    run.version += 1
    _touch(state, job)


def _signalled(state: "State", event: events.Signalled) -> None:
    job, run = _running(state, event.job, event.index)
    run.signals += (event.signal,)
    run.version += 1
    _touch(state, job)


def _requeued(state: "State", event: events.Requeued) -> None:
    job, run = _running(state, event.job, event.index)
    state.occupy(job, run, -1)
    job.move(Phase.WAITING)
    job.run, job.retry = None, event.retry
    job.rerun = job.rerun or event.ran
    if event.counts or event.why:
        job.node_failures += 1
    if event.retry and event.retry.avoid:
        state.avoiding.add(job.id)
    state.shares.users[job.origin.user].waiting += 1
    whole = state.jobs[event.job]
    if members := whole.members:
        del members.running[event.index]
        members.waiting.put_back(event.index)
        members.requeued[event.index] = Past(job.attempts, job.rerun, job.node_failures, job.retry)
    _touch(state, whole)


def _ended(state: "State", event: events.Ended) -> None:
    whole = state.jobs[event.job]
    members = whole.members
    job = members.running.pop(event.index) if members else whole
    if run := job.run:
        state.occupy(job, run, -1)
        state.shares.ran(job, state.time - run.started)
        for part in run.parts.values():
            if part.phase is not Phase.ENDED:
                part.phase = moved(part.phase, Phase.ENDED)
        if event.awaited:
            run.awaited = event.awaited
            state.awaiting[job.key] = job
            state.awaiting[whole.key] = whole
    else:
        state.shares.users[job.origin.user].waiting -= 1
    _finish(state, job, event.outcome)
    if members:
        _count(members, event.outcome, 1)
        _members_changed(state, whole, members)


def _result_came(state: "State", event: events.ResultCame) -> None:
    whole = state.awaiting[event.job, WHOLE]
    job = state.awaiting.pop((event.job, event.index))
    assert job.run and job.outcome
    job.run.awaited = ()
    if members := whole.members:
        _count(members, job.outcome, -1)
        _count(members, event.outcome, 1)
    _correct(state, job, event.outcome)
    if members:
        if whole.phase is Phase.ENDED:
            _correct(state, whole, _array_outcome(members))
        if not any(number == whole.id and index != WHOLE for number, index in state.awaiting):
            del state.awaiting[whole.key]


def _correct(state: "State", job: Job, outcome: Outcome) -> None:
    """It keeps the time of its end."""
    before, job.outcome = job.outcome, outcome
    assert before
    if outcome != before:
        state.on_correction(job, before)
        if job.index == WHOLE:
            state.dependencies.fates[job.id] = fate_of(job, outcome)
            _tell_dependents(state, job.id)


def _dropped(state: "State", event: events.Dropped) -> None:
    whole = state.jobs[event.job]
    members = whole.members
    assert members
    members.dropped = event.outcome
    before = len(members.waiting)
    if event.members is None:
        members.waiting, members.given_up = IndexSet(), True
    else:
        members.waiting.discard(range(*part) for part in event.members)
    members.dropped_count += before - len(members.waiting)
    state.shares.users[whole.origin.user].waiting -= before - len(members.waiting)
    _members_changed(state, whole, members)


def _count(members: Members, outcome: Outcome, sign: int) -> None:
    if outcome.cause == "unknown":
        members.unknown += sign
    elif not outcome.succeeded:
        members.failed += sign


def _members_changed(state: "State", whole: Job, members: Members) -> None:
    if members.waiting or members.running:
        state.on_change(whole)
    else:
        _finish(state, whole, _array_outcome(members))


def _array_outcome(members: Members) -> Outcome:
    """With PBS's codes: 1 if a member failed, and 2 if one was deleted."""
    if members.given_up and members.dropped:
        return replace(members.dropped, exit_status=2 if members.began else None)
    counts = (members.failed, "failed"), (members.dropped_count, "were deleted"), (members.unknown, "have no result")
    detail = " and ".join(f"{count} of {len(members.every)} members {verb}" for count, verb in counts if count)
    if members.dropped_count:
        return Outcome("members", 2, detail)
    if members.failed:
        return Outcome("members", 1, detail)
    return Outcome("unknown", 1, detail) if members.unknown else Outcome("members", 0)


def _finish(state: "State", job: Job, outcome: Outcome) -> None:
    job.move(Phase.ENDED)
    job.outcome, job.script = outcome, None
    if job.index == WHOLE:
        del state.jobs[job.id]
        state.avoiding.discard(job.id)
        state.dependencies.ended(job, fate_of(job, outcome))
        _tell_dependents(state, job.id)
    _touch(state, job)


def _running(state: "State", number: int, index: int) -> tuple[Job, Run]:
    job = state.running[number, index]
    assert job.run
    return job, job.run


def _touch(state: "State", job: Job) -> None:
    job.revision += 1
    job.modified = state.time
    if state.top_job and state.top_job.job == job.id and job.index == WHOLE:
        state.top_job = None
    state.on_change(job)


def _tell_dependents(state: "State", number: int) -> None:
    if number in state.dependencies.dependents:
        for job in state.dependencies.affected_by(number):
            job.freed = state.time
            state.on_change(job)


FOLDS: dict[type, Callable[["State", Any], None]] = {
    events.Submitted: _submitted,
    events.Altered: _altered,
    events.Held: _held,
    events.Started: _started,
    events.PartMoved: _part_moved,
    events.PartOrphaned: _part_orphaned,
    events.PartEnded: _part_ended,
    events.Stopping: _stopping,
    events.Signalled: _signalled,
    events.Requeued: _requeued,
    events.Ended: _ended,
    events.ResultCame: _result_came,
    events.Dropped: _dropped,
}
