"""The life of an attempt's part on this node: set up, started, watched, stopped and cleaned up."""

import math
import signal
from enum import Enum, auto

from msgspec import Struct, field
from msgspec.structs import replace

from batchbus.messages.node_protocol import AttemptStatus, RunLimits
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import GRACE_SECONDS, NOT_STARTED_STATUS, Outcome, output_path
from batchbus.model.life_cycle import Phase, moved
from batchbus_agent.keeper.core import events, limits
from batchbus_agent.keeper.core.delivery import delivery
from batchbus_agent.keeper.core.health import Health
from batchbus_agent.keeper.core.instructions import (
    Deliver,
    GiveUp,
    Instruction,
    Log,
    Look,
    Note,
    Prepare,
    RunScript,
    Search,
    Signal,
    Start,
    TellOldKeeper,
    Tidy,
)
from batchbus_agent.keeper.core.record import Epilogue, Job, Owner, Record
from batchbus_agent.keeper.core.script_arguments import epilogue_command, prologue_arguments
from batchbus_agent.keeper.core.shutdown import Shutdown, seconds_in_doubt

START_SECONDS = 60.0  # For each step of a start.
CLEANUP_SECONDS = 30.0  # For each step of a clean-up.
HURRIED_SECONDS = 1.0  # For any step, once the part is wanted gone or its folder is known to hang.
UNKILLABLE_SECONDS = 60.0
SAMPLE_SECONDS = 0.5
SHUTTING_DOWN = "the node is shutting down"
_LONGEST_DETAIL = 500
_KEEPER_KILLED = "its keeper was killed while it ran, so its exit status is not known"
_JOURNAL_LOST = "its node lost its journal while it ran, so its exit status is not known"


class Step(Enum):
    """What a part is waiting for, within its phase."""

    ROOM = auto()
    LOOK_UP = auto()
    SEARCH = auto()
    PROLOGUE = auto()
    FILES = auto()
    TERMS = auto()  # It is ready. The first part waits for the others, and those for their stop.
    START = auto()
    PROCESSES = auto()
    DOUBT = auto()  # It is empty, and a shutdown may yet turn out to be why.
    EPILOGUE = auto()
    EPILOGUE_RETRY = auto()
    DELIVERY = auto()
    TIDYING = auto()
    OLD_KEEPER = auto()
    NOTHING = auto()


_SETUP_TASKS = (Step.LOOK_UP, Step.SEARCH, Step.FILES, Step.START)
_CLEANUP_TASKS = (Step.DELIVERY, Step.TIDYING)
# In these, nothing is under way that another keeper could not take over.
_AT_REST = (Step.ROOM, Step.TERMS, Step.PROCESSES, Step.OLD_KEEPER)


class Context(Struct):
    """What the parts share with their machine."""

    tmpdir: str
    cgroups: bool
    now: float = 0.0
    health: Health = field(default_factory=Health)
    shutdown: Shutdown = field(default_factory=Shutdown)
    instructions: list[Instruction] = []
    announced: "list[Part]" = []  # Their moves are not to wait for a heartbeat.
    ended: "list[Part]" = []


