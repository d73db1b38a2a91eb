"""Every job option, as one row. qsub, directives, qalter, the router, the aggregator and qstat all go by this.

qsub imports it, so it has no typed structs. A test says which of those lack a row's field.
"""

from __future__ import annotations

import time

from batchbus.pbs.option_values import (
    check_group,
    check_name,
    check_path,
    check_priority,
    check_shell,
    check_start_time,
    letters,
    matching,
    plain,
    read_exclusive,
    read_resources,
    read_text,
    read_umask,
    read_variables,
    show_umask,
)
from batchbus.units import parse_boolean, parse_integer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal


class Flag:
    """One way to write an option, such as `-N` or `-W umask`.

    value    What the help calls its value. A flag with none takes none, and sets its field to true.
    read     Turns its text into the field's value.
    implies  Another field, which it sets to true.
    listed   Whether the help has it.
    """

    def __init__(
        self,
        word: str,
        value: str = "",
        read: Callable[[str], object] = read_text,
        *,
        implies: str = "",
        listed: bool = True,
    ) -> None:
        self.word = word
        self.letter = word[1]
        self.read = read if value else None
        self.implies = implies
        self.listed = listed
        self.usage = f"{word}={value}" if self.letter == "W" else f"{word} {value}".rstrip()


class JobOption:
    """`field` is its name in a request, in the job's Spec and in the job's detail.

    check      The router stores what this makes of the value in the Spec. Without one, the option has code of its own.
    alter      When it can be changed after the submit: never, only while the job is waiting, or always.
    detail     The aggregator copies it from the Spec to the job's detail.
    attribute  qstat's name for it. It prints what `show` makes of the value, or `unset` if there is none.
    remark     It is kept for qstat and has no other effect, and a user who sets it is told this.
    local      The submitting command acts on it, and does not send it.
    exact      It would be another value with a stand-in for any byte, so a directive that sets it must be UTF-8.
    """

    def __init__(
        self,
        field: str,
        *flags: Flag,
        check: Callable[[Any], object] | None = None,
        alter: Literal["never", "waiting", "always"] = "never",
        detail: bool = False,
        attribute: str = "",
        show: Callable[[Any], object] | None = None,
        unset: str = "",
        remark: str = "",
        local: bool = False,
        exact: bool = False,
    ) -> None:
        self.field = field
        self.flags = flags
        self.check = check
        self.alter = alter
        self.detail = detail
        self.attribute = attribute
        self.show = show
        self.unset = unset
        self.remark = remark
        self.local = local
        self.exact = exact


# Of several bad values, the router refuses the first in this order.
JOB_OPTIONS = (
    JobOption("name", Flag("-N", "name"), check=check_name, alter="always"),
    JobOption("stdout", Flag("-o", "path"), check=check_path, alter="waiting", exact=True),
    JobOption("stderr", Flag("-e", "path"), check=check_path, alter="waiting", exact=True),
    JobOption("join", Flag("-j", "oe|eo|n", matching("oe|eo|n", "oe, eo or n")),
              check=str, alter="waiting", detail=True, attribute="Join_Path"),
    JobOption("keep", Flag("-k", "keep", matching("n|[oed]{1,3}", "n, or any of o, e and d")),
              check=letters("oedn"), alter="waiting", detail=True, attribute="Keep_Files"),
    JobOption("remove", Flag("-R", "oe", matching("o|e|oe|eo", "o, e or oe")),
              check=letters("oe"), alter="waiting", detail=True, attribute="Remove_Files"),
    JobOption("shell", Flag("-S", "shell"),
              check=check_shell, alter="waiting", detail=True, attribute="Shell_Path_List", exact=True),
    JobOption("umask", Flag("-W umask", "mask", read_umask),
              check=int, alter="waiting", detail=True, attribute="umask", show=show_umask),
    JobOption("group", Flag("-W group_list", "group"),
              check=check_group, alter="waiting", detail=True, attribute="group_list"),
    JobOption("account", Flag("-A", "account"), check=plain, alter="always", detail=True, attribute="Account_Name"),
    JobOption("project", Flag("-P", "project"),
              check=plain, alter="waiting", detail=True, attribute="project", unset="_pbs_project_default"),
    JobOption("priority", Flag("-p", "priority", parse_integer),
              check=check_priority, alter="always", detail=True, attribute="Priority"),
    JobOption("rerunnable", Flag("-r", "y|n", parse_boolean),
              check=bool, alter="always", detail=True, attribute="Rerunable", show=str),
    JobOption("exclusive", Flag("-n"), Flag("-W x", "naccesspolicy:singlejob", read_exclusive, listed=False),
              check=bool, alter="waiting"),
    JobOption("start_after", Flag("-a", "date_time"),
              check=check_start_time, alter="waiting", detail=True, attribute="Execution_Time", show=time.ctime),
    JobOption("requirements", Flag("-W requirements", "EXPRESSION", str),
              check=str.strip, alter="waiting", detail=True, attribute="requirements"),
    JobOption("hold", Flag("-h"), check=bool),

    JobOption("queue", Flag("-q", "queue"), alter="waiting"),
    JobOption("resources", Flag("-l", "resource_list", read_resources), alter="always"),
    JobOption("depend", Flag("-W depend", "list", str), alter="waiting", attribute="depend"),
    JobOption("array", Flag("-J", "X-Y[:Z][%max]"), Flag("-t", "X-Y[%max]", implies="index_suffix")),
    JobOption("max_running", Flag("-W max_run_subjobs", "count", parse_integer), alter="waiting"),
    JobOption("variables", Flag("-v", "variables", read_variables), attribute="Variable_List", exact=True),
    JobOption("directory", Flag("-d", "folder"), detail=True, exact=True),
    JobOption("directive_prefix", Flag("-C", "prefix", str)),
    JobOption("run_as", Flag("-u", "user", listed=False), alter="always"),

    JobOption("mail_points", Flag("-m", "events", matching("n|[abefj,]+", "n, or any of a, b, e and j"), listed=False),
              alter="always", attribute="Mail_Points", unset="a", remark="-m has no effect: batchbus sends no mail"),
    JobOption("mail_users", Flag("-M", "users", listed=False),
              alter="always", attribute="Mail_Users", remark="-M has no effect: batchbus sends no mail"),
    JobOption("checkpoint", Flag("-c", "interval", listed=False), alter="always", attribute="Checkpoint", unset="u",
              remark="-c has no effect: batchbus does not checkpoint jobs"),

    JobOption("block", Flag("-W block", "true", parse_boolean), local=True),
    JobOption("export", Flag("-V"), local=True),
    JobOption("foreground", Flag("-f", listed=False), local=True),
    JobOption("quiet", Flag("-z"), local=True),
)  # fmt: skip

FLAGS = {flag.word: (option, flag) for option in JOB_OPTIONS for flag in option.flags}
# A new queue is for qmove, and each of qalter's flags takes a value.
QALTER_FLAGS = [
    flag for option, flag in FLAGS.values() if option.alter != "never" and option.field != "queue" and flag.read
]
LOCAL_FIELDS = frozenset(option.field for option in JOB_OPTIONS if option.local)
EXACT_FIELDS = tuple(option.field for option in JOB_OPTIONS if option.exact)
# The fields of a job's detail that are the same in its Spec.
AS_IN_SPEC = tuple(option.field for option in JOB_OPTIONS if option.detail)
# The fields of a running job's Spec that can be changed.
WHILE_RUNNING = frozenset(
    "remarks" if option.remark else option.field for option in JOB_OPTIONS if option.alter == "always"
)
