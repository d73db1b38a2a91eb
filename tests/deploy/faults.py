"""What can be done to a container, and undone. Each is a context manager that gives the time at which it struck."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.cluster import until
from tests.deploy.images import docker

JOB_FOLDER = "/srv"
_ROUTE_PORT = "6222"
_SMALL_DISKS = ("/var/tmp", "/var/spool/batchbus")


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
def shut_down(container):
    """As an init system does it: SIGTERM for the agent, the keeper and the jobs, and a moment later the end."""
    struck = time.time()
    for process in psutil.Process(_pid(container)).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "/opt/batchbus/deploy/" not in " ".join(process.cmdline()):  # Or the container would end at once.
                process.terminate()
    time.sleep(0.5)
    docker("stop", "--timeout", "2", container)
    try:
        yield struck
    finally:
        docker("start", container)


@contextmanager
def fill_disks(container):
    """Those of jobs' TMPDIR and scripts are left with no block and no inode."""
    struck = time.time()
    fill = 'for d; do cat /dev/zero >"$d/filler"; n=0; while true >"$d/filler$n"; do n=$((n + 1)); done; done'
    docker("exec", container, "sh", "-c", fill, "sh", *_SMALL_DISKS, check=False)
    try:
        yield struck
    finally:
        docker("exec", container, "sh", "-c", 'for d; do rm "$d"/filler*; done', "sh", *_SMALL_DISKS)


@contextmanager
def hang_folder(container):
    """A FUSE mount that nobody serves is put over a folder that jobs start in. In the end, all who wait are failed."""
    inside = ["nsenter", f"--target={_pid(container)}", "--mount", "--pid"]
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        mount = ["mount", "-i", "--no-canonicalize", "-t", "fuse", "-o", options, "hung", JOB_FOLDER]
        subprocess.run([*inside, *mount], pass_fds=[device.fileno()], check=True)
        yield time.time()
    subprocess.run([*inside, "umount", "--lazy", "--no-canonicalize", JOB_FOLDER], check=True)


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
