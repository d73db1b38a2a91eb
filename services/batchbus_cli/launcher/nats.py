"""The launcher's NATS server: where it listens, and its process."""

import socket
from contextlib import suppress

from batchbus_cli.access.home import Home
from batchbus_cli.access.servers import Layout, parse_address
from batchbus_cli.launcher.children import Child
from batchbus_cli.launcher.server_binary import find_server

_LOOPBACK = "127.0.0.1"


def lay_out_here(home: Home, listen: str | None, owner: str) -> Layout:
    """Credentials hold the address, so a second run keeps it. Only on loopback may the port change by itself."""
    last = home.layout() or Layout([_LOOPBACK], 0)
    host, port = parse_address(listen) if listen else (last.hosts[0], last.port)
    port = _free_port(port) if host == _LOOPBACK and not listen else port
    home.lay_out(layout := Layout([host], port, owner, True, _free_port(last.web_port)))
    return layout


def server_child(home: Home) -> Child:
    (home.path / "store").mkdir(0o700, exist_ok=True)
    command = ["/bin/sh", str(home.nats / "run-nats.sh"), str(home.path / "store")]
    return Child("nats-server", command, BATCHBUS_NATS_SERVER=find_server())


def _free_port(preferred: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):
            probe.bind((_LOOPBACK, preferred))
            return preferred or int(probe.getsockname()[1])
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
