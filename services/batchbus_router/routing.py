"""Finds the queue that takes a job, and what the job's request is there."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.ids import reservation_in
from batchbus.model.catalog import Catalog, Queue
from batchbus.model.normalise import above_maximum, normalise_request
from batchbus.model.request import Request
from batchbus.refusal import Code, Refused
from batchbus.site.request_builder import RequestBuilder, build, check_walltimes
from batchbus.site.rules import CompiledRule, Facts
from batchbus.units import format_duration

_QUEUE_SAYS_NO = (Code.OVER_LIMIT, Code.QUEUE_DISABLED, Code.NO_ACCESS, Code.RULE)
_MOST_QUEUES_TRIED = 1000
# Of the resources that PBS keeps from users, these are not a manager's to set either.
_DERIVED = frozenset(
    ("nodect", "nchunk", "cpupercent", "energy", "start_time", "exec_vnode", "nodemask", "pe_mask", "partition")
)


class Ask(Struct, frozen=True):
    """All that a request is made from, besides its queue and the site's rules."""

    resources: tuple[tuple[str, str], ...]
    exclusive: bool = False
    requirements: str = ""


class Routed(Struct, frozen=True):
    request: Request
    rounded: Request  # As the planner will make it.
    path: tuple[str, ...]
    rules: tuple[str, ...]
    named: set[str]


class Routing:
    """Belongs to one version of the catalog. Jobs that rules cannot tell apart are routed once."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._rules = [CompiledRule(rule, catalog) for rule in catalog.rules]
        self.facts_used = frozenset(name for rule in self._rules for name in rule.names)
        self.route = lru_cache(1024)(self._route)

    def check_may_set(self, names: Iterable[str], manager: bool) -> None:
        for name in names:
            resource = self.catalog.resources.get(name)
            if resource and resource.settable_by != "users":
                if resource.settable_by == "managers" and manager and name not in _DERIVED:
                    continue
                who = "batchbus" if name in _DERIVED else f"the site's {resource.settable_by}"
                raise Refused(Code.READ_ONLY, f"{name} is set by {who}", "leave it out").concerning(name)

    def gang(self, asked: dict[str, str], queue: str, manager: bool) -> Request:
        """One gang of a reservation. Rules, defaults and bounds are for jobs: only the queue's allocation counts."""
        limits.check("the resource list", sum(len(name + text) for name, text in asked.items()), limits.RESOURCE_BYTES)
        draft = build(asked, Queue(queue), self.catalog)
        self.check_may_set(draft.named, manager)
        return self._checked(draft, Queue(queue), Ask(tuple(asked.items())))[0]

    def _route(self, ask: Ask, destination: str, facts: Facts) -> Routed:
        limits.check("the resource list", sum(len(name + text) for name, text in ask.resources), limits.RESOURCE_BYTES)
        return self._enter(self.catalog.find_queue(destination), ask, facts, (), [])

    def _enter(self, queue: Queue, ask: Ask, facts: Facts, path: tuple[str, ...], tried: list[str]) -> Routed:
        tried.append(queue.name)
        if queue.name in path or len(tried) > _MOST_QUEUES_TRIED:
            raise Refused(Code.RULE, f"the site routes this job in a circle: {' > '.join((*path, queue.name))}")
        path = (*path, queue.name)
        # An alter keeps a job in the queue that it is already in.
        if facts.event != "alter" or len(path) > 1:
            _check_entry(queue, facts.owner)
        draft = build(dict(ask.resources), queue, self.catalog)
        draft.extend_place({"sharing": "excl"} if ask.exclusive and not draft.place.exclusive else {})
        fired: list[str] = []
        settled = False  # The first rule that names a queue decides it.
        for rule in () if queue.route_to else self._rules:
            did_fire, target = rule.run(draft, queue, facts)
            fired += [rule.rule.name] * did_fire
            if (
                target
                and not settled
                and not reservation_in(queue.name)
                and (other := self.catalog.find_queue(target)) is not queue
            ):
                routed = self._enter(other, ask, facts, path, tried)
                return replace(routed, rules=tuple(dict.fromkeys((rule.rule.name, *routed.rules))))
            settled = settled or bool(target)
        request, rounded = self._checked(draft, queue, ask)
        if not queue.route_to:
            return Routed(request, rounded, path, tuple(fired), draft.named)
        reasons = []
        for name in queue.route_to:
            try:
                return self._enter(self.catalog.queues[name], ask, facts, path, tried)
            except Refused as refused:
                if refused.code not in _QUEUE_SAYS_NO or len(queue.route_to) == 1:
                    raise
                reasons.append(f"{name}: {refused.cause}"[:300])
        raise Refused(Code.OVER_LIMIT, f"no queue that {queue.name} routes to takes this job ({'; '.join(reasons)})")

    def _checked(self, draft: RequestBuilder, queue: Queue, ask: Ask) -> tuple[Request, Request]:
        resources, allocation = self.catalog.resources, self.catalog.allocation_for(queue.name)
        check_walltimes(draft.resources)
        _cap_shrinking(draft, queue)
        request = replace(draft.request(queue.name, dict(ask.resources), resources), requirements=ask.requirements)
        for chunk in request.chunks:
            if name := above_maximum(chunk.needs, allocation):
                need, most = (resources[name].format(value) for value in (chunk.needs[name], allocation.maximum[name]))
                cause = f"a chunk asks for {name}={need}, and the most for one chunk is {most}"
                raise Refused(Code.OVER_LIMIT, cause, "ask for less, or for more chunks").concerning(name)
        limits.check("the job", request.processes, limits.MPI_PROCESSES, "MPI processes")
        rounded = normalise_request(request, allocation)
        for name, total in rounded.totals.items():
            if isinstance(total, int) and total > limits.LARGEST_NUMBER:
                raise Refused(Code.BAD_VALUE, f"the job's total {name} is too large").concerning(name)
        if passed := queue.bound_passed(rounded.totals, resources):
            name, above = passed
            total, bound = rounded.totals.get(name, 0), (queue.max if above else queue.min)[name]
            shown = resources[name].format(total) + " once rounded up" * (total != request.totals.get(name, 0))
            limit = f"{'most' if above else 'least'} {resources[name].format(bound)}"
            cause = f"{name}={shown}, and queue {queue.name} takes at {limit}"
            raise Refused(Code.OVER_LIMIT, cause, "change it, or choose another queue").concerning(name)
        return request, rounded


def _check_entry(queue: Queue, user: str) -> None:
    if not queue.enabled:
        raise Refused(Code.QUEUE_DISABLED, f"queue {queue.name} is not taking jobs").concerning("queue")
    if not queue.admits(user):
        raise Refused(Code.NO_ACCESS, f"{user} may not use queue {queue.name}").concerning("queue")


def _cap_shrinking(draft: RequestBuilder, queue: Queue) -> None:
    """A job that can shrink to fit shrinks to its queue's longest walltime."""
    least, most = draft.resources.get("min_walltime"), queue.max.get("walltime")
    if isinstance(least, int) and isinstance(most, int) and "walltime" not in draft.resources:
        if least > most:
            cause = (
                f"min_walltime={format_duration(least)}, and queue {queue.name} takes at most {format_duration(most)}"
            )
            raise Refused(Code.OVER_LIMIT, cause).concerning("min_walltime")
        asked = draft.resources.get("max_walltime")
        draft.resources["max_walltime"] = min(asked, most) if isinstance(asked, int) else most
