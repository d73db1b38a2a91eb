"""The reference of every subject and message, as AsyncAPI, worked out from the types."""

from importlib.metadata import version
from typing import Any

import msgspec

from batchbus import api
from batchbus.bus.event_log import Batch
from batchbus.messages import events, subjects
from batchbus.messages.channel_grant import Grant
from batchbus.messages.node_protocol import Orders, Report
from batchbus.messages.verbs import VERBS
from batchbus.service.health import Pulse

_STORED = "Each message is [format, batch name, part, parts, bytes], and the parts' bytes together are this batch."
# The subject, its message and what it is for. These are msgpack, and may change in any release.
_INTERNAL: dict[str, tuple[str, Any, str]] = {
    "admitted": (subjects.stream(subjects.ADMITTED), Batch[events.Command], f"Commands, from the routers. {_STORED}"),
    "planned": (subjects.stream(subjects.PLANNED), Batch[events.Command], f"Commands, from the planner. {_STORED}"),
    "decided": (subjects.stream(subjects.DECIDED), Batch[events.Decision], f"The negotiator's decisions. {_STORED}"),
    "handover": (subjects.handover("{router}"), list[events.Command], "From routers to the one that wrote last."),
    "orders": (subjects.node("{node}", "orders"), Orders, "From the negotiator to a node."),
    "results": (subjects.node("{node}", "results"), Report, "From a node, as its jobs end."),
    "heartbeat": (subjects.node("{node}", "heartbeat"), Report, "From a node, with all that it holds."),
    "grants": (subjects.node("{node}", "grants"), Grant, "From an aggregator to a node: a user may open a channel."),
    "pulse": (subjects.pulse("{service}", "{credential}"), Pulse, "From each replica to the aggregators."),
}
_PARAMETERS = {
    "user": "The caller's name, percent-encoded.",
    "node": "The node's name, percent-encoded.",
    "router": "The stored format, a hyphen, and the name that the router signs its batches with.",
    "service": "The kind of service.",
    "credential": "The name of its credential, percent-encoded.",
}


def asyncapi() -> dict[str, Any]:
    types = [api.Failure, *(t for verb in VERBS.values() for t in (verb.request, verb.reply))]
    types += [kind for _, kind, _ in _INTERNAL.values()]
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    payload = dict(zip(types, references, strict=True))
    channels, operations = {}, {}
    for name, verb in VERBS.items():
        last = subjects.channel_verb("{node}") if verb.service == "agent" else name
        address = f"{subjects.requests('{user}')}.{last}"
        channels[name] = _channel(address, verb.summary, request={"payload": payload[verb.request]})
        replies = {"reply": {"payload": payload[verb.reply]}, "refusal": {"payload": payload[api.Failure]}}
        channels[f"{name}-reply"] = _channel(None, "The request's reply subject, in the caller's inbox.", **replies)
        operations[name] = {
            "action": "receive",
            "summary": f"{verb.summary} The {verb.service} answers.",
            "channel": {"$ref": f"#/channels/{name}"},
            "reply": {"channel": {"$ref": f"#/channels/{name}-reply"}},
        }
    for name, (address, kind, text) in _INTERNAL.items():
        message = {"payload": payload[kind], "contentType": "application/msgpack"}
        channels[name] = _channel(address, f"Internal. {text}", message=message)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "batchbus", "version": version("batchbus"), "description": "See api.md beside this file."},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": {"schemas": _as_draft_7(schemas)},
    }


def _channel(address: str | None, description: str, **messages: object) -> dict[str, object]:
    used = {name: {"description": text} for name, text in _PARAMETERS.items() if f"{{{name}}}" in (address or "")}
    return {"address": address, "description": description, "messages": messages} | (
        {"parameters": used} if used else {}
    )


def _as_draft_7(schema: Any) -> Any:
    """AsyncAPI has that draft's way of writing a tuple, and no `discriminator` of OpenAPI's kind."""
    if isinstance(schema, list):
        return list(map(_as_draft_7, schema))
    if not isinstance(schema, dict):
        return schema
    names = {"prefixItems": "items", "items": "additionalItems"} if "prefixItems" in schema else {}
    return {names.get(key, key): _as_draft_7(value) for key, value in schema.items() if key != "discriminator"}
