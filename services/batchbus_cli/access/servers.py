"""Where a cluster's NATS servers are, and their configuration."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.credential import Credential
from batchbus.refusal import Code, Refused, quoted
from batchbus_cli.access.certificate import as_address
from batchbus_cli.access.rights import permissions

_TO_ROUTES = 2000  # From the clients' port to the one that servers reach each other by.


class Layout(Struct):
    hosts: list[str]  # Of the NATS servers, as clients name them.
    port: int
    owner: str = ""  # Of a private cluster.
    launched: bool = False  # Its one server is that of batchbus up, with its store in this folder.
    web_port: int = 0  # Kept, so that links to the page outlive a restart.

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


def server_config(layout: Layout, credentials: Collection[Credential]) -> str:
    users = {
        admin: [
            {"user": item.user, "password": item.password, "permissions": permissions(item)}
            for item in credentials
            if (item.kind == "admin") == admin
        ]
        for admin in (False, True)
    }
    host, tls = layout.hosts[0], {"cert_file": "certificate.pem", "key_file": "key.pem", "timeout": 10}
    config = {
        # A host's own name often stands for loopback on that host.
        "host": host if as_address(host) and len(layout.hosts) == 1 else "0.0.0.0",
        "port": layout.port,
        "max_payload": limits.PAYLOAD_BYTES,
        "max_subscriptions": 1000,
        "ping_interval": "5s",  # A replica that hangs gets its share of the requests until it is dropped.
        "ping_max": 3,
        "tls": tls,
        "jetstream": {"sync_interval": "always"},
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
