"""The keeper's machine in a random world: orders repeat, tasks fail or hang, and keepers are killed and upgraded."""

import random
import signal
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from batchbus.messages.job_batch import Packer
from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Attempt, Launch, Orders, Report, RunLimits
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import Origin, Spec
from batchbus.model.life_cycle import Phase
from batchbus.model.request import Chunk, Request, Slot
from batchbus_agent.keeper.core import events
from batchbus_agent.keeper.core import instructions as do
from batchbus_agent.keeper.core.machine import Handover, Host, Machine
from batchbus_agent.keeper.core.record import Head, Owner, Record
from batchbus_agent.keeper.core.shutdown import Shutdown

CPUS, GPUS = 6, 2
HEAD = Head("journal", "boot", store="store")
HOST = Host("/tmp", False, range(2, 1 << 48), b"secret")
OWNER = Owner("ann", 1000, 1000, "ann", (1000,), "/home/ann", "/bin/sh")


class World:
    """Stands for the shell, the system and the negotiator, and checks what the machine does to them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now, self.position = 100.0, 0
        named = [name for name in ("prologue", "epilogue", "health_check") if self.chance(0.4)]
        self.scripts = NodeScripts(**{name: f"/{name}" for name in named}, health_interval=5)
        self.machine, self.seen, self.journal = Machine(HOST, HEAD, Mark()), Mark(), {}
        self.launches, self.requests, self.results, self.sent = {}, {}, {}, []
        self.pending = []  # Tasks and scripts that have no answer yet.
        self.alive, self.children = set(), set()
        self.starts, self.tidied, self.begun = Counter(), set(), set()
        self.tracked = {}  # Each attempt, by its tracking id.
        self.troubled = True

    def chance(self, share):
        return self.random.random() < share

    def tell(self, event):
        self.carry_out(self.machine.handle(event, self.now))

    def carry_out(self, instructions):
        for each in instructions:
            if isinstance(each, do.Note):
                self.journal[each.record.attempt] = msgspec.json.encode(each.record)
                self.tracked[each.record.tracking_id] = each.record.attempt
                if each.record.cpus:
                    self.begun.add(each.record.attempt)
            elif isinstance(each, do.Forget):
                self.seen = each.seen
                self.journal = {attempt: line for attempt, line in self.journal.items() if attempt not in each.attempts}
        answers = [answer for each in instructions if (answer := self.obey(each))]
        self.check()
        for answer in answers:
            self.tell(answer)

    def obey(self, instruction):
        match instruction:
            case do.Look(record=record):
                alive = record.attempt in self.alive
                return events.Seen(record.attempt, alive, alive, events.Usage())
            case do.Signal(record=record, numbers=numbers):
                assert record.first
                if signal.SIGKILL in numbers or self.chance(0.5):
                    return self.end(record.attempt, -numbers[0])
            case do.GiveUp(attempt=attempt):
                (task,) = self.tasks_of(attempt)
                self.pending.remove(task)
                committed = self.chance(0.3)
                if committed and isinstance(task, do.Start) and self.chance(0.5):
                    self.alive.add(attempt)
                return events.Abandoned(task, committed)
            case do.RunScript():
                assert not (instruction.record and instruction.record.attempt in self.alive)
                self.pending.append(instruction)
            case do.BaseTask():
                self.check_task(instruction)
                self.pending.append(instruction)
        return None

    def tasks_of(self, attempt):
        return [task for task in self.pending if isinstance(task, do.BaseTask) and task.attempt == attempt]

    def check_task(self, task):
        assert task.attempt is None or not self.tasks_of(task.attempt)
        if isinstance(task, do.Start):
            launch, noted = self.launches[task.attempt], msgspec.json.decode(self.journal[task.attempt], type=Record)
            self.starts[task.attempt] += 1
            assert self.starts[task.attempt] == 1 and task.attempt not in self.results
            assert launch.slots[0].node == "n1" and not launch.adopt
            assert noted.spawned and not noted.terms.wait and not noted.terms.stop
        elif isinstance(task, do.Deliver):
            assert task.attempt not in self.alive
        elif isinstance(task, do.Tidy):
            attempt = self.tracked[task.tracking_id]
            assert attempt not in self.alive
            self.tidied.add(attempt)

    def check(self):
        records = [part.record for part in self.machine.live.values() if part.record.phase is not Phase.WAITING]
        for name, field, count in (("ncpus", "cpus", CPUS), ("ngpus", "gpus", GPUS)):
            taken = [index for record in records for index in getattr(record, field)]
            assert len(taken) == len(set(taken)) and set(taken) <= set(range(count))
            for record in records:
                if not self.launches[record.attempt].adopt:
                    assert len(getattr(record, field)) == self.requests[record.attempt].chunks[0].needs[name]
        assert self.alive <= self.machine.live.keys()

    def hear(self, report):
        if report:
            report = msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=Report)
            for attempt, outcome in report.results:
                assert self.results.setdefault(attempt, outcome) == outcome
                assert not self.tasks_of(attempt) and (attempt in self.tidied or attempt not in self.begun)
                assert outcome.cause != "exit" or self.starts[attempt]
                assert not outcome.fault or self.scripts.prologue or self.scripts.epilogue

    def end(self, attempt, code):
        self.alive.discard(attempt)
        if attempt in self.children:
            self.children.remove(attempt)
            return events.Exited(attempt, code, events.Usage(), self.chance(0.2), self.chance(0.8))
        return None

    def send(self, attempts, **more):
        packer = Packer()
        for attempt in attempts:
            packer.add(Spec("job", command=("true",)), self.requests[attempt], None, b"{}")
        self.position += 1
        launches = [self.launches[attempt] for attempt in attempts]
        orders = Orders(HEAD.incarnation, self.position, "test", GPUS, self.scripts, launches, packer.bundle, **more)
        self.sent.append(replace(orders, store=HEAD.store, node="n1", cpus=CPUS))
        self.tell(self.sent[-1])

    def unfinished(self):
        return [attempt for attempt in self.launches if attempt not in self.results]

    def change(self, attempt, **terms):
        old = self.launches[attempt].terms
        new = replace(old, version=old.version + 1, **terms)
        self.launches[attempt] = replace(self.launches[attempt], terms=new)
        self.send([], terms=[(attempt, new)])

    # What can happen next.

    def launch(self):
        attempt = Attempt(len(self.launches) + 1, -1, 1)
        nodes = self.random.choice([["n1"], ["n1"], ["n1", "n2"], ["n2", "n1"]])
        needs = {"ncpus": self.random.randint(1, 4), "ngpus": self.random.choice([0, 0, 1, 2])}
        terms = RunLimits(walltime=self.random.choice([None, 3, 50]), wait=len(nodes) > 1)
        slots = [Slot(node, 0, 1) for node in nodes]
        self.launches[attempt] = Launch(attempt, Origin("ann", "", 0), slots, terms, self.chance(0.2), self.chance(0.1))
        self.requests[attempt] = Request("workq", [Chunk(len(nodes), needs)])
        self.send([attempt])

    def new_terms(self):
        if unfinished := self.unfinished():
            choices = [{"wait": False}] * 3 + [{"stop": True}, {"stop": True, "kill": True}, {"signals": (10,)}]
            self.change(self.random.choice(unfinished), **self.random.choice(choices))

    def repeat_orders(self):
        if self.sent:
            self.tell(self.random.choice(self.sent))

    def reconcile(self):
        self.hear(self.machine.heartbeat(self.now))
        self.send(self.unfinished(), forget=list(self.results))

    def tick(self):
        self.now += self.random.choice([0.1, 0.1, 0.1, 1.5, 70])
        self.tell(events.Tick())

    def exit(self):
        if self.alive and (event := self.end(self.random.choice(sorted(self.alive, key=str)), 0)):
            self.tell(event)

    def answer(self):
        if self.pending:
            task = self.pending.pop(self.random.randrange(len(self.pending)))
            self.tell(self.answer_to(task, fails=self.troubled and self.chance(0.1)))

    def answer_to(self, task, fails):
        match task:
            case do.RunScript():
                attempt = task.record.attempt if task.record else None
                return events.ScriptEnded(
                    attempt, task.kind, "fails" if fails else "", began=not fails or self.chance(0.5)
                )
            case _ if fails and self.chance(0.5):
                return events.Abandoned(task, self.chance(0.5), "its worker was killed")
            case do.Prepare() | do.Start() if fails:
                cause = self.random.choice(["not_started", "start_failed", "turned_away"])
                return events.NotStarted(task.attempt, cause, "fails")
            case do.Prepare():
                return events.Prepared(task.attempt, OWNER)
            case do.Start():
                self.alive.add(task.attempt)
                self.children.add(task.attempt)
                return events.Started(task.attempt, 1000 + task.attempt.job)
            case do.Search():
                self.alive.add(task.attempt)
                return events.Found(task.attempt, task.tracking_id)
            case do.Probe():
                return events.Probed("fails" if fails else "")
        return events.Done(task.attempt)

    def replace_keeper(self):
        handover = Handover()
        if self.machine.at_rest and not self.pending:
            handover = msgspec.msgpack.decode(msgspec.msgpack.encode(self.machine.handover()), type=Handover)
            assert set(handover.children) == self.children
        else:
            self.children, self.pending = set(), []
        self.machine = Machine(HOST, HEAD, self.seen)
        records = [msgspec.json.decode(line, type=Record) for line in self.journal.values()]
        self.carry_out(self.machine.resume(records, handover, self.now))

    def terminate(self):
        self.tell(events.Terminated())

    def step(self):
        weights = {"launch": 8, "new_terms": 8, "repeat_orders": 4, "reconcile": 4, "tick": 12, "exit": 6}
        weights |= {"answer": 50, "replace_keeper": 2, "terminate": 0.3}
        (name,) = self.random.choices(list(weights), list(weights.values()))
        getattr(self, name)()
        self.hear(self.machine.news(self.now))

    def drain(self):
        """The trouble ends, and all that is left is stopped."""
        self.troubled = False
        for attempt in self.unfinished():
            self.change(attempt, stop=True)
        for _ in range(20):
            self.reconcile()
            self.now += 2
            self.tell(events.Tick())
            while self.pending:
                self.answer()


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_no_part_runs_twice_or_overfills_the_node_and_each_ends_empty_with_one_result(seeds):
    causes = set()
    for seed in seeds:
        world = World(seed)
        for _ in range(300):
            world.step()
        world.drain()
        assert not world.unfinished() and world.machine.is_idle and not world.journal, seed
        causes |= {outcome.cause for outcome in world.results.values()}
    assert causes >= {"exit", "signal", "walltime", "stopped", "unknown", "start_failed", "turned_away"}


@pytest.mark.parametrize(
    ("started", "ended", "handles_sigterm", "agent_connected", "interrupted"),
    [
        (0, 100.5, False, True, True),
        (0, 105, False, True, False),
        (0, 105, True, True, True),
        (0, 130, True, True, False),
        (0, 130, True, False, True),
        (0, 500, True, False, False),
        (103, 105, True, True, False),
    ],
)
def test_how_far_a_signal_to_the_keeper_reaches(started, ended, handles_sigterm, agent_connected, interrupted):
    shutdown = Shutdown()
    assert not shutdown.explains(started, ended, handles_sigterm)
    shutdown.signalled, shutdown.agent_connected = 100, agent_connected
    assert shutdown.explains(started, ended, handles_sigterm) == interrupted
