"""Answers each verb that the router serves."""

import hashlib
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, get_args

import msgspec
import structlog

from batchbus import api, events
from batchbus.endpoint import Handler
from batchbus.ids import format_id, parse_id
from batchbus.jobs import Origin
from batchbus.lookup import job_to_change
from batchbus.refusal import Code, Refused
from batchbus.runtime import Managers
from batchbus_router.admission import Admission
from batchbus_router.alteration import admit_change
from batchbus_router.ledger import Receipt
from batchbus_router.recorder import Recorder
from batchbus_router.routing import Routing
from batchbus_router.site import compile_site

log = structlog.get_logger()
T = TypeVar("T")


class Desk:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._state = recorder.state
        self._managers = Managers()
        self._routing = Routing(self._state.catalog)

    def handlers(self) -> dict[str, Handler]:
        return {
            **{action: (api.ControlJobs, partial(self._control, action)) for action in get_args(events.Action)},
            "submit": (api.Submit, self._submit),
            "check": (api.Submit, self._check),
            "preview": (api.Submit, self._preview),
            "alter": (api.AlterJob, self._alter),
            "mark": (api.ChangeNodes, self._mark),
            "apply": (api.ApplySiteFile, self._apply),
        }

    async def _submit(self, user: str, submit: api.Submit) -> api.Accepted:
        digest = hashlib.sha256(msgspec.msgpack.encode(submit, order="deterministic")).digest()[:16]
        origin = self._origin(user, submit.key, submit.host, submit.workdir)
        notes: list[api.Note] = []

        def admit() -> Receipt | events.Submitted:
            # A retry gets its first answer, even if the request would now be refused.
            if receipt := self._recorder.ledger.receipts.get((user, origin.key)):
                return receipt
            bundle, notes[:] = self._admission(origin, submit).bundle()
            return events.Submitted(origin, 0, bundle, self._state.catalog.version, digest)

        admitted = await self._up_to_date(admit)
        receipt = admitted if isinstance(admitted, Receipt) else await self._store(admitted)
        if receipt.digest != digest:
            raise Refused(Code.KEY_REUSED, "this key was used for another request", "give each request its own")
        server, arrays = self._state.catalog.name, set(receipt.arrays)
        ids = [format_id(n, server, array=n in arrays) for n in range(receipt.first, receipt.first + receipt.count)]
        log.info("admitted", job=ids[0], jobs=len(ids), user=user)
        return api.Accepted(ids, notes)

    async def _store(self, submitted: events.Submitted) -> Receipt:
        try:
            return await self._recorder.store(submitted)
        except Refused:
            # Jobs that were counted as waiting may be on their way to a start.
            with suppress(Refused):
                await self._recorder.drain()
            return await self._recorder.store(submitted)

    async def _check(self, user: str, submit: api.Submit) -> api.Accepted:
        origin = self._origin(user, "", submit.host, submit.workdir)
        return api.Accepted([], await self._up_to_date(lambda: self._admission(origin, submit).bundle()[1]))

    async def _preview(self, user: str, submit: api.Submit) -> api.Preview:
        await self._recorder.catch_up()
        return self._admission(self._origin(user, "", submit.host, submit.workdir), submit).preview()

    async def _alter(self, user: str, message: api.AlterJob) -> api.Done:
        number, members = parse_id(message.id, self._state.catalog.name)
        if members is not None:
            raise Refused(Code.WRONG_STATE, f"{message.id} is a member of an array", "change the whole array")
        key = message.key or secrets.token_hex(12)
        while True:
            await self._recorder.drain()
            job = job_to_change(self._state, number, self._origin(user, key))
            origin = self._origin(user, f"{key}/{job.revision}")
            notes: list[str] = []
            command = admit_change(self._rules(), self._state, origin, job, message.changes, notes)
            refusals = await self._recorder.verdict(command)
            if not refusals:
                log.info("altered", job=job.name_on(self._state.catalog.name), user=user)
                return api.Done([], notes)
            if refusals[0].code != Code.STALE:
                raise refusals[0].refused()

    async def _control(self, action: events.Action, user: str, message: api.ControlJobs) -> api.Done:
        targets, refusals = [], []
        for text in message.ids:
            try:
                number, members = parse_id(text, self._state.catalog.name)
                targets.append(events.Target(number, [(r.start, r.stop, r.step) for r in members] if members else None))
            except Refused as refused:
                refusals.append(api.Problem.of(refused))
        if targets:
            origin = self._origin(user, message.key)
            command = events.Control(origin, action, targets, message.force, message.holds, message.signal)
            refusals += await self._recorder.verdict(command)
        return api.Done(refusals)

    async def _mark(self, user: str, message: api.ChangeNodes) -> api.Done:
        origin = await self._up_to_date(lambda: self._manager(user, message.key, "change a node"))
        command = events.MarkNodes(origin, message.nodes, message.offline, message.comment)
        return api.Done(await self._recorder.verdict(command))

    async def _apply(self, user: str, message: api.ApplySiteFile) -> api.Done:
        origin = await self._up_to_date(lambda: self._manager(user, message.key, "change the site"))
        if refusals := await self._recorder.verdict(
            events.ApplySite(origin, compile_site(message.source, message.condor_config))
        ):
            raise refusals[0].refused()
        return api.Done([])

    async def _up_to_date(self, decide: Callable[[], T]) -> T:
        """Nothing is refused on a view that may be behind: another router may have taken the job or the change."""
        seen = self._recorder.ledger.last_id, self._state.catalog
        try:
            return decide()
        except Refused:
            await self._recorder.catch_up()
            if seen == (self._recorder.ledger.last_id, self._state.catalog):
                raise
        return decide()

    def _rules(self) -> Routing:
        if self._routing.catalog is not self._state.catalog:
            self._routing = Routing(self._state.catalog)
        return self._routing

    def _admission(self, origin: Origin, submit: api.Submit) -> Admission:
        return Admission(self._rules(), self._state, origin, submit, self._recorder.ledger.last_id)

    def _origin(self, user: str, key: str, host: str = "", workdir: str = "") -> Origin:
        manager = self._managers.include(user, self._state.catalog)
        return Origin(user, key or secrets.token_hex(12), time.time(), manager, host, workdir)

    def _manager(self, user: str, key: str, deed: str) -> Origin:
        if not (origin := self._origin(user, key)).manager:
            raise Refused(Code.NOT_ALLOWED, f"Unauthorized Request: only a manager can {deed}")
        return origin
