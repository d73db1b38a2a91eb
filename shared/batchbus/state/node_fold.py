"""The part of the fold that is about nodes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from batchbus.messages import events
from batchbus.model.node import Node
from batchbus.state import avoidance

if TYPE_CHECKING:
    from batchbus.state.cluster import State


def _up(state: "State", event: events.NodeUp) -> None:
    node = state.nodes[event.node] = state.nodes[event.node]
    state.nodes.leaving.pop(event.node, None)
    if node.resources and node.resources != event.resources:
        avoidance.forget_all(state)
    state.shares.add_capacity(node.capacity, -1)
    node.declare(event.resources)
    state.shares.add_capacity(node.capacity, 1)
    node.incarnation, node.declared, node.fault = event.incarnation, event.declared, event.fault
    node.up, node.health, node.cgroups, node.format = True, event.health, event.cgroups, event.format
    _set_silent(state, node, False)
    _changed(state, node)


def _down(state: "State", event: events.NodeDown) -> None:
    node = state.nodes[event.node]
    node.up = False
    _set_silent(state, node, True)
    _changed(state, node)


def _marked(state: "State", event: events.NodeMarked) -> None:
    node = state.nodes[event.node]
    node.offline, node.comment = event.offline, event.comment
    _changed(state, node)


def _starts_judged(state: "State", event: events.StartsJudged) -> None:
    node = state.nodes[event.node]
    node.failing = event.failing
    if event.failing is None:
        avoidance.forgive(state, node.name)
    elif event.failing.on_trial:
        avoidance.try_again(state, node.name)
    _changed(state, node)


def _removed(state: "State", event: events.NodeRemoved) -> None:
    node = state.nodes.pop(event.node)
    state.shares.add_capacity(node.capacity, -1)
    node.free = {name: -node.used(name) for name in node.free}
    node.capacity, node.offline, node.comment, node.failing = {}, False, "", None
    _set_silent(state, node, False)
    if node.jobs:  # Only in format 1, where a job could outlast one of its nodes.
        state.nodes.leaving[node.name] = node
    avoidance.forget_all(state)
    state.capacity_changed()


def _set_silent(state: "State", node: Node, silent: bool) -> None:
    if node.silent == silent:
        return
    node.silent = silent
    if silent:
        state.silent_nodes.add(node.name)
    else:
        state.silent_nodes.discard(node.name)
    for job in node.jobs.values():
        state.forget_timelines(job)


def _changed(state: "State", node: Node) -> None:
    node.changed = state.time
    state.index(node)
    state.capacity_changed()


FOLDS: dict[type, Callable[["State", Any], None]] = {
    events.NodeUp: _up,
    events.NodeDown: _down,
    events.NodeMarked: _marked,
    events.StartsJudged: _starts_judged,
    events.NodeRemoved: _removed,
}
