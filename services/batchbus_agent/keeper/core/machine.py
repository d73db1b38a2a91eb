"""The keeper's machine. It judges orders, sets cpus and GPUs aside, passes events to their parts, and reports."""

import hashlib
import signal
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from batchbus.ids import format_id
from batchbus.messages.formats import FORMAT
from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Attempt, Orders, Report, RunLimits
from batchbus.model.job import Outcome
from batchbus.model.life_cycle import Phase
from batchbus_agent.keeper.core import cleanup, events, setup, steps, supervision
from batchbus_agent.keeper.core.delivery import delivery, output_of
from batchbus_agent.keeper.core.indices import Indices
from batchbus_agent.keeper.core.instructions import Deliver, Forget, Instruction, Join, Log, Look, Probe, Signal, Tidy
from batchbus_agent.keeper.core.part import SAMPLE_SECONDS, SHUTTING_DOWN, Context, Part, Step
from batchbus_agent.keeper.core.record import Head, Job, Owner, Record


class Host(Struct, frozen=True):
    """What the machine cannot find out for itself."""

    tmpdir: str
    cgroups: bool
    tracking_ids: range
    secret: bytes  # Keeps other users from guessing the name of a TMPDIR.


class Handover(Struct):
    """What a keeper tells the one that it becomes by `exec`, besides the journal."""

    children: list[Attempt] = []  # Their first processes can still be waited for.
    ready: list[tuple[Job, Owner]] = []  # They wait for their other parts.
    position: int = 0


