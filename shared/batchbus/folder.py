"""Where a cluster keeps its files on this host."""

import os


def cluster_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(os.environ.get("BATCHBUS_DIR") or os.path.join(state, "batchbus"))


def gate_socket() -> str:
    return os.path.join(cluster_folder(), "gate.sock")


def credential_file(name: str) -> str:
    return os.path.join(cluster_folder(), "credentials", f"{name}.json")


def owner_file() -> str:
    """Names the owner of a private cluster."""
    return os.path.join(cluster_folder(), "owner")


class SocketAddress:
    """An address for the socket at a path of any length: bind and connect take only 107 bytes."""

    def __init__(self, path: str) -> None:
        self._folder, self._name = os.path.split(path)

    def __enter__(self) -> str:
        self._descriptor = os.open(self._folder, os.O_PATH)
        return f"/proc/self/fd/{self._descriptor}/{self._name}"

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
