"""The system calls around the machine: it is told what has happened, and its instructions are carried out."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import structlog

from batchbus.model.life_cycle import Phase
from batchbus.service import logs
from batchbus_agent.keeper.connection import Loop
from batchbus_agent.keeper.core import events, instructions
from batchbus_agent.keeper.core.instructions import Instruction
from batchbus_agent.keeper.core.machine import Handover, Machine
from batchbus_agent.keeper.core.record import Record
from batchbus_agent.keeper.files import Files
from batchbus_agent.keeper.journal import Journal
from batchbus_agent.keeper.old_keeper import OldKeeper, left_behind
from batchbus_agent.keeper.reaping import Exit, reap_children
from batchbus_agent.keeper.site_scripts import run_script
from batchbus_agent.keeper.spool import JOURNAL, JOURNAL_BESIDE, OLD_LOCK, Spool
from batchbus_agent.keeper.subprocesses import Subprocesses
from batchbus_agent.keeper.watching import Watcher
from batchbus_agent.keeper.worker_pool import WorkerPool

log = structlog.get_logger()


class Shell:
    def __init__(
        self, machine: Machine, loop: Loop, spool: Spool, journal: Journal, files: Files, oom_score: int
    ) -> None:
        self.machine = machine
        self.journal = journal
        self.subprocesses = Subprocesses(oom_score)
        self.pool = WorkerPool(loop, files, oom_score, self.tell, self._exited)
        self._spool = spool
        self._watcher = Watcher(files.cgroups, self._spawned, self._helpers)
        self._old_keeper = OldKeeper(loop, spool, self.tell)
        self._events: deque[events.Event] = deque()
        self._exits: list[Exit] = []
        self._instructions: list[Instruction] = []
        self._scripts: list[instructions.RunScript] = []
        self._log: list[dict[str, Any]] = []
        self._journal_trouble = ""

    def resume(self, swept: list[Record], handover: Handover) -> None:
        records = self.journal.contents.records
        for attempt in handover.children:
            self._watcher.expect_exit(records[attempt])
        self._instructions += self.machine.sweep(swept)
        self._instructions += self.machine.resume(records.values(), handover, time.monotonic())
        self.reap()

    def tell(self, event: events.Event) -> None:
        self._events.append(event)

    def reap(self) -> None:
        if exits := reap_children():
            self.pool.reaped(exits)
            for exit in exits:
                assert exit.code is not None
                self.subprocesses.reaped(exit.pid, exit.code)
            self._exits += exits

    def tick(self) -> None:
        self.tell(events.Tick())
        for work in (self.subprocesses.tick, self.pool.tick, self.journal.tick, self._tick_old_keeper):
            contain(work)
        self.settle()
        self._watcher.kill_strays()

    def settle(self) -> None:
        """Until neither the machine nor the system has anything more to say."""
        while True:
            self._feed()
            if self._exits:
                exits, self._exits = self._exits, []
                self._events += self._watcher.exited(exits)
                self._feed()
            self._carry_out()
            if not self._events and not self._exits:
                break
        logs.info_many(self._log)
        self._log = []

    def _feed(self) -> None:
        now = time.monotonic()
        while self._events:
            event = self._events.popleft()
            try:
                self._instructions += self.machine.handle(event, now)
                if isinstance(event, events.Started):
                    self._watcher.expect_exit(self.machine.live[event.attempt].record)
            except Exception:
                log.exception("fault")

    def _carry_out(self) -> None:
        todo, self._instructions = self._instructions, []
        looks, signals = {}, []
        for instruction in self._write_journal(todo):
            match instruction:
                case instructions.Log():
                    self._log.append(instruction.line)
                case instructions.Prepare() | instructions.Start() if self._journal_trouble:
                    self.tell(events.NotStarted(instruction.attempt, "turned_away", self._journal_trouble))
                case instructions.Look():
                    looks[instruction.record.attempt] = instruction.record
                case instructions.Signal():
                    signals.append(instruction)
                case instructions.RunScript():
                    self._scripts.append(instruction)
                case instructions.GiveUp():
                    # Its answer may have come since, and it may be at its next task.
                    if self.machine.is_giving_up(instruction.attempt):
                        self.pool.give_up(instruction.attempt)
                case instructions.TellOldKeeper():
                    self._old_keeper.tell(instruction.record)
                case instructions.BaseTask():
                    self.pool.submit(instruction)
        self.pool.flush()
        if self._scripts:
            self._run_scripts()
        if signals:
            self._watcher.signal(signals)
        if looks:
            self._events += self._watcher.look(looks.values())

    def _run_scripts(self) -> None:
        scripts, self._scripts = self._scripts, []
        for script in scripts:
            # Epilogues look for the user's processes, and would take a worker for one that the job has left.
            if script.kind == "epilogue" and script.record and not self.pool.dismiss(script.record.user):
                self._scripts.append(script)
            else:
                run_script(self.subprocesses, script, self.tell)

    def _write_journal(self, todo: list[Instruction]) -> list[Instruction]:
        """Gives the other instructions."""
        rest: list[Instruction] = []
        for instruction in todo:
            match instruction:
                case instructions.Note():
                    self.journal.note(instruction.record, instruction.sync)
                    if instruction.record.phase is Phase.ENDED:
                        self._watcher.forget(instruction.record)
                case instructions.Forget():
                    self.journal.forget(instruction.attempts, instruction.seen)
                case instructions.Join():
                    self.journal.join(instruction.head, instruction.forget)
                case _:
                    rest.append(instruction)
        self.journal.flush()
        if self.journal.trouble != self._journal_trouble:
            self._journal_trouble = self.journal.trouble
            self.tell(events.JournalChanged(self.journal.trouble))
            if self.journal.trouble:
                log.error("cannot write the journal", error=self.journal.trouble)
        return rest

    def _tick_old_keeper(self) -> None:
        if self.journal.path.name != JOURNAL_BESIDE:
            return
        if not self._spool.lock(OLD_LOCK):
            self._old_keeper.tick(any(record.in_old_keeper for record in self.journal.contents.live))
            return
        self._old_keeper.tick(has_jobs=False)
        self.settle()
        for record in left_behind(self._spool, self.journal.contents):
            if record.phase is Phase.ENDED and record.outcome:
                self.tell(events.OldKeeperReported([], [(record.attempt, record.outcome)]))
            else:
                self.journal.note(record)
                self._instructions += self.machine.resume([record], Handover(), time.monotonic())
        self.settle()
        if not self.journal.trouble:
            self.journal.move(self._spool.folder / JOURNAL)

    def _exited(self, exit: Exit) -> None:
        self._exits.append(exit)

    def _spawned(self) -> list[Record]:
        records = (part.record for part in self.machine.live.values())
        return [record for record in records if record.spawned and not record.outcome and not record.in_old_keeper]

    def _helpers(self) -> set[int]:
        return self.pool.workers.keys() | self.subprocesses.running.keys()


def contain(work: Callable[[], None]) -> None:
    """No fault may cost the other jobs their keeper. Orders that were not carried out come again."""
    try:
        work()
    except Exception:
        log.exception("fault")
