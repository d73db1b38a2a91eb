"""Checks a site file, and turns it into a catalog."""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.classad import compile_expression
from batchbus.ids import reservation_in
from batchbus.model.catalog import Allocation, Catalog, NodeScripts, Queue, Quota, ReservationRules, Rule
from batchbus.model.resources import BUILT_IN, TYPES, Resource, find
from batchbus.refusal import did_you_mean, has_control, quoted
from batchbus.site.condor import start_requirements
from batchbus.site.request_builder import build
from batchbus.site.rules import FACT_NAMES, CompiledRule
from batchbus.site.site_file import (
    AllocationEntry,
    Amounts,
    NodesEntry,
    ProjectEntry,
    QueueEntry,
    QuotaEntry,
    ReservationsEntry,
    ResourceEntry,
    Table,
    bad,
    parse_site,
    read,
    within,
)
from batchbus.units import Value, parse_duration

_JOBS = Resource("jobs", "long", consumable=True)


def compile_site(source: str, condor_config: str | None = None) -> Catalog:
    """`condor_config` is the text of the file that the site file names."""
    site = parse_site(source)
    if (site.condor_config is None) != (condor_config is None):
        raise bad("the text of condor_config must be sent when the site file names one, and only then")
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,62}", site.name, re.ASCII):
        raise bad(f"name {quoted(site.name)} cannot end a job id", "use letters, digits, - and ., from a letter")
    resources = dict(BUILT_IN)
    for name, table in site.resources.items():
        with within(f"resources.{name}"):
            resources[name.lower()] = _resource(name.lower(), read(table, ResourceEntry), resources)
    with within("allocation"):
        allocation = _allocation(read(site.allocation, AllocationEntry), resources, Allocation())
    queues = _queues(site.queues or {"workq": {}}, resources, allocation)
    catalog = Catalog(0, site.name, "", site.managers, resources, queues, allocation=allocation, source=source)
    with within("default_queue"):
        default = catalog.find_queue(site.default_queue or ("workq" if "workq" in queues else next(iter(queues))))
    for queue in queues.values():
        with within(f"queues.{queue.name}"):
            build({}, queue, catalog)
    for name, table in site.projects.items():
        with within(f"projects.{name}"):
            catalog.projects[name] = read(table, ProjectEntry).users
    if condor_config is not None:
        with within(str(site.condor_config)):
            requirements = start_requirements(condor_config, resources).text
        catalog = replace(catalog, start_requirements=requirements, condor_config=condor_config)
    with within("reservations"):
        catalog = replace(catalog, reservations=_reservations(read(site.reservations, ReservationsEntry), catalog))
    with within("nodes"):
        nodes = read(site.nodes, NodesEntry)
        catalog = replace(catalog, scripts=_scripts(nodes), root_jobs=site.root_jobs, **_times(nodes, "requeue_after"))
    rules, quotas = list(_rules(site.rules, catalog)), list(_quotas(site.quotas, catalog))
    return replace(
        catalog, default_queue=default.name, rules=rules, quotas=quotas, policy=site.policy, **_times(site, "history")
    )


def _resource(name: str, entry: ResourceEntry, known: Mapping[str, Resource]) -> Resource:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", name):
        raise bad("a resource's name is letters, digits, _ and -, from a letter")
    if name in FACT_NAMES:
        raise bad("rules or quotas use this name for something else", "choose another")
    if entry.consumable and not TYPES[entry.type].stock:
        raise bad(f"only a {' or a '.join(kind for kind in TYPES if TYPES[kind].stock)} can be consumable")
    pooled = entry.consumable and entry.scope == "job"
    if pooled != (entry.available is not None):
        raise bad("available is the site's total of a job-wide consumable, which needs it", "nodes declare their own")
    resource = Resource(name, entry.type, entry.scope, entry.settable_by, entry.consumable, entry.consumable)
    # A site that comes from PBS has had to define ngpus itself.
    if name in known and (name not in BUILT_IN or (known[name].type, known[name].scope) != (entry.type, entry.scope)):
        raise bad(f"{name} is already defined, as a {known[name].type} of a {known[name].scope}")
    if name in known:
        return replace(known[name], settable_by=entry.settable_by)
    return replace(resource, available=resource.parse(str(entry.available))) if pooled else resource


def _values(where: str, amounts: Amounts, resources: Mapping[str, Resource], needs: str = "") -> dict[str, Any]:
    """`needs` holds what each resource must be: chunk, consumable, total."""
    values: dict[str, Value] = {}
    with within(where):
        for name, amount in amounts.items():
            resource = find(resources, name)
            total = TYPES[resource.type].amount and (resource.scope == "job" or resource.summed)
            for need, met, words in (
                ("chunk", resource.scope == "chunk", "a resource of chunks"),
                ("consumable", resource.consumable, "consumable"),
                ("total", total, "an amount that a job has a total of"),
            ):
                if need in needs and not met:
                    raise bad(f"{resource.name} is not {words}")
            values[resource.name] = resource.parse(
                ",".join(map(str, amount)) if isinstance(amount, list) else str(amount)
            )
    return values


def _check_order(low: Mapping[str, Any], high: Mapping[str, Any], words: str) -> None:
    for name in low.keys() & high.keys():
        if low[name] > high[name]:
            raise bad(f"for {name}, {words}")


