"""Serves users' requests: names the caller, decodes the message, and answers whatever happens."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec
import structlog

from batchbus import limits
from batchbus.api import Failure, Problem
from batchbus.bus.connection import Bus, Message
from batchbus.faults import fault_in_words
from batchbus.messages import subjects
from batchbus.messages.verbs import VERBS
from batchbus.model.catalog import Catalog
from batchbus.refusal import Code, Refused, did_you_mean, internal_fault, quoted
from batchbus.service.health import Vitals

log = structlog.get_logger()
HOST_HEADER = "Batchbus-Host"
_PLAIN_SUBJECT = re.compile(r"(?=.{1,500}\Z)[\w%~$=+-]+(\.[\w%~$=+-]+)*", re.ASCII)


class Caller(msgspec.Struct, frozen=True):
    name: str
    trusted: bool  # It came with its own credential, or through a gate that may vouch for managers.
    owns_cluster: bool
    host: str = ""  # Of the gate that it came through.

    def manages(self, catalog: Catalog) -> bool:
        return self.trusted and (self.owns_cluster or self.name == "root" or self.name in catalog.managers)


Handler = Callable[[Caller, Any], Awaitable[object]]


def failure(refused: Refused) -> bytes:
    return msgspec.json.encode(Failure(Problem.of(refused)))


def unknown_verb(verb: str) -> Refused:
    fix = did_you_mean(verb, VERBS) or f"the verbs are {', '.join(VERBS)}"
    return Refused(Code.BAD_MESSAGE, f"there is no verb {quoted(verb)}", fix)


async def serve_requests(bus: Bus, service: str, handlers: Mapping[str, Handler], vitals: Vitals) -> None:
    """Replicas of a service share the requests."""
    open_requests: Counter[str] = Counter()

    async def answer(caller: Caller, verb: str, message: Message) -> None:
        kind, handle = VERBS[verb.partition(".")[0]].request, handlers[verb]
        open_requests[caller.name] += 1
        try:
            if open_requests[caller.name] > limits.OPEN_REQUESTS:
                raise Refused(Code.UNAVAILABLE, f"{caller.name} has over {limits.OPEN_REQUESTS:,} requests open")
            if not caller.name.isprintable() or len(caller.name) > limits.NAME_BYTES:
                raise Refused(Code.BAD_USER, f"{quoted(caller.name)} cannot name a user")
            reply = msgspec.json.encode(await handle(caller, _decode(message.data, kind)))
            limits.check("the reply", len(reply), bus.max_payload, fix="ask for less at a time")
        except Refused as refused:
            reply = failure(refused)
        except Exception as error:
            vitals.faults.record("request", f"a request {verb} of {caller.name} was refused", error)
            reply = failure(internal_fault(fault_in_words(error)))
        open_requests[caller.name] -= 1
        await bus.publish(message.reply, reply)

    async with asyncio.TaskGroup() as group:

        def take(message: Message) -> None:
            _, door, sender, verb = message.subject.split(".", 3)
            user, inbox = sender, subjects.user_inbox(sender)
            if door != "api":
                (user, _, verb), inbox = verb.partition("."), subjects.gate_inbox(sender)
            # The server lets a sender name any reply subject, and we would publish there with our own rights.
            if message.reply.startswith(f"{inbox}.") and _PLAIN_SUBJECT.fullmatch(message.reply):
                name, host = unquote(user), "" if door == "api" else _host_of(unquote(sender), door, message)
                caller = Caller(name, door != "gate", name == bus.credential.owner, host)
                group.create_task(answer(caller, verb, message))
            else:
                log.warning("request ignored: its reply subject is not in the sender's inbox", subject=message.subject)

        for verb in handlers:
            for subject in subjects.request_patterns(verb):
                await bus.subscribe(subject, take, service)
        vitals.role = "active"
        log.info("serving")
        await asyncio.Event().wait()


def _host_of(gate: str, door: str, message: Message) -> str:
    """The name that its credential was issued for. The cluster's own has none, may be on any head, and says where."""
    name = gate.partition("+")[0].partition("-")[2]
    return name or ((message.headers or {}).get(HOST_HEADER, "") if door == "trusted" else "")


def _decode(data: bytes, kind: type) -> object:
    limits.check("the request", len(data), limits.REQUEST_BYTES, fix="send fewer jobs at a time")
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(Code.BAD_MESSAGE, f"bad message: {str(error)[:300]}") from None
