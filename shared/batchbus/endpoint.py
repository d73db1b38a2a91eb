"""Serves users' requests: names the caller, decodes the message, and answers whatever happens."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
import structlog

from batchbus import limits, subjects
from batchbus.api import Failure, Problem
from batchbus.bus import Bus, Message
from batchbus.refusal import Code, Refused, did_you_mean, quoted

log = structlog.get_logger()
# The type of a verb's message, and what answers it given the user.
Handler = tuple[type, Callable[[str, Any], Awaitable[object]]]


def failure(refused: Refused) -> bytes:
    return msgspec.json.encode(Failure(Problem.of(refused)))


def unknown_verb(verb: str) -> Refused:
    verbs = (*subjects.ROUTER_VERBS, *subjects.AGGREGATOR_VERBS)
    fix = did_you_mean(verb, verbs) or f"the verbs are {', '.join(verbs)}"
    return Refused(Code.BAD_MESSAGE, f"there is no verb {quoted(verb)}", fix)


async def serve_requests(bus: Bus, service: str, handlers: Mapping[str, Handler]) -> None:
    """Replicas of a service share the requests."""
    async with asyncio.TaskGroup() as group:

        def take(message: Message) -> None:
            _, _, user_token, verb = message.subject.split(".", 3)
            # The server lets a sender name any reply subject, and we would publish there with our own rights.
            if message.reply.startswith(f"{subjects.user_inbox(user_token)}."):
                group.create_task(_answer(bus, handlers[verb], message))
            else:
                log.warning("request ignored: its reply subject is not in the sender's inbox", subject=message.subject)

        for verb in handlers:
            await bus.subscribe(subjects.api("*", verb), take, service)
        log.info("serving")
        await asyncio.Event().wait()


async def _answer(bus: Bus, handler: Handler, message: Message) -> None:
    kind, handle = handler
    try:
        reply = msgspec.json.encode(await handle(subjects.name_in(message.subject), _decode(message.data, kind)))
        limits.check("the reply", len(reply), bus.max_payload, fix="ask for less at a time")
    except Refused as refused:
        reply = failure(refused)
    except Exception:
        log.exception("request failed", subject=message.subject)
        reply = failure(Refused(Code.INTERNAL, "the request met a fault in batchbus", "the service's log has it"))
    await bus.publish(message.reply, reply)


def _decode(data: bytes, kind: type) -> object:
    limits.check("the request", len(data), limits.REQUEST_BYTES, fix="send fewer jobs at a time")
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(Code.BAD_MESSAGE, f"bad message: {str(error)[:300]}") from None