class Machine:
    def __init__(self, host: Host, head: Head, seen: Mark) -> None:
        self.live: dict[Attempt, Part] = {}
        self._results: dict[Attempt, Outcome] = {}  # Until DECIDED has them.
        self._queued: dict[Attempt, Part] = {}  # Those of the live that wait for room.
        self._unkillable: dict[Attempt, Record] = {}  # They have ended, and still have processes.
        self._context = Context(host.tmpdir, host.cgroups)
        self._host = host
        self._head = head
        self._seen = seen
        self._position = seen.position  # Of the latest orders.
        self._cpus, self._gpus = Indices(), Indices()
        self._paused = False
        self._sampled = 0.0
        self._answer = ""
        self._fresh: list[tuple[Attempt, Outcome]] = []
        self._heartbeat_due = False
        self._health_told: str | None = None

    @property
    def results_waiting(self) -> int:
        return len(self._fresh)

    @property
    def is_idle(self) -> bool:
        return not self.live and not self._unkillable

    @property
    def at_rest(self) -> bool:
        """Whether another keeper could take over from the journal and a handover, and lose nothing."""
        return not self._unkillable and all(part.at_rest for part in self.live.values())

    def is_giving_up(self, attempt: Attempt) -> bool:
        return attempt in self.live and self.live[attempt].giving_up

    def handover(self) -> Handover:
        ready = [waiting for part in self.live.values() if (waiting := part.waiting_to_start())]
        return Handover([attempt for attempt, part in self.live.items() if part.is_parent], ready, self._position)

    def resume(self, records: Iterable[Record], handover: Handover, now: float) -> list[Instruction]:
        """Takes up the parts that an earlier keeper of this boot had, in place of any that we have of them."""
        self._context.now = now
        self._position = max(self._position, handover.position)
        children = set(handover.children)
        ready = {job.launch.attempt: (job, owner) for job, owner in handover.ready}
        for record in records:
            if record.phase is Phase.ENDED:
                assert record.outcome
                self._results[record.attempt] = record.outcome
                self._context.instructions.append(Tidy(None, record.tmpdir, record.files, record.tracking_id))
                continue
            self._cpus.hold(record.cpus)
            self._gpus.hold(record.gpus)
            part = self.live[record.attempt] = Part(self._context, record)
            if record.attempt in ready:
                part.job, part.owner = ready[record.attempt]
            steps.resume(part, record.attempt in children)
        return self._settle()

    def sweep(self, records: Iterable[Record]) -> list[Instruction]:
        """After the parts that a reboot ended. The negotiator learns of those from the new incarnation."""
        instructions: list[Instruction] = []
        for record in records:
            if task := delivery(record, None, record.stopping or Outcome("interrupted"), b"", b""):
                instructions.append(replace(task, attempt=None))
            instructions.append(Tidy(None, record.tmpdir, record.files, record.tracking_id))
        return instructions

    def handle(self, event: events.Event, now: float) -> list[Instruction]:
        context = self._context
        context.now = now
        match event:
            case events.Prepared():
                setup.prepared(self.live[event.attempt], event)
            case events.Started():
                setup.started(self.live[event.attempt], event)
            case events.Exited() if event.attempt in self.live:
                supervision.exited(self.live[event.attempt], event)
            case events.Done() if event.attempt:
                cleanup.done(self.live[event.attempt])
            case events.Seen():
                self._seen_processes(event)
            case Orders():
                self._obey(event)
            case events.Tick():
                self._tick()
            case events.NotStarted():
                setup.not_started(self.live[event.attempt], event.cause, event.detail, event.passing)
            case events.Found():
                setup.found(self.live[event.attempt], event)
            case events.ScriptEnded():
                self._script_ended(event)
            case events.Abandoned(task=Probe()):
                context.health.probed(event.error or f"{context.tmpdir} or the spool does not answer", now)
            case events.Abandoned() if event.task.attempt:
                steps.abandoned(self.live[event.task.attempt], event)
            case events.Probed():
                context.health.probed(event.trouble, now)
            case events.JournalChanged():
                context.health.journal_trouble = event.trouble
            case events.Terminated():
                context.shutdown.signalled = now
                self._tick()
            case events.AgentChanged():
                context.shutdown.agent_connected = event.connected
            case events.Paused():
                self._paused = event.paused
            case events.OldKeeperReported():
                self._old_keeper_reported(event)
        return self._settle(admit=isinstance(event, (Orders, events.Tick)))

    def news(self, now: float) -> Report | None:
        """What should not wait for the next heartbeat."""
        self._context.now = now
        # A job that a sick node turns away must not be sent straight back to it.
        health = self._health()
        if self._heartbeat_due or health != self._health_told or (self._fresh and health):
            return self.heartbeat(now)
        results, announced = self._fresh, self._context.announced
        if not results and not announced:
            return None
        self._fresh, self._context.announced = [], []
        holding = [part.status() for part in dict.fromkeys(announced) if part.step is not Step.NOTHING]
        return Report(self._head.incarnation, results, holding) if results or holding else None

    def heartbeat(self, now: float) -> Report:
        self._context.now = now
        self._fresh, self._context.announced = [], []
        self._heartbeat_due, self._health_told = False, self._health()
        return Report(
            self._head.incarnation,
            list(self._results.items()),
            [part.status() for part in self.live.values()],
            declared={},
            scripts=self._context.health.scripts,
            health=self._health_told,
            cgroups=self._host.cgroups,
            answer=self._answer,
            store=self._head.store,
            seen=self._seen,
            format=FORMAT,
        )

    def _health(self) -> str | None:
        if self._context.shutdown.certain:
            return SHUTTING_DOWN
        for record in self._unkillable.values():
            return f"a process of job {record.job_id} cannot be killed"
        return self._context.health.trouble

    def _obey(self, orders: Orders) -> None:
        context = self._context
        if orders.challenge:
            self._answer, self._heartbeat_due = orders.challenge, True
        if orders.incarnation != self._head.incarnation:
            return
        if orders.store != self._head.store:
            if self._head.store:
                self._move_to(orders.store, orders.keep)
                return
            self._join(replace(self._head, store=orders.store), [])
        if orders.position < self._position:
            context.instructions.append(Log({"event": "late orders ignored", "position": orders.position}))
            return
        self._position = orders.position
        self._cpus.count, self._gpus.count = orders.cpus, orders.gpus
        if orders.scripts != context.health.scripts:
            context.health.follow(orders.scripts)
            context.instructions += context.health.due(context.now)
            self._heartbeat_due = True
        done = [attempt for attempt in orders.forget if self._results.pop(attempt, None)]
        # After a launch too, or the next keeper would obey a deposed negotiator that does not know the job.
        if done or orders.launches:
            self._seen = Mark(orders.position, orders.term)
            context.instructions.append(Forget(done, self._seen))
        for job in _jobs_in(orders):
            attempt = job.launch.attempt
            if attempt in self.live:
                steps.follow(self.live[attempt], job.launch.terms)
            elif attempt not in self._results:
                self._take(job)
        self._follow(orders.terms)
        for order in orders.deliveries:
            job_id = format_id(order.attempt.job, orders.server, order.attempt.index)
            if output := output_of(job_id, order.origin.workdir, order.spec):
                context.instructions.append(Deliver(None, order.origin.user, output))

    def _follow(self, changes: Iterable[tuple[Attempt, RunLimits]]) -> None:
        for attempt, terms in changes:
            part = self.live.get(attempt)
            if part and part.step is not Step.NOTHING:
                steps.follow(part, terms)

    def _take(self, job: Job) -> None:
        """It is not in the journal while it waits for room. If it is lost, the order comes again."""
        launch, attempt = job.launch, job.launch.attempt
        job_id = format_id(attempt.job, job.server, attempt.index)
        # The same for any keeper, so that one with no journal can still find the part's processes and its cgroup.
        identity = f"{self._head.store} {job.node} {job_id} {attempt.number}".encode()
        number = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
        tracking_id = self._host.tracking_ids[number % len(self._host.tracking_ids)]
        record = Record(attempt, job_id, launch.terms, launch.origin.user, tracking_id, node_gpus=self._gpus.count)
        record.first, record.rerunnable = job.node == launch.slots[0].node, job.spec.rerunnable
        if record.first:
            record.output, record.rerun = output_of(job_id, launch.origin.workdir, job.spec), launch.rerun
        name = f"{attempt.job}.{hashlib.blake2b(self._host.secret + identity, digest_size=6).hexdigest()}"
        part = self.live[attempt] = Part(self._context, record, job, name)
        if launch.adopt:
            # Whatever is left of it is using its share already.
            self._begin(part, job.amount("ncpus"), job.amount("ngpus"))
        elif launch.terms.stop:
            cleanup.close(part, Outcome("stopped"))
        else:
            self._queued[attempt] = part

    def _admit(self) -> None:
        health = self._health()
        if not health and (health is None or self._paused or self._context.shutdown.is_recent(self._context.now)):
            return
        for attempt, part in list(self._queued.items()):
            assert part.job
            # Of a resource that the node does not count, there is nothing to set aside.
            cpus = part.job.amount("ncpus") if self._cpus.count else 0
            gpus = part.job.amount("ngpus") if self._gpus.count else 0
            if health:
                setup.turn_away(part, health)
            elif cpus > self._cpus.count or gpus > self._gpus.count:
                setup.turn_away(part, f"the node has only {self._cpus.count} cpus and {self._gpus.count} GPUs")
            elif self._cpus.has_room_for(cpus) and self._gpus.has_room_for(gpus):
                del self._queued[attempt]
                self._begin(part, cpus, gpus)

    def _begin(self, part: Part, cpus: int, gpus: int) -> None:
        part.record.cpus = self._cpus.take(cpus)
        part.record.gpus = self._gpus.take(gpus) if gpus else ()
        setup.begin(part)

    def _settle(self, admit: bool = False) -> list[Instruction]:
        context = self._context
        if context.ended:
            self._collect_results()
            admit = True
        if admit and self._queued:
            self._admit()
            self._collect_results()
        instructions, context.instructions = context.instructions, []
        return instructions

    def _collect_results(self) -> None:
        for part in self._context.ended:
            record = part.record
            assert record.outcome
            del self.live[record.attempt]
            self._queued.pop(record.attempt, None)
            self._cpus.release(record.cpus)
            self._gpus.release(record.gpus)
            self._results[record.attempt] = record.outcome
            self._fresh.append((record.attempt, record.outcome))
            if part.unkillable:
                self._unkillable[record.attempt] = record
        self._context.ended.clear()

    def _tick(self) -> None:
        context = self._context
        context.instructions += context.health.due(context.now)
        # All parts at once, as a look at any of them reads the whole table of processes.
        sample = context.now >= self._sampled + SAMPLE_SECONDS
        for part in self.live.values():
            steps.tick(part, sample)
        if sample:
            self._sampled = context.now
            context.instructions += [Look(record) for record in self._unkillable.values()]

    def _seen_processes(self, event: events.Seen) -> None:
        if event.attempt in self._unkillable:
            record = self._unkillable[event.attempt]
            if event.alive:
                self._context.instructions.append(Signal(record, (signal.SIGKILL,)))
            else:
                del self._unkillable[event.attempt]
                self._context.instructions.append(Tidy(None, record.tmpdir, record.files, record.tracking_id))
        elif event.attempt in self.live:
            supervision.seen(self.live[event.attempt], event)

    def _script_ended(self, event: events.ScriptEnded) -> None:
        if event.attempt is None:
            self._context.health.checked(event.failure, event.began, self._context.now)
        elif event.kind == "prologue":
            setup.prologue_ended(self.live[event.attempt], event)
        else:
            cleanup.epilogue_ended(self.live[event.attempt], event)

    def _old_keeper_reported(self, event: events.OldKeeperReported) -> None:
        parts = {attempt: part for attempt, part in self.live.items() if part.step is Step.OLD_KEEPER}
        for status in event.holding:
            if status.attempt in parts:
                record = parts[status.attempt].record
                record.session, record.cput, record.mem = status.session, status.cput, status.mem
        for attempt, outcome in event.results:
            if attempt in parts:
                cleanup.old_keeper_gave(parts.pop(attempt), outcome)

    def _move_to(self, store: str, keep: list[tuple[Attempt, RunLimits]] | None) -> None:
        """A restored store, which will give out again the numbers of attempts that it does not know."""
        if keep is None:
            return
        known = dict(keep)
        strange = [part.record for attempt, part in self.live.items() if attempt not in known]
        if strange:
            self._follow((r.attempt, replace(r.terms, version=r.terms.version + 1, stop=True)) for r in strange)
            return
        for attempt, part in self.live.items():
            # Its versions went further than the store remembers. From 0, whatever the store has is sent again.
            part.record.terms = replace(known[attempt], version=0)
        forget = [attempt for attempt in self._results if attempt not in known]
        for attempt in forget:
            del self._results[attempt]
        # The new incarnation voids the old store's orders.
        self._join(replace(self._head, store=store, moves=self._head.moves + 1), forget)
        self._fresh, self._heartbeat_due = [], True
        self._context.instructions.append(Log({"event": "joined a new or restored store", "store": store}))

    def _join(self, head: Head, forget: list[Attempt]) -> None:
        self._head, self._seen, self._position = head, Mark(), 0
        self._context.instructions.append(Join(head, forget))


def _jobs_in(orders: Orders) -> Iterator[Job]:
    bundle = orders.bundle
    for launch, entry in zip(orders.launches, bundle.entries, strict=True):
        script = None if entry.script is None else bundle.blobs[entry.script]
        request, environment = bundle.requests[entry.request], bundle.blobs[entry.environment]
        yield Job(orders.server, orders.node, launch, entry.spec, request, script, environment)
