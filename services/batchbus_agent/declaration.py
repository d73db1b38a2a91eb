"""What a node says that it has: NAME:ncpus=64:mem=2tb, with what is left out detected."""

import glob
import os
import re
import socket

import psutil

from batchbus.refusal import Code, Refused, quoted
from batchbus.units import split_unquoted, unquote
from batchbus_agent.cgroups import own_limits


def _in_container() -> bool:
    return any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))) or "KUBERNETES_PORT" in os.environ


def declare(text: str, default_name: str = "") -> tuple[str, dict[str, str]]:
    """The node's name and its resources. With no name, it is this machine's."""
    name, *items = split_unquoted(text, ":")
    name = name or default_name or socket.gethostname().partition(".")[0]
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise Refused(Code.BAD_VALUE, f"{quoted(name)} cannot name a node", "write it like n1:ncpus=64:mem=256gb")
    cpus, memory = own_limits()
    declared = {
        "arch": "linux",
        "host": name,
        "mem": f"{int(min(psutil.virtual_memory().total, memory)) // 1024}kb",
        "ncpus": str(max(int(min(len(os.sched_getaffinity(0)), cpus)), 1)),
        "vnode": name,
    }
    # A host may have no device files until a GPU is first used, and a container has them only for its own.
    gpus = len(glob.glob("/dev/nvidia[0-9]*")) or len(glob.glob("/proc/driver/nvidia/gpus/*")) * (not _in_container())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, len([gpu for gpu in visible.split(",") if gpu and not gpu.startswith("-")]))
    if gpus:
        declared["ngpus"] = str(gpus)
    for item in items:
        resource, equals, value = item.partition("=")
        declared[resource.strip().lower()] = unquote(value.strip()) if equals else "true"
    return name, declared
