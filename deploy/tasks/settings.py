"""Keeps the deployment's variables in deploy/.env, where every later docker compose command finds them."""

import os
from collections import Counter

from deploy.tasks.compose import CORE, DEPLOY, configuration, containers

SCALABLE = (*CORE, "agent")
_FILE = DEPLOY / ".env"
_VARIABLES = (
    "BATCHBUS_USERS",
    "NODE_RESOURCES",
    "MOST_NODES",
    "WEB_PORT",
    "BASE_IMAGE",
    "NATS_IMAGE",
    "BATCHBUS_IMAGE",
)
# Where a container shows the value that it was made with: its service, and its own name for the variable.
_IN_CONTAINERS = {
    "BATCHBUS_USERS": ("gate", "USERS"),
    "NODE_RESOURCES": ("agent", "NODE_RESOURCES"),
    "MOST_NODES": ("init", "MOST_NODES"),
}


def keep(name: str, value: str) -> None:
    os.environ[name] = value
    others = [line for line in _lines() if _name_in(line) != name]
    draft = _FILE.with_name(".env.new")
    draft.write_text("\n".join([*others, f"{name}='{value}'", ""]))
    draft.replace(_FILE)


def keep_count(service: str, count: int) -> None:
    keep(f"SCALE_{service.upper()}", str(count))


def keep_present() -> None:
    """Keeps what was given only to this command, or only to an earlier one, so that the next does not undo it."""
    present = containers()
    for name in _VARIABLES:
        if name in os.environ:
            keep(name, os.environ[name])
    for name, (service, own_name) in _IN_CONTAINERS.items():
        values = [container.environment[own_name] for container in present if container.service == service]
        if values and name not in map(_name_in, _lines()):
            keep(name, values[0])
    counts, services = Counter(container.service for container in present), configuration()["services"]
    for service in SCALABLE:
        if counts[service] > services[service]["deploy"]["replicas"]:
            keep_count(service, counts[service])


def _lines() -> list[str]:
    return _FILE.read_text().splitlines() if _FILE.exists() else []


def _name_in(line: str) -> str:
    return line.partition("=")[0].removeprefix("export ").strip()
