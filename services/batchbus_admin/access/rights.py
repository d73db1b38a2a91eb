"""What each credential may publish and subscribe to: the least that its work needs."""

from batchbus.bus import catalog_kv
from batchbus.messages import dry_run, subjects
from batchbus.messages.credential import Credential, Kind
from batchbus.messages.subjects import ADMITTED, DECIDED, HISTORY, PLANNED, RESTORING, SNAPSHOTS
from batchbus.messages.verbs import verbs_of
from batchbus.service.health import BEACON_KINDS

RELOAD_SERVER = "$SYS.REQ.SERVER.{}.RELOAD"


def _reads(*streams: str) -> list[str]:
    calls = ("STREAM.INFO.{}", "CONSUMER.CREATE.{}.>", "CONSUMER.MSG.NEXT.{}.*")
    return [f"$JS.API.{call.format(stream)}" for stream in streams for call in calls]


def _writes(stream: str) -> list[str]:
    return [*_reads(stream), f"$JS.API.STREAM.CREATE.{stream}", subjects.stream(stream)]


def addresses(kind: Kind, name: str, own_name: str, managers: bool) -> tuple[str, str]:
    """A credential's inbox, and where its requests go."""
    token, own = subjects.token(name), subjects.token(own_name)
    if kind == "user":
        return subjects.user_inbox(token), subjects.requests(token)
    if kind == "gate":
        return subjects.gate_inbox(own), subjects.gate_requests(own, managers)
    return subjects.service_inbox(f"node-{token}" if kind == "node" else kind), ""


def permissions(credential: Credential) -> dict[str, dict[str, list[str]]]:
    publish, subscribe = _rights(credential)
    if credential.kind not in ("user", "node", "admin", "backup"):
        publish.append(subjects.pulse(credential.kind, subjects.token(credential.user)))
        subscribe.append(subjects.PULSE_CALL)
    if credential.kind in BEACON_KINDS:
        publish.append(subjects.BEACON)
    if credential.kind not in ("admin", "backup"):
        subscribe.append(subjects.BEACON)
    return {"publish": {"allow": publish}, "subscribe": {"allow": [f"{credential.inbox}.>", *subscribe]}}


def _rights(credential: Credential) -> tuple[list[str], list[str]]:
    inboxes = subjects.user_inbox("*"), subjects.gate_inbox("*")
    to_users = [f"{inbox}.>" for inbox in inboxes]
    to_askers = [f"{subjects.service_inbox(name)}.>" for name in ("router", "aggregator", "negotiator")]
    planner, negotiator = subjects.active("planner"), subjects.active("negotiator")
    read_catalog = f"$JS.API.STREAM.MSG.GET.{catalog_kv.STREAM}"
    write_catalog = [
        read_catalog,
        catalog_kv.SUBJECT,
        catalog_kv.PROGRESS_SUBJECT,
        *(f"$JS.API.STREAM.{c}.{catalog_kv.STREAM}" for c in ("INFO", "CREATE", "PURGE")),
    ]
    node = subjects.token(credential.name) if credential.kind == "node" else "*"
    orders, results, heartbeats = (subjects.node(node, kind) for kind in ("orders", "results", "heartbeat"))
    grants = subjects.node(node, "grants")
    streams = (ADMITTED, PLANNED, DECIDED)
    start = [*_reads(SNAPSHOTS), *(f"$JS.API.STREAM.INFO.{name}" for name in (*streams, RESTORING))]
    match credential.kind:
        case "user" | "gate":
            return [f"{credential.requests}.>"], []
        case "node":
            to_channels = [f"{subjects.channel_inbox(inbox, node)}.>" for inbox in inboxes]
            listens = [orders, subjects.ROLL_CALL, grants, *_requests(subjects.channel_verb(node))]
            return [results, heartbeats, *to_channels], listens
        case "router":
            talks = [*to_users, planner, negotiator, subjects.handover("*"), dry_run.SUBJECT]
            listens = [*_requests(*verbs_of("router")), subjects.handover("*")]
            return [*start, *_writes(ADMITTED), *_reads(DECIDED), *talks], listens
        case "planner":
            talks = [read_catalog, *to_askers]
            return [*start, *_writes(PLANNED), *_reads(ADMITTED, DECIDED), *talks], [planner, dry_run.SUBJECT]
        case "negotiator":
            talks = [orders, subjects.ROLL_CALL, negotiator, *to_askers, *start]
            listens = [results, heartbeats, negotiator, subjects.pulse("*", "*")]
            return [*_writes(DECIDED), *_reads(PLANNED), *write_catalog, *talks], listens
        case "aggregator":
            listens = [*_requests(*verbs_of("aggregator"), "lml.*"), heartbeats, subjects.pulse("*", "*")]
            talks = [*to_users, grants, planner, negotiator, subjects.PULSE_CALL, subjects.SERVER_CALL]
            talks.append(f"$JS.API.STREAM.INFO.{catalog_kv.STREAM}")
            trims = [
                f"$JS.API.{c}.{s}" for c in ("STREAM.PURGE", "CONSUMER.LIST") for s in (*streams, SNAPSHOTS, HISTORY)
            ]
            keeps = [*_writes(HISTORY), *_writes(SNAPSHOTS), f"{subjects.stream(SNAPSHOTS)}.>", *trims]
            return [*start, *_reads(ADMITTED, DECIDED), *keeps, *talks], listens
        case "backup":
            return ["$JS.API.>", subjects.stream(">")], []
        case "admin":
            return [RELOAD_SERVER.format("*")], []


def _requests(*verbs: str) -> list[str]:
    return [pattern for verb in verbs for pattern in subjects.request_patterns(verb)]