class Part:
    def __init__(self, context: Context, record: Record, job: Job | None = None, name: str = "") -> None:
        self.record = record
        self.job = job
        self.step = Step.ROOM
        self.is_parent = False  # The status of its first process is still to come.
        self.unkillable = False
        self._context = context
        self._name = name  # Of its TMPDIR and its files.
        self._scripts = NodeScripts()  # Those that it began with.
        self._owner: Owner | None = None
        self._since = context.now  # The start of the step.
        self.giving_up = False
        self._hung = False
        self._kill_at = math.inf
        self._killed_at = math.inf  # When it first was.
        self._exit: Outcome | None = None  # Of its first process. The slot is kept until the rest have ended.
        self._exited_at = 0.0
        self._doubt_until = -math.inf
        self._handles_sigterm = False
        self._why_unknown = _KEEPER_KILLED

    @property
    def at_rest(self) -> bool:
        return self.step in _AT_REST and self._exit is None

    def status(self) -> AttemptStatus:
        record = self.record
        return AttemptStatus(
            record.attempt,
            record.terms.version,
            record.session,
            record.cput,
            record.mem,
            Phase.SETUP if record.phase is Phase.WAITING else record.phase,
            record.cpus,
            record.gpus,
            idle=self._context.now - record.started if self.step is Step.TERMS else 0.0,
            ending=record.outcome,
        )

    # Setting up

    def begin(self) -> None:
        """Its cpus and GPUs have been set aside."""
        record, job, scripts = self.record, self.job, self._context.health.scripts
        assert job and scripts
        self._scripts, record.started = scripts, self._context.now
        record.spawned = job.launch.adopt and record.first
        self._move(Phase.SETUP)
        if scripts.prologue or job.launch.adopt:
            self._enter(Step.LOOK_UP, Prepare(record.attempt, record.user, job.spec.group))
        else:
            self._make_files()

    def turn_away(self, why: str, fault: str = "") -> None:
        self._close(Outcome("turned_away", detail=why[:_LONGEST_DETAIL], fault=fault))

    def resume(self, is_parent: bool) -> None:
        """Where an earlier keeper left it."""
        record = self.record
        if record.in_old_keeper:
            self._enter(Step.OLD_KEEPER, TellOldKeeper(record))
        elif record.phase is Phase.CLEANUP:
            self._run_epilogue()
        elif record.spawned:
            self.is_parent = is_parent
            if record.stopping:
                self._kill_at = self._context.now + GRACE_SECONDS
            self._enter(Step.PROCESSES, Look(record))
        elif record.phase is Phase.RUNNING and (self.job or not record.first):
            self._enter(Step.TERMS)
            self._follow_when_ready()
        else:
            self.turn_away("its keeper was killed before it had started")

    def prepared(self, answer: events.Prepared) -> None:
        record, job, scripts = self.record, self.job, self._scripts
        assert job
        self._owner, record.uid, record.files = answer.owner, answer.owner.uid, answer.files
        if scripts.epilogue and not record.epilogue:
            arguments = prologue_arguments(record, job, answer.owner.group)
            record.epilogue = Epilogue(scripts.epilogue, scripts.timeout, arguments)
        if job.launch.adopt and record.first:
            self._enter(Step.SEARCH, Search(record.attempt, answer.owner, record.job_id, record.tracking_id))
        elif record.terms.stop:
            self._close(Outcome("stopped"))
        elif self.step is Step.FILES or job.launch.adopt:
            self._become_ready()
        else:
            command = [scripts.prologue, *prologue_arguments(record, job, answer.owner.group)]
            self._note()
            self._enter(Step.PROLOGUE, RunScript("prologue", command, scripts.timeout, record))

    def prologue_ended(self, event: events.ScriptEnded) -> None:
        assert self.job
        if not event.began:
            self._context.health.cannot_start_jobs(event.failure, self.record.user, self._context.now)
            self.turn_away(event.failure)
        elif self._was_cut_short(event):
            self.turn_away(SHUTTING_DOWN)
        elif event.failure:
            self.turn_away(event.failure, fault=event.failure)
        elif self.record.terms.stop:
            self._close(Outcome("stopped"))
        else:
            self.job = replace(self.job, preamble=event.output)
            self.record.started = self._context.now
            self._make_files()

    def found(self, answer: events.Found) -> None:
        record = self.record
        record.tracking_id, record.session = answer.tracking_id, answer.session
        record.tmpdir, record.files = answer.tmpdir, answer.files
        record.started = self._context.now - answer.age
        self.job, self._why_unknown = None, _JOURNAL_LOST
        self._move(Phase.RUNNING)
        self._enter(Step.PROCESSES, Look(record))

    def started(self, answer: events.Started) -> None:
        record = self.record
        record.session, self.is_parent, self.job = answer.pid, True, None
        self._note()
        self._enter(Step.PROCESSES, Log({"event": "started", "job": record.job_id, "pid": answer.pid}))
        # Its terms may have changed while it was on its way.
        self._carry_out(record.terms.signals)

    def not_started(self, cause: events.StartFailure, detail: str) -> None:
        assert self.job
        if self.job.launch.adopt:
            self._adopt_unseen()
            return
        self.record.spawned = False
        if cause == "turned_away":
            self._context.health.cannot_start_jobs(detail[:_LONGEST_DETAIL], self.record.user, self._context.now)
            self.turn_away(detail)
        else:
            self._close(Outcome(cause, NOT_STARTED_STATUS, detail[:_LONGEST_DETAIL]))

    def abandoned(self, event: events.Abandoned) -> None:
        self._hung = self._hung or (not event.error and self.step is not Step.TIDYING)
        if self.step in _CLEANUP_TASKS:
            self._leave_behind(event)
        elif self.job and self.job.launch.adopt:
            self._adopt_unseen()
        elif self.step is Step.START and event.committed:
            why = f"it may have started, but {event.error or 'its start did not return'}"
            self._exit = self._reason_to_go() or Outcome("unknown", detail=why)
            self.job, self._kill_at = None, self._context.now
            self._enter(Step.PROCESSES)
        elif event.error:
            self.not_started("turned_away", event.error)
        elif outcome := self._reason_to_go():
            self._close(outcome)
        else:
            self._start_hung(event.committed)

    def _start_hung(self, committed: bool) -> None:
        record, job, late = self.record, self.job, f"did not answer within {START_SECONDS:g} s"
        assert job
        if self.step is Step.START:
            assert self._owner
            paths = [job.spec.directory or self._owner.home, *job.spec.command[:1]]
            if record.output:
                paths += [output_path(job.spec, record.output.workdir, record.job_id, letter) for letter in ("o", "e")]
            self.not_started("start_failed", f"one of its paths {late}: {', '.join(dict.fromkeys(paths))}")
        elif committed:
            self.not_started("turned_away", f"{self._context.tmpdir} or the spool {late}")
        else:
            self.not_started("start_failed", f"the look-up of the user {record.user} {late}")

    def _adopt_unseen(self) -> None:
        """Its owner or its processes could not be looked up. Its tracking id may still find them."""
        if self.record.first:
            self.found(events.Found(self.record.attempt, self.record.tracking_id))
        else:
            self._become_ready()

    def _make_files(self) -> None:
        record, job = self.record, self.job
        assert job
        record.tmpdir = f"{self._context.tmpdir}/batchbus.{self._name}"
        self._note()
        task = Prepare(record.attempt, record.user, job.spec.group, self._name, job.node_file(), job.script)
        task.tracking_id, task.cpus, task.mem = record.tracking_id, job.amount("ncpus"), record.terms.mem
        self._enter(Step.FILES, task)

    def _become_ready(self) -> None:
        assert self.job
        if self._scripts.prologue or self.job.has_several_nodes:
            self._context.announced.append(self)
        self.record.started = self._context.now
        self._move(Phase.RUNNING)
        self._enter(Step.TERMS)
        self._follow_when_ready()

    def _follow_when_ready(self) -> None:
        record, job = self.record, self.job
        if record.terms.stop:
            self._close(Outcome("stopped"))
        elif self._context.shutdown.certain and record.first:
            self.turn_away(SHUTTING_DOWN)
        elif self._context.shutdown.certain:
            self._close(Outcome("interrupted", detail=SHUTTING_DOWN))
        elif record.first and not record.terms.wait:
            assert job and self._owner
            record.spawned, record.started = True, self._context.now
            self._note()
            # The script is in its file by now.
            sent = job if job.script is None else replace(job, script=b"")
            self._enter(Step.START, Start(record.attempt, self._owner, sent, record))

    def waiting_to_start(self) -> tuple[Job, Owner] | None:
        """What a keeper that takes this one's place needs to start it, and the journal does not have."""
        if self.step is Step.TERMS and self.job and self._owner:
            return self.job, self._owner
        return None

    def take_over(self, job: Job, owner: Owner) -> None:
        self.job, self._owner = job, owner

    # Running and stopping

    def follow(self, terms: RunLimits) -> None:
        record = self.record
        if terms.version <= record.terms.version:
            return
        signals, record.terms = terms.signals[len(record.terms.signals) :], terms
        if self.step is Step.ROOM:
            if terms.stop:
                self.stop_unbegun()
            return
        self._note()
        if self.step is Step.TERMS:
            self._follow_when_ready()
        elif self.step is Step.PROCESSES:
            self._carry_out(signals)
        elif self.step is Step.OLD_KEEPER:
            self._tell(TellOldKeeper(record))

    def stop_unbegun(self) -> None:
        self._close(Outcome("stopped"))

    def _carry_out(self, signals: tuple[int, ...]) -> None:
        if signals:
            self._tell(Signal(self.record, signals))
        # It is stopped only if it is seen alive, as one that has just ended by itself keeps its own result.
        if self.record.terms.stop:
            self._tell(Look(self.record))

    def tick(self, sample: bool) -> None:
        record, step, now = self.record, self.step, self._context.now
        if step is Step.PROCESSES:
            urgent = record.stopping or self._exit or limits.walltime_passed(record, now)
            if urgent or (sample and now >= self._since + SAMPLE_SECONDS / 2):
                self._tell(Look(record))
        elif step is Step.TERMS:
            self._follow_when_ready()
        elif step is Step.DOUBT:
            self._conclude()
        elif step is Step.EPILOGUE_RETRY:
            self._run_epilogue()
        elif now >= self._since + self._patience() and not self.giving_up:
            self.giving_up = True
            self._tell(GiveUp(record.attempt))

    def _patience(self) -> float:
        if self.step in _SETUP_TASKS:
            adopted = self.job and self.job.launch.adopt
            return HURRIED_SECONDS if self._reason_to_go() and not adopted else START_SECONDS
        if self.step in _CLEANUP_TASKS:
            turned_away = self.record.outcome and self.record.outcome.cause == "turned_away"
            return HURRIED_SECONDS if turned_away or self._hung or self.record.terms.kill else CLEANUP_SECONDS
        return math.inf

    def _reason_to_go(self) -> Outcome | None:
        if self.record.terms.stop:
            return Outcome("stopped")
        return limits.walltime_passed(self.record, self._context.now)

    def exited(self, event: events.Exited) -> None:
        record, now = self.record, self._context.now
        self.is_parent = False
        if self.step is not Step.PROCESSES:
            return
        self._note_usage(event.usage)
        self._handles_sigterm = self._handles_sigterm or event.handles_sigterm
        self._first_process_ended(event.code)
        if event.code is not None:
            self._doubt_until = now + seconds_in_doubt(event.code, self._handles_sigterm, now - record.started)
        if event.empty:
            self._conclude()
        else:
            self._tell(Look(record))

    def seen(self, event: events.Seen) -> None:
        record, now = self.record, self._context.now
        if self.step is not Step.PROCESSES:
            return
        self._note_usage(event.usage)
        self._handles_sigterm = self._handles_sigterm or event.handles_sigterm
        leader_gone = not event.alive or (record.session and not event.leader_alive)
        if leader_gone and not self.is_parent and not self._exit:
            self._first_process_ended(None)
        if self._exit and not event.alive:
            self._conclude()
            return
        if event.leader_alive or (event.alive and not record.session):
            self._keep_limits(event.usage)
        if record.terms.kill:
            self._kill_at = min(self._kill_at, now)
        if now >= self._killed_at + UNKILLABLE_SECONDS:
            self.unkillable = self._hung = True
            self._close(record.stopping or self._exit or Outcome("unknown", detail="it could not be killed"))
        elif now >= self._kill_at:
            self._killed_at = min(self._killed_at, now)
            self._tell(Signal(record, (signal.SIGKILL,)))

    def _keep_limits(self, usage: events.Usage) -> None:
        record, now = self.record, self._context.now
        if self._exit or record.phase is Phase.STOPPING:
            return
        outcome = limits.usage_passed(record, usage, self._context.cgroups) or self._reason_to_go()
        if outcome is None:
            return
        record.stopping = outcome
        self._move(Phase.STOPPING)
        self._tell(Log({"event": "stopping", "job": record.job_id, "cause": outcome.cause}))
        # Given a grace, a job that is over its memory could take the whole node's.
        if outcome.cause == "memory" or record.terms.kill:
            self._kill_at = now
        else:
            self._kill_at = now + GRACE_SECONDS
            self._tell(Signal(record, (signal.SIGTERM, signal.SIGCONT)))

    def _note_usage(self, usage: events.Usage) -> None:
        record = self.record
        record.cput, record.mem = max(record.cput, usage.cput), max(record.mem, usage.mem)
        if usage.out_of_memory:
            record.mem = max(record.mem, record.terms.mem)
            if record.stopping is None:
                record.stopping, self._kill_at = limits.killed_for_memory(record), self._context.now

    def _first_process_ended(self, code: int | None) -> None:
        if code is None:
            self._exit = Outcome("unknown", detail=self._why_unknown)
        elif code < 0:
            self._exit = Outcome("signal", 128 - code, f"signal {-code} ({signal.strsignal(-code)})")
        else:
            self._exit = Outcome("exit", code)
        self._exited_at = self._context.now
        # What is left of a job that has been told to go has the rest of its grace.
        if not self.record.stopping:
            self._kill_at = self._context.now

    def _conclude(self) -> None:
        """It has no process left."""
        record, shutdown, now = self.record, self._context.shutdown, self._context.now
        assert self._exit
        in_doubt = self._doubt_until > self._exited_at
        ended = self._since if self.step is Step.DOUBT else now
        if record.stopping or not in_doubt:
            self._close(record.stopping or self._exit)
        elif shutdown.explains(record.started, self._exited_at, self._handles_sigterm):
            shutdown.certain = True
            self._close(Outcome("interrupted", detail=SHUTTING_DOWN), ended)
        elif now >= self._doubt_until:
            self._close(self._exit, ended)
        elif self.step is not Step.DOUBT:
            self._enter(Step.DOUBT)

    # Cleaning up

    def _close(self, outcome: Outcome, ended: float | None = None) -> None:
        record = self.record
        if record.spawned or (record.phase is Phase.RUNNING and not record.first):
            walltime = (self._context.now if ended is None else ended) - record.started
            outcome = replace(outcome, walltime=max(walltime, 0.0), cput=record.cput, mem=record.mem)
        record.outcome = outcome
        if record.phase is Phase.WAITING:
            # It has nothing to clean up, but an earlier attempt's output may be waiting for its name.
            if task := delivery(record, None, outcome, b"", b""):
                self._tell(replace(task, attempt=None))
            self._end()
            return
        self._move(Phase.CLEANUP, sync=outcome.cause == "interrupted")
        if record.epilogue and record.spawned:
            self._context.announced.append(self)
        self._run_epilogue()

    def _run_epilogue(self) -> None:
        record = self.record
        assert record.outcome
        if record.epilogue is None:
            self._deliver(b"")
            return
        task = RunScript("epilogue", epilogue_command(record.epilogue, record.session, record.outcome), 0, record)
        task.seconds = record.epilogue.timeout
        if self.step is Step.EPILOGUE_RETRY:
            self.step = Step.EPILOGUE
            self._tell(task)
        else:
            self._enter(Step.EPILOGUE, task)

    def epilogue_ended(self, event: events.ScriptEnded) -> None:
        record = self.record
        assert record.outcome and record.epilogue
        if not event.began and self._context.now < self._since + record.epilogue.timeout:
            self.step = Step.EPILOGUE_RETRY
            return
        if event.failure and not record.outcome.fault and not self._was_cut_short(event):
            record.outcome = replace(record.outcome, fault=event.failure)
        record.epilogue = None
        self._note()
        self._deliver(event.output)

    def _was_cut_short(self, event: events.ScriptEnded) -> bool:
        """A site's script that a shutdown kills says nothing about the node."""
        return event.signalled and self._context.shutdown.explains(self._since, self._context.now, False)

    def _deliver(self, epilogue: bytes) -> None:
        assert self.record.outcome
        prologue = self.job.preamble if self.job else b""
        if task := delivery(self.record, self._owner, self.record.outcome, prologue, epilogue):
            self._enter(Step.DELIVERY, task)
        else:
            self._tidy()

    def _tidy(self) -> None:
        record = self.record
        self._enter(Step.TIDYING, Tidy(record.attempt, record.tmpdir, record.files, record.tracking_id))

    def done(self) -> None:
        if self.step is Step.DELIVERY:
            self._tidy()
        else:
            self._end()

    def _leave_behind(self, event: events.Abandoned) -> None:
        """The work is tried once more with nobody waiting, so that it is done if the folder comes back."""
        record, task = self.record, event.task
        assert isinstance(task, Deliver | Tidy)
        self._tell(Log({"event": "clean-up left behind", "job": record.job_id, "step": self.step.name.lower()}))
        # A job that never started may be tried again elsewhere, and must not have its files moved under it.
        if isinstance(task, Tidy) or record.spawned:
            self._tell(replace(task, attempt=None))
        self.done()

    def old_keeper_gave(self, outcome: Outcome) -> None:
        self.record.outcome = outcome
        self._end()

    def _end(self) -> None:
        record = self.record
        assert record.outcome
        self.job = record.output = None
        self._move(Phase.ENDED, sync=record.outcome.cause == "interrupted")
        cause, status = record.outcome.cause, record.outcome.exit_status
        self._enter(Step.NOTHING, Log({"event": "ended", "job": record.job_id, "cause": cause, "exit_status": status}))
        self._context.ended.append(self)

    def _move(self, phase: Phase, sync: bool = False) -> None:
        self.record.phase = moved(self.record.phase, phase)
        self._context.instructions.append(Note(self.record, sync))

    def _note(self) -> None:
        self._context.instructions.append(Note(self.record))

    def _tell(self, instruction: Instruction) -> None:
        self._context.instructions.append(instruction)

    def _enter(self, step: Step, instruction: Instruction | None = None) -> None:
        self.step, self._since, self.giving_up = step, self._context.now, False
        if instruction:
            self._context.instructions.append(instruction)
