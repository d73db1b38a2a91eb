"""What can be done to a container, and undone. Each is a context manager that gives the time at which it struck."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.cluster import until
from tests.deploy.images import docker

_ROUTE_PORT = "6222"


@contextmanager
def kill(container):
    struck = time.time()
    docker("kill", container)
    try:
        yield struck
    finally:
        docker("start", container)


@contextmanager
def pause(container):
    # On a busy machine, the kernel's freezer sometimes gives up.
    struck = until(lambda: (now := time.time()) and docker("pause", container, check=False) and now)
    try:
        yield struck
    finally:
        docker("unpause", container)


def cut(container):
    """Its packets vanish, so that nobody is told."""
    return _dropping(container, [])


def split(container):
    """A NATS server loses the other two, and keeps its clients."""
    return _dropping(container, *(["ipproto", "tcp", end, _ROUTE_PORT] for end in ("sport", "dport")))


@contextmanager
def crash(container):
    """SIGKILL for a node's agent alone. Its container is to start another."""
    struck = time.time()
    for process in psutil.Process(_pid(container)).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.cmdline()[-2:] == ["serve", "agent"]:
                process.kill()
    yield struck


@contextmanager
def _dropping(container, *selectors):
    rule = ["nsenter", f"--net=/proc/{_pid(container)}/ns/net", "ip", "rule"]
    struck = time.time()
    for selector in selectors:
        subprocess.run([*rule, "add", *selector, "blackhole"], check=True)
    try:
        yield struck
    finally:
        # A container that has started again has a new network, with no rule in it.
        for selector in selectors:
            subprocess.run([*rule, "delete", *selector, "blackhole"], capture_output=True)


def _pid(container):
    pid = int(docker("inspect", "--format", "{{.State.Pid}}", container))
    assert pid, f"{container} is not running"
    return pid
