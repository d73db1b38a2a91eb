"""Keeps the state up with the streams, so that a read sees every acknowledged write."""

import asyncio
import time
from collections import deque
from contextlib import suppress

import msgspec
import structlog
from msgspec import Raw, Struct

from batchbus.bus.connection import Bus, Message
from batchbus.bus.event_log import Batch, Stream
from batchbus.bus.snapshots import Positions, Snapshot
from batchbus.messages import subjects
from batchbus.messages.events import Command, Decision, Submitted, Verdict
from batchbus.messages.formats import LostData
from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Report
from batchbus.model.job import Job
from batchbus.model.normalise import normalise_request
from batchbus.refusal import Refused
from batchbus.service.health import Vitals
from batchbus.service.runtime import first_of, is_active
from batchbus_aggregator.archive import Archive
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.replicas import ReplicaSet
from batchbus_aggregator.skew import Skew

log = structlog.get_logger()
_EVENTS_FOR_A_BATCH, _BYTES_FOR_AN_EVENT = 4, 2000
_FLUSH_SECONDS = 0.5
_FLUSH_RECORDS = 10_000
_DRAIN_SECONDS = 1.0
_PING_SECONDS = 1.0
_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_REPORTS = msgspec.msgpack.Decoder(Report)


class _Undecided(Struct):
    """A batch of ADMITTED that DECIDED has not reached. It is decoded only if a read finds it still here."""

    position: int
    seen: float
    events: list[Raw]


class Follower:
    def __init__(self, bus: Bus, snapshot: Snapshot, archive: Archive, vitals: Vitals) -> None:
        self.model = ReadModel(archive, vitals.clock.now(), snapshot, vitals.faults.record)
        self.clock = vitals.clock
        self.positions = snapshot.at
        self.ledger = snapshot.ledger(
            self.model.state.last_id, time.monotonic()
        )  # For the routers, in the next snapshot.
        self.work = 0  # What a replay of all that it has read would cost, in events.
        self.model.listeners.append(self._on_change)
        self.skew = Skew()
        self.replica_set = ReplicaSet(self.skew)
        self.ready = asyncio.Event()
        self._bus = bus
        self._decided: Stream[Decision] = Stream(bus, subjects.DECIDED, Decision, self._on_decided, snapshot.at.decided)
        self._admitted: Stream[Raw] = Stream(bus, subjects.ADMITTED, Raw, self._on_admitted)
        self._undecided: deque[_Undecided] = deque()
        self._progress = asyncio.Event()
        self._watched: dict[int | str, asyncio.Event] = {}  # By a job's number, or by its owner.
        self._unstored = False
        self._seen = Mark(archive.position, archive.marks.get("term", ""))  # By this replica before it started.
        self._decided.expect(archive.position)
        vitals.watch(self._decided)

    async def follow(self) -> None:
        async def follow_the_rest() -> None:
            await self._decided.catch_up()
            if self.model.state.lineage.lacks(self._seen, self._decided.position):
                raise LostData(f"history has position {self._seen.position} of DECIDED, which is gone")
            self._admitted.position = self.positions.admitted
            await self._bus.subscribe(subjects.node("*", "heartbeat"), self._on_heartbeat)
            await self._bus.subscribe(subjects.pulse("*", "*"), self.replica_set.hear)
            await self._bus.publish(subjects.PULSE_CALL, b"")
            await self.ask_services()
            self.ready.set()
            await first_of(self._admitted.follow(), self._watch_services(), self._keep_history())

        await first_of(self._decided.follow(), follow_the_rest())

    async def current(self) -> ReadModel:
        await asyncio.gather(self._admitted.catch_up(), self._decided.catch_up())
        position = self._admitted.whole
        if self.positions.admitted < position:
            # What has been stuck for a while is not waited for again.
            patience = self._undecided[0].seen + _DRAIN_SECONDS - time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    while self.positions.admitted < position:
                        self._progress.clear()
                        await self._progress.wait()
        if self.positions.admitted < position:
            if all(self.model.services.values()):
                await self.ask_services()
            self._show_undecided()
        self.model.now = self.clock.now()
        return self.model

    async def change_of(self, number_or_owner: int | str) -> None:
        await self._watched.setdefault(number_or_owner, asyncio.Event()).wait()

    async def ask_services(self) -> None:
        names = list(self.model.services)
        answers = await asyncio.gather(*(is_active(self._bus, name, _PING_SECONDS) for name in names))
        self.model.services = dict(zip(names, answers, strict=True))

    async def _watch_services(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await self.ask_services()

    async def _keep_history(self) -> None:
        archive = self.model.archive
        with suppress(Refused):
            await archive.check()
        while not archive.damage:
            await asyncio.sleep(_FLUSH_SECONDS)
            self.store_history()
        raise archive.damage

    def store_history(self) -> None:
        model = self.model
        try:
            if (cutoff := self.clock.surely_older(model.state.catalog.history)) is not None:
                model.archive.expire(cutoff)
            model.archive.flush()
        except Refused as refused:
            if not self._unstored:
                log.error("history is held in memory for now", error=str(refused))
            self._unstored = True
        except Exception as error:
            model.on_fault("history", "finished jobs are held in memory", error)
        else:
            self._unstored = False

    def _show_undecided(self) -> None:
        for batch in self._undecided:
            for command in map(_COMMANDS.decode, batch.events):
                if isinstance(command, Submitted):
                    try:
                        self._show(command)
                    except Exception as error:
                        self.model.on_fault("view", f"job {command.first} is shown only once it is decided", error)
            batch.events = []

    def _show(self, submitted: Submitted) -> None:
        state, requests = self.model.state, submitted.bundle.requests
        requests[:] = [normalise_request(request, state.catalog.allocation_for(request.queue)) for request in requests]
        self.model.undecided.update((job.id, job) for job in state.jobs_in(submitted))

    def _on_admitted(self, batch: Batch[Raw]) -> None:
        if self._admitted.position > self.positions.admitted:
            self._undecided.append(_Undecided(self._admitted.position, time.monotonic(), batch.events))

    def _on_decided(self, batch: Batch[Decision]) -> None:
        model = self.model
        model.apply(batch.events, batch.time, self._decided.position)
        if model.archive.backlog > _FLUSH_RECORDS and not self.ready.is_set():
            self.store_history()
        self.positions = Positions(self._decided.position, batch.admitted, batch.planned)
        self.work += _EVENTS_FOR_A_BATCH + len(batch.events)
        now = time.monotonic()
        for event in batch.events:
            if type(event) is Submitted:
                self.ledger.admitted(event, now)
                self.work += len(event.bundle.entries) + sum(map(len, event.bundle.blobs)) // _BYTES_FOR_AN_EVENT
            elif type(event) is Verdict:
                self.ledger.decided(event, now)
        self.ledger.reached(model.state.last_id)
        while self._undecided and self._undecided[0].position <= self.positions.admitted:
            self._undecided.popleft()
        # Only a negotiator at work writes here.
        model.services["negotiator"] = True
        self._progress.set()

    def _on_change(self, job: Job) -> None:
        for key in (job.id, job.origin.user) if self._watched else ():
            if watched := self._watched.pop(key, None):
                watched.set()

    def _on_heartbeat(self, message: Message) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            report, node = _REPORTS.decode(message.data), subjects.name_in(message.subject)
            self.model.usage[node] = {held.attempt: held for held in report.holding}
            self.skew.hear(f"node {node}", report.clock)
