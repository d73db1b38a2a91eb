"""The launcher's NATS server: where it listens, and its process."""

import ipaddress
import socket
from contextlib import suppress

import psutil

from batchbus.refusal import Code, Refused
from batchbus_admin.access.certificate import as_address
from batchbus_admin.access.home import Home
from batchbus_admin.access.servers import EVERY_ADDRESS, Layout, parse_address
from batchbus_admin.console import note
from batchbus_admin.launcher.children import Child
from batchbus_admin.launcher.server_binary import find_server

_LOOPBACK = "127.0.0.1"


def lay_out_here(home: Home, listen: str | None, owner: str) -> Layout:
    """Credentials hold the address, so a second run keeps it. Only on loopback may the port change by itself."""
    last = home.layout() or Layout([_LOOPBACK], 0)
    host, port = parse_address(listen) if listen else (last.hosts[0], last.port)
    port = _free_port(port) if host == _LOOPBACK and not listen else port
    home.lay_out(layout := Layout([host], port, owner, True, _free_port(last.web_port), _address_to_bind(host, port)))
    return layout


def server_child(home: Home) -> Child:
    (home.path / "store").mkdir(0o700, exist_ok=True)
    command = ["/bin/sh", str(home.nats / "run-nats.sh"), str(home.path / "store")]
    return Child("nats-server", command, BATCHBUS_NATS_SERVER=find_server())


def _address_to_bind(host: str, port: int) -> str:
    """The one that the name stands for. The server listens at one address or at all, and our services use the name."""
    if as_address(host):
        return host
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Refused(Code.BAD_VALUE, f"--listen: this machine cannot find {host} ({error})") from None
    addresses = [ipaddress.ip_address(item[4][0]) for item in sorted(found, key=lambda item: item[0] != socket.AF_INET)]
    outside = [address for address in addresses if not address.is_loopback and not address.is_link_local]
    if own := next(filter(_is_ours, outside), None):
        return str(own)
    short_name = host.partition(".")[0]
    if outside:
        why = f"{host} is {outside[0]}, which is not an address of this machine"
    elif short_name != "localhost" and short_name == socket.gethostname().lower().partition(".")[0]:
        why = f"here {host} stands for loopback, as on Debian, which other hosts cannot reach"
    else:
        return str(addresses[0])
    note(f"listening on every interface: {why}. To listen on one, give its address to --listen")
    return EVERY_ADDRESS


def _is_ours(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return any(str(address) == item.address for items in psutil.net_if_addrs().values() for item in items)


def _free_port(preferred: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):
            probe.bind((_LOOPBACK, preferred))
            return preferred or int(probe.getsockname()[1])
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