def _queues(tables: dict[str, Table], resources: Mapping[str, Resource], allocation: Allocation) -> dict[str, Queue]:
    queues = {}
    for name, table in tables.items():
        with within(f"queues.{name}"):
            if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", name, re.ASCII):
                raise bad("a queue's name is letters, digits, _, - and ., from a letter")
            if reservation_in(name.partition(".")[0]):
                raise bad("names like R12 are those of reservations' queues")
            entry = read(table, QueueEntry)
            with within("allocation"):
                own = entry.allocation and _allocation(read(entry.allocation, AllocationEntry), resources, allocation)
            for target in entry.route_to:
                if target not in tables:
                    raise bad(f"route_to: there is no queue {quoted(target)}", did_you_mean(target, tables))
            if entry.route_to and (entry.default or entry.default_chunk or not entry.started):
                raise bad("a routing queue holds no job", "put default, default_chunk and started on its targets")
            queue = queues[name] = Queue(
                name,
                _values("default", entry.default, resources),
                _values("default_chunk", entry.default_chunk, resources, "chunk"),
                _values("min", entry.min, resources, "total"),
                _values("max", entry.max, resources, "total"),
                entry.route_to,
                entry.users,
                entry.enabled,
                entry.started,
                own or None,
                entry.reservable,
            )
            _check_order(queue.min, queue.max, "min is above max")
            _check_order(queue.default, queue.max, "default is above max")
            _check_order(queue.min, queue.default, "default is below min")
    try:
        TopologicalSorter({name: queue.route_to for name, queue in queues.items()}).prepare()
    except CycleError as error:
        raise bad(f"queues route in a loop: {' > '.join(reversed(error.args[1]))}") from None
    return queues


def _allocation(entry: AllocationEntry, resources: Mapping[str, Resource], inherited: Allocation) -> Allocation:
    minimum, increment, maximum = (
        getattr(inherited, key) | _values(key, getattr(entry, key), resources, "chunk consumable")
        for key in ("minimum", "increment", "maximum")
    )
    _check_order(minimum, maximum, "minimum is above maximum")
    return Allocation(entry.calculator or inherited.calculator, minimum, increment, maximum)


def _times(entry: Struct, *keys: str) -> dict[str, Any]:
    times = {}
    for key in keys:
        with within(key):
            if (value := getattr(entry, key)) is not None:
                times[key] = parse_duration(str(value))
            if times.get(key) == 0 and key != "grace":
                raise bad("it cannot be zero")
    return times


def _scripts(entry: NodesEntry) -> NodeScripts:
    paths = {key: getattr(entry, key) for key in ("prologue", "epilogue", "health_check")}
    for key, path in paths.items():
        if path and not (path.startswith("/") and not has_control(path) and len(path) <= limits.TEXT_BYTES):
            raise bad(f"{key}: {quoted(path)} is not a full path", "name a program that every node has")
    return NodeScripts(**paths, **_times(entry, "health_interval", "timeout"))


def _reservations(entry: ReservationsEntry, catalog: Catalog) -> ReservationRules:
    times = _times(entry, "step", "window", "grace", "ahead")
    if entry.move_to and (entry.move_to not in catalog.queues or not catalog.runs_jobs(entry.move_to)):
        raise bad(
            f"move_to: {quoted(entry.move_to)} is not a queue that runs jobs",
            did_you_mean(entry.move_to, catalog.queues),
        )
    return ReservationRules(entry.users, instant=entry.instant, average=entry.average, move_to=entry.move_to, **times)


def _named(kind: str, tables: list[Table]) -> Iterator[tuple[str, Table]]:
    names: list[object] = []
    for number, table in enumerate(tables, 1):
        where = f"{kind} {quoted(table['name']) if 'name' in table else number}"
        if "name" in table and table["name"] in names:
            raise bad(f"{where} is defined twice")
        names.append(table.get("name"))
        yield where, table


def _rules(tables: list[Table], catalog: Catalog) -> Iterator[Rule]:
    for where, table in _named("rule", tables):
        with within(where):
            for key in ("set", "set_chunk", "default_chunk"):
                # A bare number or boolean is an expression too.
                for name, value in table[key].items() if isinstance(table.get(key), dict) else ():
                    table[key][name] = str(value) if isinstance(value, int | float) else value
            rule = read(table, Rule)
            if replace(rule, on=[], when="") == Rule(rule.name, [], ""):
                raise bad("it does nothing", "give it refuse, route, set, set_chunk, default_chunk or place")
            CompiledRule(rule, catalog)
            if rule.route and isinstance(target := compile_expression(rule.route).evaluate({}), str):
                catalog.find_queue(target)
        yield rule


def _quotas(tables: list[Table], catalog: Catalog) -> Iterator[Quota]:
    for where, table in _named("quota", tables):
        with within(where):
            entry = read(table, QuotaEntry)
            running = _values("running", entry.running, catalog.resources | {"jobs": _JOBS}, "consumable")
            queues = entry.queues and [catalog.find_queue(name).name for name in entry.queues]
            if not running and entry.waiting is None:
                raise bad("it limits nothing", "give it running or waiting")
            if entry.waiting is not None and (entry.per != "user" or entry.projects or entry.queues):
                raise bad(
                    "waiting caps all of one user's jobs", "give it a quota of its own, with no projects or queues"
                )
            if entry.per == "project" and not catalog.projects:
                raise bad("a user could dodge it by naming a new project", "list the projects: [projects.NAME]")
            for name in set(entry.projects or ()) - catalog.projects.keys():
                raise bad(f"there is no project {quoted(name)}", f"say who may charge it under [projects.{name}]")
        yield Quota(entry.name, entry.per, running, entry.users, entry.projects, queues, entry.waiting)
