"""Admits an alter or a move: afresh, from what the job asked for with the changes laid over it."""

from msgspec.structs import replace

from batchbus.api import Options
from batchbus.messages import events
from batchbus.model.job import Job, Origin
from batchbus.model.request import Request
from batchbus.pbs.job_option_table import WHILE_RUNNING
from batchbus.refusal import Code, Refused
from batchbus.site.rules import Facts
from batchbus.state.cluster import State
from batchbus_router.admission import check_combination, facts_of
from batchbus_router.job_options import charged_project, check_max_running, resource_texts, spec_fields
from batchbus_router.routing import Ask, Routing


def admit_change(
    routing: Routing, state: State, origin: Origin, job: Job, changes: Options, notes: list[str]
) -> events.Alter:
    catalog = routing.catalog
    moves = changes.queue is not None
    if moves and job.run:
        raise Refused(Code.WRONG_STATE, f"Request invalid for state of job {job.name_on(catalog.name)}: it is running")
    # A job may depend only on earlier ones, so dependencies never form a circle.
    fields = spec_fields(changes, job.origin.user, state, state.last_id, notes)
    if any(dependency.job >= job.id for dependency in fields.get("depend", ())):
        raise Refused(Code.BAD_OPTION, "a job can depend only on jobs that were submitted before it")
    if "project" in fields:
        fields["project"] = charged_project(fields["project"], job.origin.user, catalog)
    if "remarks" in fields:
        fields["remarks"] = (job.spec.remarks or {}) | fields["remarks"]
    if changes.max_running is not None:
        if job.spec.array is None:
            raise Refused(Code.BAD_OPTION, "max_run_subjobs is for arrays")
        fields["array"] = replace(job.spec.array, max_running=check_max_running(changes.max_running))
    spec = replace(job.spec, **fields)

    changed, asked = resource_texts(changes), job.request.asked
    if "select" in changed:
        # A new select replaces the chunks, however they were asked for before.
        in_chunks = {"nodes", "procs", *(name for name, item in catalog.resources.items() if item.scope == "chunk")}
        asked = {name: text for name, text in asked.items() if name not in in_chunks}
    basic = Facts("move" if moves else "alter", job.origin.user, origin.user, job.origin.vouched_host)
    facts = facts_of(routing, basic, spec, job.environment.data)
    destination = job.request.queue if changes.queue is None else changes.queue
    ask = Ask(tuple((asked | changed).items()), spec.exclusive, spec.requirements)
    routed = routing.route(ask, destination, facts)
    newly_named = routed.named - asked.keys() if changed.keys() & {"select", "nodes"} else set()
    routing.check_may_set(changed.keys() | newly_named, origin.manager)
    check_combination(state, job.origin.user, spec, routed)
    request = routed.request
    if job.run:
        fixed = [name for name in changed if name not in catalog.resources or not catalog.resources[name].alterable]
        if fixed := fixed or sorted(fields.keys() - WHILE_RUNNING):
            raise Refused(Code.RUNNING, f"Cannot modify attribute while job running: {fixed[0]}")
        request = _with_new_limits(job.request, job.run.walltime, request, changed, origin.manager)
    return events.Alter(origin, job.id, job.revision, spec, request, catalog.version)


def _with_new_limits(old: Request, given: int | None, new: Request, changed: dict[str, str], manager: bool) -> Request:
    """A running job keeps all that it holds."""
    resources = dict(old.resources)
    for name in changed:
        before, after = resources.pop(name, None), new.resources.get(name)
        if name in ("walltime", "max_walltime"):
            before = given
        if not manager and isinstance(before, int) and not (isinstance(after, int) and after <= before):
            raise Refused(Code.NOT_ALLOWED, f"Unauthorized Request: only a manager can raise a running job's {name}")
        if after is not None:
            resources[name] = after
    return replace(old, resources=resources, asked=new.asked)
