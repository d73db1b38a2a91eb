"""Where a cluster's NATS servers are, and their configuration."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.messages.credential import Credential
from batchbus.refusal import Code, Refused, quoted
from batchbus_admin.access.certificate import as_address
from batchbus_admin.access.rights import permissions

_TO_ROUTES = 2000  # From the clients' port to the one that servers reach each other by.
EVERY_ADDRESS = "0.0.0.0"
# Left to itself, the server caps its store at 75% of what is free as it starts, which the store may be above.
_NO_CAP = 1 << 50


class Layout(Struct):
    hosts: list[str]  # Of the NATS servers, as clients name them.
    port: int
    owner: str = ""  # Of a private cluster.
    launched: bool = False  # Its one server is that of batchbus up, with its store in this folder.
    web_port: int = 0  # Kept, so that links to the page outlive a restart.
    bind: str = ""  # The address that the one server listens at, where batchbus up has worked that out.

    @property
    def urls(self) -> list[str]:
        return [f"tls://{f'[{host}]' if ':' in host else host}:{self.port}" for host in self.hosts]


def parse_address(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and re.fullmatch(r"[\w.:-]+", parts.hostname, re.ASCII) and parts.hostname.strip("0.:"):
            return parts.hostname, parts.port or 4222
    fix = "give the name or address that other hosts reach it by, like head1 or 10.0.0.1:4222"
    raise Refused(Code.BAD_VALUE, f"a server cannot be at {quoted(text)}", fix)


def _address_of(hosts: list[str]) -> str:
    """What a name stands for on the servers' own hosts cannot be told from here."""
    if hosts == ["localhost"]:
        return "127.0.0.1"
    return hosts[0] if len(hosts) == 1 and as_address(hosts[0]) else EVERY_ADDRESS


def server_config(layout: Layout, credentials: Collection[Credential]) -> str:
    users = {
        admin: [
            {"user": item.user, "password": item.password, "permissions": permissions(item)}
            for item in credentials
            if (item.kind == "admin") == admin
        ]
        for admin in (False, True)
    }
    tls = {"cert_file": "certificate.pem", "key_file": "key.pem", "timeout": 10}
    config = {
        "host": layout.bind or _address_of(layout.hosts),
        "port": layout.port,
        "max_payload": limits.PAYLOAD_BYTES,
        "max_subscriptions": 1000,
        "ping_interval": "5s",  # A replica that hangs gets its share of the requests until it is dropped.
        "ping_max": 3,
        "tls": tls,
        "jetstream": {"sync_interval": "always", "max_file_store": _NO_CAP},
        "authorization": {"timeout": 10},
        "accounts": {"BATCHBUS": {"jetstream": "enabled", "users": users[False]}, "SYS": {"users": users[True]}},
        "system_account": "SYS",
    }
    if len(layout.hosts) > 1:
        # Servers know each other by the certificate, which no client has.
        routes = [url.replace("tls:", "nats:") for url in replace(layout, port=layout.port + _TO_ROUTES).urls]
        cluster = {"name": "batchbus", "port": layout.port + _TO_ROUTES, "routes": routes, "no_advertise": True}
        config["cluster"] = cluster | {"tls": tls | {"ca_file": "ca.pem"}}
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"
