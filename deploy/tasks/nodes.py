"""Adds, replaces and removes agents' containers. A container's jobs end with it, so none goes while it has any."""

import json
import time
from collections.abc import Callable
from typing import Any

from deploy.tasks import settings
from deploy.tasks.compose import Container, Failed, ask, compose, containers, image_id, on_login, say

_DRAINING = "draining for make upgrade or make scale"
_POLL_SECONDS = 1
_DOWN_SECONDS = 120


def start_missing() -> None:
    compose("up", "--detach", "--wait", "--no-deps", "--no-recreate", "agent")


def outdated() -> list[Container]:
    """Those that a plain docker compose up would replace."""
    image, config_hash = image_id(), ask("compose", "config", "--hash", "agent").split()[-1]
    return [agent for agent in containers("agent") if (agent.image, agent.config_hash) != (image, config_hash)]


def replace_outdated() -> None:
    def replace(name: str, agent: Container) -> None:
        _remove(agent)
        start_missing()
        # The new container takes the first free name, which may be an earlier one.
        if name not in _by_name(containers("agent")):
            _forget(name)

    _drain(_by_name(outdated()), replace)


def scale(count: int) -> None:
    def retire(name: str, agent: Container) -> None:
        _remove(agent)
        settings.keep_count("agent", len(containers("agent")))
        _forget(name)

    if count >= len(containers("agent")):
        settings.keep_count("agent", count)
        start_missing()
        return
    compose("start", "agent")
    agents = _by_name(containers("agent"))
    last_names = sorted(agents, key=lambda name: int(name.removeprefix("n")))[count:]
    _drain({name: agents[name] for name in last_names}, retire)


def _drain(agents: dict[str, Container], when_empty: Callable[[str, Container], None]) -> None:
    """Takes the nodes offline, and deals with each once its jobs have ended. However it ends, they are put back."""
    nodes = _nodes()
    known = [name for name in agents if name in nodes]
    ours = {name for name in known if "offline" not in nodes[name]["state"] or _is_draining(nodes[name])}
    left, last_said = dict(agents), ""
    try:
        for name in known:
            # One that is offline for its health could come back by itself, so it is marked too, and keeps its reason.
            on_login("batchbus", "node", "offline", name, *(["--reason", _DRAINING] if name in ours else []))
        while left:
            nodes = _nodes()
            empty = next((name for name in left if not nodes.get(name, {}).get("jobs")), None)
            if empty:
                when_empty(empty, left.pop(empty))
                _put_back({empty} & ours)
                continue
            waiting = f"waiting for the jobs on {', '.join(left)} to end; it is safe to interrupt this"
            if waiting != last_said:
                say(waiting)
                last_said = waiting
            time.sleep(_POLL_SECONDS)
    finally:
        _put_back(ours)


def _put_back(names: set[str]) -> None:
    for name, node in _nodes().items():
        if name in names and _is_draining(node):
            on_login("batchbus", "node", "online", name)


def _is_draining(node: Any) -> bool:
    # With a fault too, the comment has more in it, and the node is left for a manager.
    return bool(node.get("comment") == _DRAINING)


def _remove(agent: Container) -> None:
    ask("stop", agent.id)
    ask("rm", agent.id)


def _forget(name: str) -> None:
    """Only a node that is known to be down can be removed."""
    say(f"removing {name}, once the cluster sees that it is down")
    deadline = time.monotonic() + _DOWN_SECONDS
    while node := _nodes().get(name):
        if "down" in node["state"]:
            on_login("batchbus", "node", "remove", name)
        elif time.monotonic() > deadline:
            raise Failed(f"{name} is still up; once it is down, run: batchbus node remove {name}")
        else:
            time.sleep(_POLL_SECONDS)


def _nodes() -> dict[str, Any]:
    return dict(json.loads(on_login("pbsnodes", "-a", "-F", "json")).get("nodes", {}))


def _by_name(agents: list[Container]) -> dict[str, Container]:
    return {ask("exec", agent.id, "cat", "/var/lib/batchbus/last-node"): agent for agent in agents}
