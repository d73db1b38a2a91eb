"""Checks a job's options other than its resources, and gives them as fields of its Spec."""

import re
from typing import Any, get_args

from batchbus import limits
from batchbus.api import Options, StageRequest
from batchbus.feasibility.matchmaking import NODE_NAMES, REQUEST_NAMES
from batchbus.ids import format_id, parse_id, parse_indices
from batchbus.model.catalog import Catalog
from batchbus.model.index_set import Effort, IndexSet
from batchbus.model.job import ArraySpec, Dependency, DependencyKind
from batchbus.pbs.job_option_table import JOB_OPTIONS
from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus.site.rules import checked_expression
from batchbus.state.cluster import State

_KINDS: tuple[DependencyKind, ...] = get_args(DependencyKind)
_ARRAY_WORK = 500
_CHECKS = {option.field: option.check for option in JOB_OPTIONS if option.check}
_REMARKS = [option for option in JOB_OPTIONS if option.remark]


def spec_fields(options: Options, owner: str, state: State, last_id: int, notes: list[str]) -> dict[str, Any]:
    """The fields that `options` gives. `last_id` is the highest job number that a dependency may name."""
    fields: dict[str, Any] = {}
    field = ""
    try:
        for field, check in _CHECKS.items():
            # An alter lacks the fields that only a submit can give.
            if (value := getattr(options, field, None)) is not None:
                fields[field] = check(value)
        field = "requirements"
        if fields.get(field):
            known = NODE_NAMES | REQUEST_NAMES | {n for n, r in state.catalog.resources.items() if r.scope == "chunk"}
            checked_expression(field, fields[field], known, "attribute of nodes", Code.BAD_VALUE)
        field = "depend"
        if options.depend is not None:
            fields[field] = parse_depend(options.depend, state, last_id)
        field = "run_as"
        if options.run_as and any(entry.partition("@")[0] != owner for entry in options.run_as.split(",")):
            raise Refused(Code.NOT_ALLOWED, f"a job of {owner} cannot run as {quoted(options.run_as)}")
    except Refused as refused:
        raise refused.concerning(field) from None
    for option in _REMARKS:
        value = getattr(options, option.field, None)
        if value is not None:
            fields.setdefault("remarks", {})[option.attribute] = value
            # "n" asks for no mail, or no checkpoint, which is what the job gets.
            if value != "n":
                notes.append(option.remark)
    return fields


def parse_depend(text: str, state: State, last_id: int) -> tuple[Dependency, ...]:
    limits.check("depend", text.count(":"), limits.DEPENDENCIES, "jobs", "depend on an array instead")
    server = state.catalog.name
    found: dict[Dependency, None] = {}
    for part in text.split(",") if text else ():
        word, *ids = part.strip().split(":")
        kind = next((kind for kind in _KINDS if kind == word.lower().removesuffix("array")), None)
        if kind is None:
            fix = did_you_mean(word, _KINDS) if word.startswith("a") else ""
            raise Refused(Code.BAD_OPTION, f"there is no dependency {quoted(word)}", fix or f"use {', '.join(_KINDS)}")
        if not ids or not all(ids):
            raise Refused(Code.BAD_OPTION, f"{quoted(part)} lacks a job id", f"write it like {kind}:17")
        for job_id in ids:
            number, members = parse_id(job_id, server)
            if members is not None:
                fix = f"depend on the whole array, {format_id(number, server, array=True)}"
                raise Refused(Code.BAD_OPTION, f"a job cannot depend on the array member {job_id}", fix)
            if not 0 < number <= last_id or state.dependencies.skipped(number):
                raise Refused(Code.UNKNOWN_JOB, f"Unknown Job Id {format_id(number, server)} in depend")
            found[Dependency(kind, number)] = None
    return tuple(found)


def parse_array(text: str, max_running: int | None) -> ArraySpec:
    ranges, percent, limit = text.partition("%")
    try:
        if percent and not re.fullmatch(r"[0-9]{1,9}", limit):
            raise Refused(Code.BAD_OPTION, f"{quoted('%' + limit)} is not a number of members to run at once")
        named = parse_indices(ranges)
        # Every service will do this again, and one request can have many arrays.
        IndexSet.union(named, Effort(_ARRAY_WORK + limits.RANGE_WORK_EACH * len(named)))
        parts = [(part.start, part.stop, part.step) for part in named]
        return ArraySpec(parts, check_max_running(int(limit) if percent and max_running is None else max_running))
    except Refused as refused:
        raise refused.concerning("array") from None


def check_max_running(limit: int | None) -> int:
    if limit is not None and not 0 < limit <= limits.LARGEST_NUMBER:
        raise Refused(Code.BAD_OPTION, f"an array cannot run at most {limit} members at once", "use 1 or more")
    return limit or 0


def charged_project(project: str, owner: str, catalog: Catalog) -> str:
    """Saying nothing does not dodge a project's quota: the job goes to the first project that names its owner."""
    if not catalog.projects:
        return project
    if not project:
        return next((name for name, users in catalog.projects.items() if users and owner in users), "")
    if not catalog.may_charge(owner, project):
        allowed = [name for name in catalog.projects if catalog.may_charge(owner, name)]
        fix = f"use one of {', '.join(allowed[:20])}" if allowed else "leave out -P"
        raise Refused(Code.NO_ACCESS, f"{owner} may not charge project {quoted(project)}", fix).concerning("project")
    return project


def resource_texts(options: Options | StageRequest) -> dict[str, str]:
    return {name.strip().lower(): str(value).strip() for name, value in (options.resources or {}).items()}
