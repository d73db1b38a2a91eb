"""The names of subjects, streams and the bucket."""

from urllib.parse import quote, unquote

ADMITTED, PLANNED, DECIDED = "ADMITTED", "PLANNED", "DECIDED"
SNAPSHOTS, HISTORY, RESTORING = "SNAPSHOTS", "HISTORY", "RESTORING"
BUCKET = "CATALOG"
CATALOG_KEY, PROGRESS_KEY = "site", "progress"
ROLL_CALL = "batchbus.rollcall"
PULSE_CALL = "batchbus.pulsecall"
BEACON = "batchbus.beacon"  # Heard on every NATS server that is part of a majority.
SERVER_CALL = "$SYS.REQ.ACCOUNT.PING.STATZ"  # Every NATS server answers this, with its name, version and time.


def token(name: str) -> str:
    """A user's or node's name as one subject token, with no dot or wildcard in it."""
    return quote(name, safe="").replace(".", "%2E")


def name_in(subject: str) -> str:
    """The node of a node's subject."""
    return unquote(subject.split(".", 3)[2])


def requests(user_token: str) -> str:
    """A user's requests go to this, a dot and the verb."""
    return f"batchbus.api.{user_token}"


def gate_requests(gate_token: str, managers: bool) -> str:
    """A gate's requests go to this, the user and the verb. Only with `managers` can a user act as one."""
    return f"batchbus.{'trusted' if managers else 'gate'}.{gate_token}"


def request_patterns(verb: str) -> list[str]:
    return [f"{requests('*')}.{verb}", *(f"{gate_requests('*', managers)}.*.{verb}" for managers in (False, True))]


def user_inbox(user_token: str) -> str:
    return f"batchbus.inbox.{user_token}"


def gate_inbox(gate_token: str) -> str:
    return f"batchbus.relayed.{gate_token}"


def service_inbox(service: str) -> str:
    return f"batchbus.reply.{service}"


def stream(name: str) -> str:
    return f"batchbus.stream.{name}"


def handover(router_token: str) -> str:
    return f"batchbus.handover.{router_token}"


def node(node_token: str, kind: str) -> str:
    """`kind` is orders, results, heartbeat or grants."""
    return f"batchbus.node.{node_token}.{kind}"


def channel_verb(node_token: str) -> str:
    """The verb that this node's agent answers."""
    return f"channel.{node_token}"


def channel_inbox(inbox: str, node_token: str) -> str:
    """The only part of a user's or a gate's inbox that this node may publish to."""
    return f"{inbox}.{channel_verb(node_token)}"


def pulse(service: str, credential_token: str) -> str:
    return f"batchbus.pulse.{service}.{credential_token}"


def active(service: str) -> str:
    """The service answers here while it is at work."""
    return f"batchbus.active.{service}"
