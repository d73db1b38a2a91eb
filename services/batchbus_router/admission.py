"""Admits the jobs of a submit message: all of them, or none."""

import os
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.api import JobRequest, Note, Preview, Submit
from batchbus.feasibility.eligibility import never_runs
from batchbus.feasibility.pending_reasons import in_words
from batchbus.ids import format_id
from batchbus.messages.job_batch import Bundle, Packer
from batchbus.model.job import Blob, Job, Origin, Spec
from batchbus.model.output_paths import INDEX_MARK, members_share_output
from batchbus.model.resources import resource_list
from batchbus.pbs.directives import DEFAULT_PREFIX, Directives, clean_script, read_directives
from batchbus.pbs.job_option_table import LOCAL_FIELDS
from batchbus.pbs.option_values import plain, plain_path
from batchbus.pbs.options import parse_start_time
from batchbus.pbs.submit_host import ORIGIN_VARIABLES, job_variables
from batchbus.refusal import Code, Refused, quoted
from batchbus.site.rules import Facts
from batchbus.state.cluster import State
from batchbus_router.job_options import charged_project, parse_array, resource_texts, spec_fields
from batchbus_router.routing import Ask, Routed, Routing

_MOST_NOTES = 100
_NO_DIRECTIVES = Directives()


class Admitted(Struct):
    spec: Spec
    routed: Routed
    script: bytes | None
    environment: bytes
    notes: list[str]
    fits: bool


def facts_of(routing: Routing, basic: Facts, spec: Spec, environment: bytes) -> Facts:
    """Only what some rule reads is filled in, so that jobs which differ in nothing else share their routing."""
    if not routing.facts_used:
        return basic
    facts = {
        "name": spec.name,
        "project": spec.project,
        "account": spec.account,
        "priority": spec.priority,
        "array_size": len(spec.array.indices()) if spec.array else 0,
        "env": environment,
    }
    return replace(basic, **{name: facts[name] for name in routing.facts_used & facts.keys()})


def check_combination(state: State, owner: str, spec: Spec, routed: Routed) -> None:
    if number := routed.request.reservation:
        if (reservation := state.calendar.live.get(number)) is None:
            raise Refused(Code.UNKNOWN_QUEUE, f"Unknown queue R{number}: there is no such reservation").concerning(
                "queue"
            )
        if owner not in reservation.definition.users:
            raise Refused(Code.NO_ACCESS, f"{owner} may not use reservation R{number}").concerning("queue")
    if spec.array and "min_walltime" in routed.request.resources:
        raise Refused(Code.BAD_VALUE, "an array cannot have min_walltime", "give walltime").concerning("min_walltime")


