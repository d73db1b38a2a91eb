"""Where a cluster keeps its files on this host."""

import os

HOST_GATE = "/run/batchbus/gate.sock"


def cluster_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(os.environ.get("BATCHBUS_DIR") or os.path.join(state, "batchbus"))


def gate_socket() -> str:
    """Where this folder's gate listens."""
    return os.path.join(cluster_folder(), "gate.sock")


def nearest_gate() -> str:
    """That of $BATCHBUS_DIR, or else of the user's own cluster if it is up, or else the one that the host shares."""
    own = gate_socket()
    return own if os.environ.get("BATCHBUS_DIR") or os.path.exists(own) or not os.path.exists(HOST_GATE) else HOST_GATE


def credential_file(name: str) -> str:
    return os.path.join(cluster_folder(), "credentials", f"{name}.json")


def take_lock(path: str) -> bool:
    """Held until this process ends."""
    import fcntl

    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True


class SocketAddress:
    """An address for the socket at a path of any length: bind and connect take only 107 bytes."""

    def __init__(self, path: str) -> None:
        self._folder, self._name = os.path.split(path)

    def __enter__(self) -> str:
        self._descriptor = os.open(self._folder, os.O_PATH)
        return f"/proc/self/fd/{self._descriptor}/{self._name}"

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
