"""ClassAd requirements: a job's own over nodes, and the site's, which gate every start."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from batchbus.classad import ERROR, Expression, compile_expression, truth
from batchbus.limits import KIB, MIB
from batchbus.model.job import Job
from batchbus.model.node import Node
from batchbus.model.request import Request
from batchbus.state.cluster import State

Ad = dict[str, Any]
# HTCondor's names: (the resource, its unit there).
_OF_NODE = {"cpus": ("ncpus", 1), "memory": ("mem", MIB), "gpus": ("ngpus", 1)}
_OF_JOB = {f"request{name}": source for name, source in _OF_NODE.items()}
NODE_NAMES = frozenset((*_OF_NODE, *(f"total{name}" for name in _OF_NODE), "machine", "name"))
REQUEST_NAMES = frozenset(_OF_JOB)
USER_NAMES = frozenset(("owner", "queue", "project", "submitteruserresourcesinuse"))
# Enough for any sane expression, and little enough that one can be tried on every node.
_USER_STEPS = 16 * KIB
compiled = lru_cache(4096)(compile_expression)


def _node_ad(node: Node) -> Ad:
    amounts = {name: node.capacity.get(resource, 0) // unit for name, (resource, unit) in _OF_NODE.items()}
    totals = {f"total{name}": amount for name, amount in amounts.items()}
    return node.resources | amounts | totals | {"machine": node.resources.get("host", node.name), "name": node.name}


def _request_ad(request: Request) -> Ad:
    return {name: -(-request.usage.get(resource, 0) // unit) for name, (resource, unit) in _OF_JOB.items()}


def meeting_own(request: Request, nodes: Collection[Node]) -> Collection[Node]:
    """The nodes that meet the job's requirements."""
    if not request.requirements:
        return nodes
    expression, ad = compiled(request.requirements), _request_ad(request)
    verdicts = _verdicts(request.requirements, *(ad[name] for name in sorted(expression.names & REQUEST_NAMES)))
    for node in nodes:
        if node.name not in verdicts or verdicts[node.name][0] is not node.resources:
            verdicts[node.name] = node.resources, truth(expression.evaluate(ad, _node_ad(node), _USER_STEPS)) is True
    return [node for node in nodes if verdicts[node.name][1]]


@lru_cache(1024)
def _verdicts(*expression_and_values: object) -> dict[str, tuple[object, bool]]:
    """Remembers whether each node, as it was then declared, meets an expression."""
    return {}


def gives_error(request: Request, node: Node) -> bool:
    return truth(compiled(request.requirements).evaluate(_request_ad(request), _node_ad(node), _USER_STEPS)) is ERROR


def cores_in_use(state: State, user: str) -> int:
    return state.shares.users[user].used.get("ncpus", 0)


def _site_ad(state: State, job: Job) -> Ad:
    user = job.origin.user
    facts = {"owner": user, "queue": job.request.queue, "project": job.spec.project}
    return _request_ad(job.request) | facts | {"submitteruserresourcesinuse": float(cores_in_use(state, user))}


def _reads_nodes(expression: Expression) -> bool:
    return not expression.names <= REQUEST_NAMES | USER_NAMES


def site_allows(state: State, job: Job, idle: bool = False) -> bool:
    """Whether APPEND_REQUIREMENTS holds on any node, with the usage of this moment or with none."""
    if not (text := state.catalog.start_requirements):
        return True
    expression, ad = compiled(text), _site_ad(state, job) | ({"submitteruserresourcesinuse": 0.0} if idle else {})
    targets = map(_node_ad, state.nodes.values()) if _reads_nodes(expression) and state.nodes else [{}]
    return any(truth(expression.evaluate(ad, target)) is True for target in targets)


def site_picks_nodes(state: State) -> bool:
    return bool(text := state.catalog.start_requirements) and _reads_nodes(compiled(text))


def matching(state: State, job: Job, nodes: Collection[Node]) -> Collection[Node]:
    """The nodes that meet the job's requirements and the site's, without those that it is kept off."""
    nodes = meeting_own(job.request, nodes)
    if avoid := job.avoid:
        nodes = [node for node in nodes if node.name not in avoid]
    if not site_picks_nodes(state):
        return nodes
    expression, ad = compiled(state.catalog.start_requirements), _site_ad(state, job)
    return [node for node in nodes if truth(expression.evaluate(ad, _node_ad(node))) is True]
