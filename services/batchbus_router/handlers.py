"""Answers each verb that the router serves."""

import hashlib
import itertools
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, get_args

import msgspec
import structlog
from msgspec.structs import replace

from batchbus import api
from batchbus.ids import format_id, parse_id, parse_reservation_id
from batchbus.messages import events
from batchbus.model.job import Origin
from batchbus.refusal import Code, Refused
from batchbus.service.rpc import Caller, Handler
from batchbus.site.compiler import compile_site
from batchbus.state.idempotency import Receipt
from batchbus.state.ownership import job_to_change
from batchbus_router.admission import Admission
from batchbus_router.alteration import admit_change
from batchbus_router.commit_log import CommitLog
from batchbus_router.reserving import admit_reservation, answer, ask_for_dry_run, dry_run_answer
from batchbus_router.routing import Routing

log = structlog.get_logger()
T = TypeVar("T")
Keyed = api.Submit | api.AlterJob | api.ControlJobs | api.ChangeNodes | api.ApplySiteFile | api.Reserve | api.Unreserve


class Handlers:
    def __init__(self, commit_log: CommitLog) -> None:
        self._commit_log = commit_log
        self._state = commit_log.state
        self._routing = Routing(self._state.catalog)

    def handlers(self) -> dict[str, Handler]:
        return {
            **{action: partial(self._control, action) for action in get_args(events.Action)},
            "submit": self._submit,
            "check": self._check,
            "preview": self._preview,
            "alter": self._alter,
            "reserve": self._reserve,
            "unreserve": self._unreserve,
            "mark": self._mark,
            "apply": self._apply,
        }

    async def _submit(self, caller: Caller, submit: api.Submit) -> api.Accepted:
        origin = self._origin(caller, submit)
        notes: list[api.Note] = []

        def admit() -> Receipt | events.Submitted:
            # A retry gets its first answer, even if the request would now be refused.
            if receipt := self._commit_log.ledger.find(origin):
                return receipt
            bundle, notes[:] = self._admission(caller, origin, submit).bundle()
            return events.Submitted(origin, 0, bundle, self._state.catalog.version)

        admitted = await self._up_to_date(admit)
        receipt = admitted if isinstance(admitted, Receipt) else await self._store(admitted)
        server, arrays = self._state.catalog.name, set(receipt.arrays)
        ids = [format_id(n, server, array=n in arrays) for n in range(receipt.first, receipt.first + receipt.count)]
        return api.Accepted(ids, notes)

    async def _store(self, submitted: events.Submitted) -> Receipt:
        try:
            return await self._commit_log.store(submitted)
        except Refused as refused:
            if refused.code != Code.OVER_LIMIT:
                raise
            # Jobs that were counted as waiting may be on their way to a start.
            with suppress(Refused):
                await self._commit_log.drain()
            return await self._commit_log.store(submitted)

    async def _check(self, caller: Caller, submit: api.Submit) -> api.Accepted:
        origin = self._origin(caller, submit)
        return api.Accepted([], await self._up_to_date(lambda: self._admission(caller, origin, submit).bundle()[1]))

    async def _preview(self, caller: Caller, submit: api.Submit) -> api.Preview:
        await self._commit_log.catch_up()
        return self._admission(caller, self._origin(caller, submit), submit).preview()

    async def _alter(self, caller: Caller, message: api.AlterJob) -> api.Done:
        number, members = parse_id(message.id, self._state.catalog.name)
        if members is not None:
            raise Refused(Code.WRONG_STATE, f"{message.id} is a member of an array", "change the whole array")
        key, tries = message.key or secrets.token_hex(12), itertools.count()
        while True:
            await self._commit_log.drain()
            # Each try has a key of its own, so that a retry of the whole request walks through the same ones.
            origin = replace(self._origin(caller, message), key=f"{key}/{n}" if (n := next(tries)) else key)
            notes: list[str] = []
            if not (receipt := self._commit_log.ledger.find(origin)):
                job = job_to_change(self._state, number, origin)
                command = admit_change(self._rules(), self._state, origin, job, message.changes, notes)
                receipt = await self._commit_log.store(command)
            if not (refusals := (await self._commit_log.verdict(origin, receipt)).refusals):
                log.info("altered", job=format_id(number, self._state.catalog.name), user=caller.name)
                return api.Done([], notes)
            if refusals[0].code != Code.STALE:
                raise refusals[0].refused()

    async def _control(self, action: events.Action, caller: Caller, message: api.ControlJobs) -> api.Done:
        targets, refusals = [], []
        for text in dict.fromkeys(message.ids):
            try:
                number, members = parse_id(text, self._state.catalog.name)
                targets.append(events.Target(number, [(r.start, r.stop, r.step) for r in members] if members else None))
            except Refused as refused:
                refusals.append(api.Problem.of(refused))
        if targets:
            origin = self._origin(caller, message, action)
            command = events.Control(origin, action, targets, message.force, message.holds, message.signal)
            refusals += (await self._commit_log.judge(command)).refusals
        return api.Done(refusals)

    async def _mark(self, caller: Caller, message: api.ChangeNodes) -> api.Done:
        origin = await self._up_to_date(lambda: self._manager(caller, message, "change a node"))
        command = events.MarkNodes(origin, message.nodes, message.offline, message.comment, message.remove)
        return api.Done((await self._commit_log.judge(command)).refusals)

    async def _apply(self, caller: Caller, message: api.ApplySiteFile) -> api.Done:
        origin = await self._up_to_date(lambda: self._manager(caller, message, "change the site"))
        command = events.ApplySite(origin, compile_site(message.source, message.condor_config))
        if refusals := (await self._commit_log.judge(command)).refusals:
            raise refusals[0].refused()
        return api.Done([])

    async def _reserve(self, caller: Caller, message: api.Reserve) -> api.Reserved:
        await self._commit_log.catch_up()
        state, origin = self._state, self._origin(caller, message)
        if not (receipt := None if message.dry_run else self._commit_log.ledger.find(origin)):
            command = admit_reservation(self._rules(), state, origin, message)
            if message.dry_run:
                return dry_run_answer(state, command, await ask_for_dry_run(self._commit_log.bus, command))
            receipt = await self._commit_log.store(command)
        verdict = await self._commit_log.verdict(origin, receipt)
        if verdict.refusals:
            raise verdict.refusals[0].refused()
        return answer(state, verdict.reservation, verdict.denial or state.calendar.live.get(verdict.reservation))

    async def _unreserve(self, caller: Caller, message: api.Unreserve) -> api.Done:
        numbers = [parse_reservation_id(text, self._state.catalog.name) for text in message.ids]
        return api.Done(
            (await self._commit_log.judge(events.Unreserve(self._origin(caller, message), numbers))).refusals
        )

    async def _up_to_date(self, decide: Callable[[], T]) -> T:
        """Nothing is refused on a view that may be behind: another router may have taken the job or the change."""
        seen = self._commit_log.ledger.last_id, self._state.calendar.version
        try:
            return decide()
        except Refused:
            await self._commit_log.catch_up()
            if seen == (self._commit_log.ledger.last_id, self._state.calendar.version):
                raise
        return decide()

    def _rules(self) -> Routing:
        if self._routing.catalog is not self._state.catalog:
            self._routing = Routing(self._state.catalog)
        return self._routing

    def _admission(self, caller: Caller, origin: Origin, submit: api.Submit) -> Admission:
        if caller.name == "root" and not (caller.owns_cluster or self._state.catalog.root_jobs):
            fix = "submit it as another user, or set root_jobs = true in the site file"
            raise Refused(Code.BAD_USER, "Bad UID for job execution: this site does not run jobs as root", fix)
        return Admission(self._rules(), self._state, origin, submit, self._commit_log.ledger.last_id)

    def _origin(self, caller: Caller, message: Keyed, action: str = "") -> Origin:
        # Whoever can change a job of root's can run anything as root.
        if caller.name == "root" and not caller.trusted:
            raise Refused(Code.NOT_ALLOWED, "Unauthorized Request: this gate does not vouch for root")
        digest = hashlib.sha256(
            msgspec.json.encode((type(message).__name__, action, message), order="deterministic")
        ).digest()
        manager = caller.manages(self._state.catalog)
        host, workdir = getattr(message, "host", ""), getattr(message, "workdir", "")
        # A private cluster's owner can rewrite its rules, and so has no need to lie to them.
        submit_host = caller.host or (host if caller.owns_cluster else "")
        key = message.key or secrets.token_hex(12)
        return Origin(caller.name, key, self._commit_log.clock.now(), manager, host, workdir, digest[:12], submit_host)

    def _manager(self, caller: Caller, message: Keyed, deed: str) -> Origin:
        if not (origin := self._origin(caller, message)).manager:
            fix = "this gate does not vouch for managers" * (not caller.trusted)
            raise Refused(Code.NOT_ALLOWED, f"Unauthorized Request: only a manager can {deed}", fix)
        return origin
