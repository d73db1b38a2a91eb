"""Commits commands to ADMITTED in groups, numbering their jobs, and follows what becomes of them."""

import asyncio
import time
from collections import Counter, deque
from contextlib import suppress

from msgspec.structs import replace

from batchbus import limits
from batchbus.bus.connection import Bus
from batchbus.bus.event_log import Batch, Stream
from batchbus.bus.snapshots import Snapshot
from batchbus.faults import fault_in_words
from batchbus.messages import subjects
from batchbus.messages.events import Command, Decision, Submitted, Verdict, check_storable_command
from batchbus.messages.formats import LostData
from batchbus.model.job import Origin
from batchbus.refusal import Code, Refused, internal_fault
from batchbus.service import logs
from batchbus.service.health import Vitals
from batchbus.service.runtime import is_active
from batchbus.state.idempotency import Key, Receipt, jobs_in
from batchbus_router.disk import Disk
from batchbus_router.handover import Handover

_BATCH_JOBS = 5000
_CROWD = 8
_GATHER_SECONDS_EACH, _GATHER_SECONDS = 0.001, 0.05
_VERDICT_SECONDS = 5
_TAKEOVER_SECONDS = 3
_FAILOVER_SECONDS = 25  # The loss of a NATS server can hide both for this long.


class CommitLog:
    def __init__(self, bus: Bus, snapshot: Snapshot, vitals: Vitals, disk: Disk) -> None:
        self.clock = vitals.clock
        self._on_fault = vitals.faults.record
        self.state, at = snapshot.state(), snapshot.at
        self.ledger = snapshot.ledger(self.state.last_id, time.monotonic())
        self.admitted: Stream[Command] = Stream(bus, subjects.ADMITTED, Command, self._on_admitted, at.admitted)
        self.decided: Stream[Decision] = Stream(bus, subjects.DECIDED, Decision, self._on_decided, at.decided)
        self.bus = bus
        self._disk = disk
        self._queue: deque[Command] = deque()
        self._handover = Handover(bus, self.admitted)
        # What has been handed over, by us or to us. Either router may store it, so neither may refuse it.
        self._shared: set[Key] = set()
        self._work = asyncio.Event()
        # What is on its way to ADMITTED. Another router's command has no future, as nobody here waits for it.
        self._stored: dict[Key, asyncio.Future[Receipt | Refused] | None] = {}
        self._judged: dict[Key, asyncio.Event] = {}
        self._applied = at.admitted  # How much of ADMITTED the state reflects.
        self._progress = asyncio.Event()

    async def catch_up(self) -> None:
        await asyncio.gather(self.admitted.catch_up(), self.decided.catch_up())

    async def drain(self) -> None:
        """Returns once the state reflects every command so far."""
        await self.catch_up()
        position = self.admitted.whole
        try:
            async with asyncio.timeout(_VERDICT_SECONDS):
                while self._applied < position:
                    self._progress.clear()
                    await self._progress.wait()
        except TimeoutError:
            raise Refused(Code.UNAVAILABLE, "the planner or the negotiator is down or behind") from None

    async def store(self, command: Command) -> Receipt:
        """Returns once the command, or an earlier one with its key, is on disk."""
        key = command.origin.request
        if receipt := self.ledger.find(command.origin):
            return receipt
        if key not in self._stored:
            check_storable_command(command)
            self._queue.append(command)
            self._work.set()
        stored = self._stored[key] = self._stored.get(key) or asyncio.get_running_loop().create_future()
        if isinstance(answer := await stored, Refused):
            raise answer
        return answer.matching(command.origin)

    async def judge(self, command: Command) -> Verdict:
        return await self.verdict(command.origin, await self.store(command))

    async def verdict(self, origin: Origin, receipt: Receipt) -> Verdict:
        for seconds in (_VERDICT_SECONDS, _TAKEOVER_SECONDS):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while receipt.verdict is None:
                        await self._judged.setdefault(origin.request, asyncio.Event()).wait()
            if receipt.verdict:
                return receipt.verdict
            # If both are at work, it is only late, and the client should ask again.
            if all(await asyncio.gather(*(is_active(self.bus, name, 0.5) for name in ("planner", "negotiator")))):
                raise Refused(Code.UNAVAILABLE, "the request is stored, not yet applied: the cluster is behind")
        cause = "the request is stored, not yet applied: the planner or the negotiator is down"
        if self.bus.replicated and time.monotonic() - receipt.time < _FAILOVER_SECONDS:
            raise Refused(Code.UNAVAILABLE, cause)
        raise Refused(Code.PENDING, cause, "it takes effect once they are back")

    async def commit(self) -> None:
        """A batch is whatever gathered while the last append was in flight."""
        await self._handover.listen(self._take_over)
        while True:
            await self._work.wait()
            self._work.clear()
            while self._queue and (commands := self._next_batch()):
                if all(map(self._may_hand_over, commands)) and await self._handover.give(commands, self._take_back):
                    continue
                if not await self.admitted.append(Batch(self.clock.now(), commands), self.state.written_format):
                    self._queue.extendleft(reversed(commands))
                else:
                    await self._let_gather(len(commands))

    def _may_hand_over(self, command: Command) -> bool:
        """Only once, and not if it falls under a cap, which only the writer can check."""
        capped = isinstance(command, Submitted) and self.state.catalog.waiting_cap(command.origin.user)
        return not capped and command.origin.request not in self._shared

    async def _let_gather(self, answered: int) -> None:
        """A crowd that has just been answered is likely to send again at once, and every batch costs every reader."""
        if answered >= _CROWD:
            expected = answered + len(self._queue)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(expected * _GATHER_SECONDS_EACH, _GATHER_SECONDS)):
                    while len(self._queue) < expected:
                        self._work.clear()
                        await self._work.wait()

    def _take_over(self, commands: list[Command]) -> None:
        for command in commands:
            if command.origin.request not in self.ledger:
                self._stored.setdefault(command.origin.request, None)
        self._take_back(commands)

    def _take_back(self, commands: list[Command]) -> None:
        if pending := [command for command in commands if command.origin.request in self._stored]:
            self._queue += pending
            self._shared.update(command.origin.request for command in pending)
            self._work.set()

    def _next_batch(self) -> list[Command]:
        commands: list[Command] = []
        # After a restore, the numbers that the old store may have gone on to are passed over.
        restored = self.state.restored
        before = last = max(self.ledger.last_id, restored.next_job - 1 if restored else 0)
        size = 0
        adding, taken, full = Counter[str](), set[Key](), self._cannot_take_jobs()
        while self._queue and last - before < _BATCH_JOBS and size < limits.MIB:
            command = self._queue.popleft()
            if (key := command.origin.request) not in self._stored or key in taken:
                continue  # Another router stored it, or it has come by two ways.
            taken.add(key)
            if isinstance(command, Submitted):
                refused = None if key in self._shared else full or self._checked_cap(command, adding)
                if refused:
                    if stored := self._stored.pop(key):
                        stored.set_result(refused)
                    continue
                command = replace(command, first=last + 1)
                last += len(command.bundle.entries)
                size += sum(map(len, command.bundle.blobs))
            commands.append(command)
        return commands

    def _cannot_take_jobs(self) -> Refused | None:
        if self.state.loss:
            return Refused(Code.WRONG_STATE, str(LostData(self.state.loss)))
        return self._disk.refusal()

    def _checked_cap(self, command: Submitted, adding: Counter[str]) -> Refused | None:
        """This runs for every user's commands, so a fault here must not end it."""
        try:
            return self._over_cap(command, adding)
        except Exception as error:
            self._on_fault("request", f"a request submit of {command.origin.user} was refused", error)
            return internal_fault(fault_in_words(error))

    def _over_cap(self, command: Submitted, adding: Counter[str]) -> Refused | None:
        """Checked here, behind the fence, so that racing routers cannot each let one more in."""
        user = command.origin.user
        quota = self.state.catalog.waiting_cap(user)
        if quota is None or quota.waiting is None:
            return None
        self.ledger.reached(self.state.last_id)
        waiting, size = (
            self.state.shares.users[user].waiting + self.ledger.undecided[user] + adding[user],
            jobs_in(command),
        )
        if waiting + size > quota.waiting:
            cause = f'quota "{quota.name}" limits {user} to {quota.waiting} waiting jobs'
            cause += f": {waiting} wait, and this adds {size}"
            return Refused(Code.OVER_LIMIT, cause, "submit it when some have started")
        adding[user] += size
        return None

    def _on_admitted(self, batch: Batch[Command]) -> None:
        lines, now = [], time.monotonic()
        for command in batch.events:
            receipt = self.ledger.admitted(command, now)
            self._shared.discard(key := command.origin.request)
            if stored := self._stored.pop(key, None):
                stored.set_result(receipt)
                if type(command) is Submitted:
                    lines.append(command.log_line("admitted", self.state.catalog.name))
        logs.info_many(lines)

    def _on_decided(self, batch: Batch[Decision]) -> None:
        for event in batch.events:
            self.state.follow(event, batch.time, self._on_fault)
            if type(event) is Verdict:
                self.ledger.decided(event, time.monotonic())
                if judged := self._judged.pop(event.origin.request, None):
                    judged.set()
        self._applied = batch.admitted
        self.admitted.expect(batch.admitted)
        self.ledger.reached(self.state.last_id)
        self._progress.set()
