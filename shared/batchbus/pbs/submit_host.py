"""Adds to a job request what only the submitting host knows: its environment, folders, groups and time zone."""

from __future__ import annotations

import binascii
import os
import re
import time

from batchbus.pbs.directives import DEFAULT_PREFIX, Directives, clean_script, read_directives
from batchbus.pbs.job_option_table import LOCAL_FIELDS
from batchbus.pbs.option_values import without_host
from batchbus.pbs.options import parse_start_time
from batchbus.refusal import Code, Refused, not_utf8, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from batchbus.pbs.options import Fields

# A job sees these of its submitter's variables as PBS_O_HOME and so on.
ORIGIN_VARIABLES = ("HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
_NO_DIRECTIVES = Directives()
# The field, its letter in -k, and the -j that sends it to the other's file.
_STREAMS = (("stdout", "o", "eo"), ("stderr", "e", "oe"))


def job_variables(listed: Mapping[str, str | None], environment: Mapping[str, str]) -> dict[str, str]:
    """The values of a -v list."""
    for name, value in listed.items():
        if value is None and name not in environment:
            fix = f"give it a value, or quote a value that holds a comma: -v \"A='x,{name[:20]}'\""
            raise Refused(Code.BAD_SCRIPT, f"-v: {quoted(name)} is not set", fix).concerning("variables")
    return {name: environment[name] if value is None else value for name, value in listed.items()}


def _is_text(value: str) -> bool:
    return value.isascii() or not re.search("[\ud800-\udfff]", value)


class Submitter:
    """This process, as the place that jobs are submitted from."""

    def __init__(self, workdir: str | None = None) -> None:
        try:
            self.workdir = os.path.abspath(workdir or _current_folder())
        except FileNotFoundError:
            raise Refused(Code.BAD_VALUE, "the current folder no longer exists", "cd to one that does") from None
        if not _is_text(self.workdir):
            raise not_utf8("the folder", self.workdir, "rename it, or cd to it through a link with a plain name")
        self.notes: list[str] = []
        self._writable: set[str] = set()
        self._directives: dict[tuple[str | bytes, str], Directives] = {}

    def context(self) -> Fields:
        """The fields of a submit message that its jobs share."""
        environment = {name: os.environ[name] for name in ORIGIN_VARIABLES if _is_text(os.environ.get(name, "\ud800"))}
        return {"workdir": self.workdir, "host": os.uname().nodename, "environment": environment}

    def prepare(self, given: Fields, script_name: str = "") -> tuple[Fields, Fields]:
        """The job to send, and every option in force, whether it was given or is a directive.

        `given` holds the fields of a job request, with any script_base64 as plain bytes.
        """
        job = {field: value for field, value in given.items() if field not in LOCAL_FIELDS}
        directives = _NO_DIRECTIVES
        if (script := job.get("script", job.get("script_base64"))) is not None:
            if "PBS_DPREFIX" in os.environ:
                job.setdefault("directive_prefix", os.environ["PBS_DPREFIX"])
            key = script, job.get("directive_prefix", DEFAULT_PREFIX)
            if key not in self._directives:
                clean = clean_script(script.encode() if isinstance(script, str) else script)
                self._directives[key] = read_directives(clean, key[1])
            directives = self._directives[key]
        if "script_base64" in job:
            job["script_base64"] = binascii.b2a_base64(job["script_base64"], newline=False).decode()
        options = directives.fields | given
        if script_name and "name" not in options:
            job["name"] = os.path.basename(script_name)
        try:
            self._resolve(options, job)
            for field, letter, joined in _STREAMS:
                at_home = letter in options.get("keep", "") and "d" not in options["keep"]
                if not options.get(field) and options.get("join") != joined and not at_home:
                    self._check_folder(job.get("directory", self.workdir), field)
        except Refused as refused:
            refused.line = 0 if refused.about in given else directives.lines.get(refused.about, 0)
            raise
        return job, options

    def resolved(self, changes: Fields) -> Fields:
        """Changes to a job, with their paths and times read as on this host."""
        resolved = dict(changes)
        self._resolve(changes, resolved)
        return resolved

    def _resolve(self, options: Fields, job: Fields) -> None:
        if "variables" in options or "export" in options:
            exported = self._exported() if "export" in options else {}
            job["variables"] = exported | job_variables(options.get("variables", {}), os.environ)
        if isinstance(options.get("start_after"), str):
            job["start_after"] = parse_start_time(options["start_after"], time.time())
        if "directory" in options:
            job["directory"] = self._path(options["directory"], self.workdir)
            if not os.path.isdir(job["directory"]):
                cause = f"-d: the folder {job['directory']} does not exist"
                raise Refused(Code.BAD_VALUE, cause).concerning("directory")
        if "group" in options:
            _check_group(options["group"])
        for field, _, joined in _STREAMS:
            if options.get(field) and options.get("join") != joined:
                job[field] = self._output(options[field], job.get("directory", self.workdir), field)

    def _exported(self) -> dict[str, str]:
        binary = [name for name, value in os.environ.items() if not _is_text(name + value)]
        self.notes += [f"-V: {name} is not passed on, as its value is not UTF-8" for name in binary]
        exported = {name: value for name, value in os.environ.items() if name not in binary}
        # Inside a job, this is what that job was given, and the new one must get its own.
        if "PBS_JOBID" in exported and exported.get("OMP_NUM_THREADS") == exported.get("NCPUS"):
            exported.pop("OMP_NUM_THREADS", None)
        return exported

    def _path(self, text: str, folder: str) -> str:
        if "$" in text:
            # The job's own variables, such as $PBS_JOBID, are filled in when it starts.
            known = {name: value for name, value in os.environ.items() if not name.startswith("PBS_")}
            known["PBS_O_WORKDIR"] = self.workdir
            text = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda match: known.get(match[1] or match[2], match[0]), text)
        return os.path.join(
            folder, os.path.expanduser(without_host(text, os.uname().nodename) if ":" in text else text)
        )

    def _output(self, text: str, folder: str, field: str) -> str:
        try:
            path = self._path(text, folder)
        except Refused as refused:
            raise refused.concerning(field) from None
        if path == os.devnull:
            return path
        if os.path.isdir(path):
            path = os.path.join(path, "")
        elif os.access(path, os.W_OK):
            return path
        parent = os.path.dirname(path)
        if "$PBS_" not in parent and "${PBS_" not in parent and "^array_index^" not in parent:
            self._check_folder(parent, field)
        return path

    def _check_folder(self, folder: str, field: str) -> None:
        if folder in self._writable:
            return
        if not os.path.isdir(folder):
            cause, fix = f"the folder {folder} for the job's {field} does not exist", "create it first"
            raise Refused(Code.BAD_VALUE, cause, fix).concerning(field)
        if not os.access(folder, os.W_OK):
            cause, fix = f"the job's {field} cannot be written in {folder}", "name another place with -o and -e"
            raise Refused(Code.BAD_VALUE, cause, fix).concerning(field)
        self._writable.add(folder)


def _current_folder() -> str:
    """As the user's shell names it: the path through a symbolic link is the one that other nodes share."""
    real, named = os.getcwd(), os.environ.get("PWD", "")
    return named if named.startswith("/") and os.path.realpath(named) == real else real


def _check_group(name: str) -> None:
    import grp

    name = name.partition("@")[0]
    try:
        gid = grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise Refused(Code.BAD_GROUP, f"there is no group {quoted(name)}").concerning("group") from None
    if gid not in (os.getgid(), *os.getgroups()) and os.getuid() != 0:
        raise Refused(Code.BAD_GROUP, f"you are not in the group {quoted(name)}").concerning("group")