class Admission:
    def __init__(self, routing: Routing, state: State, origin: Origin, submit: Submit, last_id: int) -> None:
        self._routing = routing
        self._state = state
        self._origin = origin
        self._submit = submit
        self._last_id = last_id
        self._facts = Facts("submit", origin.user, origin.user, origin.vouched_host)
        self._scripts: dict[tuple[str | bytes, str], tuple[bytes, Directives]] = {}
        self._environments: dict[str, bytes] = {}
        self._never: dict[tuple[int, str], tuple[Routed, str]] = {}

    def bundle(self) -> tuple[Bundle, list[Note]]:
        packer = Packer()
        notes: dict[str, int] = {}
        for position, job in enumerate(self._admit_all()):
            packer.add(job.spec, job.routed.request, job.script, job.environment)
            for note in job.notes:
                notes.setdefault(note, position)
        return packer.bundle, [Note(position, note) for note, position in notes.items()][:_MOST_NOTES]

    def preview(self) -> Preview:
        limits.check("a preview", len(self._submit.jobs), 1, "jobs", "use the verb check for more")
        (job,) = self._admit_all()
        routed, resources = job.routed, self._routing.catalog.resources
        totals = resource_list(resources, routed.rounded.totals)
        path, rules = list(routed.path), list(routed.rules)
        return Preview(job.spec.name, path[-1], path, rules, routed.request.asked, totals, job.fits, job.notes)

    def _admit_all(self) -> Iterator[Admitted]:
        jobs = self._submit.jobs
        if not jobs:
            raise Refused(Code.BAD_MESSAGE, "the request has no jobs")
        limits.check("the request", len(jobs), limits.JOBS_PER_REQUEST, "jobs", "send them in several")
        expressions = len({job.requirements for job in jobs} - {None})
        limits.check("the request", expressions, limits.EXPRESSIONS_PER_REQUEST, "different requirements")
        if plain_path(self._origin.workdir) and not os.path.isabs(self._origin.workdir):
            raise Refused(Code.BAD_MESSAGE, f"workdir {quoted(self._origin.workdir)} is not a full path")
        plain(self._origin.host)
        size = 0
        seen: set[int] = set()
        for position, job in enumerate(jobs):
            directives = _NO_DIRECTIVES
            try:
                script, directives = self._read_script(job)
                admitted = self._admit(self._merged(job, directives) if directives.fields else job, script)
            except Refused as refused:
                refused.job = position
                refused.line = refused.line or _line_of(refused.about, job, directives)
                raise
            admitted.notes[:0] = directives.notes
            # A short request can stand for a great deal, as each job with variables has an environment of its own.
            size += 0 if id(admitted.environment) in seen and not job.variables else len(admitted.environment)
            seen.add(id(admitted.environment))
            limits.check("the request's environments", size, 16 * limits.REQUEST_BYTES, fix="send fewer jobs at a time")
            yield admitted

    def _read_script(self, job: JobRequest) -> tuple[bytes | None, Directives]:
        if (job.script is None) + (job.script_base64 is None) + (job.command is None) != 2:
            raise Refused(Code.BAD_MESSAGE, "a job needs either a script or a command, and not both")
        text = job.script if job.script is not None else job.script_base64
        if text is None:
            return None, _NO_DIRECTIVES
        key = text, DEFAULT_PREFIX if job.directive_prefix is None else job.directive_prefix
        if key not in self._scripts:
            script = clean_script(text.encode() if isinstance(text, str) else text)
            self._scripts[key] = script, read_directives(script, key[1])
        return self._scripts[key]

    def _merged(self, job: JobRequest, directives: Directives) -> JobRequest:
        """What the request gives beats the script, resource by resource."""
        fields = {
            field: value
            for field, value in directives.fields.items()
            if field not in LOCAL_FIELDS and getattr(job, field) is None
        }
        if job.variables is None and directives.fields.keys() & {"variables", "export"}:
            exported = self._submit.environment if "export" in directives.fields else {}
            fields["variables"] = exported | job_variables(fields.get("variables", {}), self._submit.environment)
        if "start_after" in fields:
            fields["start_after"] = parse_start_time(fields["start_after"], self._origin.time)
        if "resources" in directives.fields:
            fields["resources"] = directives.fields["resources"] | resource_texts(job)
        try:
            msgspec.convert(fields, JobRequest)
        except msgspec.ValidationError as error:
            raise Refused(Code.BAD_SCRIPT, f"a directive is not usable: {error}") from None
        return replace(job, **fields)

    def _admit(self, job: JobRequest, script: bytes | None) -> Admitted:
        routing, notes = self._routing, list[str]()
        spec = self._spec(job, notes)
        destination = job.queue or ""
        environment = self._environment(destination, job.variables)
        ask = Ask(tuple(resource_texts(job).items()) if job.resources else (), spec.exclusive, spec.requirements)
        routed = routing.route(ask, destination, facts_of(routing, self._facts, spec, environment))
        check_combination(self._state, self._origin.user, spec, routed)
        key = id(routed), spec.project
        if key not in self._never:
            # As in PBS, even a manager sets soft_walltime only with qalter.
            routing.check_may_set(routed.named, self._origin.manager and "soft_walltime" not in routed.named)
            reason = never_runs(self._state, Job(0, self._origin, spec, routed.rounded, None, Blob(b""), 0))
            self._never[key] = routed, in_words(reason, routing.catalog) if reason else ""
        never = self._never[key][1]
        if spec.array and (path := members_share_output(spec)):
            notes.append(f"every member adds to {quoted(path)}: for a file each, put {INDEX_MARK} in its name")
        for dependency in spec.depend:
            if not self._state.dependencies.can_meet(dependency):
                other = format_id(dependency.job, routing.catalog.name)
                notes.append(f"job {other} has ended without meeting {dependency.kind}, so this job will not run")
        return Admitted(spec, routed, script, environment, [*notes, never] if never else notes, not never)

    def _spec(self, job: JobRequest, notes: list[str]) -> Spec:
        fields = spec_fields(job, self._origin.user, self._state, self._last_id, notes)
        if self._routing.catalog.projects:
            fields["project"] = charged_project(fields.get("project", ""), self._origin.user, self._routing.catalog)
        if job.command is not None:
            text = "".join(job.command)
            if not job.command or not job.command[0] or "\0" in text:
                raise Refused(Code.BAD_MESSAGE, "command must be a program and its arguments, with no NUL character")
            limits.check("the command", len(text.encode()) + len(job.command), limits.COMMAND_BYTES)
            fields["command"] = tuple(job.command)
        if job.array is not None:
            fields["array"] = replace(parse_array(job.array, job.max_running), index_suffix=bool(job.index_suffix))
        elif job.max_running is not None:
            raise Refused(Code.BAD_OPTION, "max_run_subjobs is for arrays", "add -J").concerning("max_running")
        if job.directory:
            fields["directory"] = os.path.join(self._origin.workdir, plain_path(job.directory))
        if job.submit_arguments:
            fields.setdefault("remarks", {})["Submit_arguments"] = job.submit_arguments
        return Spec(fields.pop("name", "STDIN"), **fields)

    def _environment(self, destination: str, variables: dict[str, str] | None) -> bytes:
        if not variables and destination in self._environments:
            return self._environments[destination]
        try:
            queue = self._routing.catalog.find_queue(destination).name
        except Refused as refused:
            raise refused.concerning("queue") from None
        given = self._submit.environment
        origin = {name: given[name] for name in ORIGIN_VARIABLES if name in given}
        origin |= {"WORKDIR": self._origin.workdir, "SYSTEM": "Linux", "QUEUE": queue, "HOST": self._origin.host}
        merged = (variables or {}) | {f"PBS_O_{name}": value for name, value in origin.items() if value}
        for name, value in merged.items():
            if not name or "=" in name or "\0" in name or "\0" in value:
                raise Refused(Code.BAD_VALUE, f"{quoted(name)} cannot be put in an environment").concerning("variables")
            if len(value) > limits.VARIABLE_BYTES // 8:
                limits.check(f"the variable {name[:40]}", len(f"{name}={value}".encode()), limits.VARIABLE_BYTES)
        environment = msgspec.json.encode(merged)
        limits.check("the environment", len(environment), limits.ENVIRONMENT_BYTES, fix="pass less with -v or -V")
        if not variables:
            self._environments[destination] = environment
        return environment


def _line_of(about: str, job: JobRequest, directives: Directives) -> int:
    """The directive to blame, unless the request itself gave the value."""
    given = resource_texts(job)
    if not about or about in given or getattr(job, about, None) is not None:
        return 0
    if about in directives.lines:
        return directives.lines[about]
    # A resource with no line of its own came in a chunk.
    forms = (form for form in ("select", "nodes") if form not in given)
    texts = directives.fields.get("resources", {})
    return next((directives.lines[form] for form in forms if about in texts.get(form, "").lower()), 0)
