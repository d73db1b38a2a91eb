"""The values of job options: how each is read from qsub's words, checked by the router, and shown by qstat."""

from __future__ import annotations

import re

from batchbus import limits
from batchbus.ids import names_server
from batchbus.refusal import BIDI_CONTROLS, Code, Refused, has_control, quoted
from batchbus.units import split_unquoted, unquote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def bad_option(cause: str, fix: str = "") -> Refused:
    return Refused(Code.BAD_OPTION, cause, fix)


def read_text(value: str) -> str:
    if not value:
        raise bad_option("the value is empty")
    return value


def matching(pattern: str, choices: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if not re.fullmatch(pattern, value, re.IGNORECASE | re.ASCII):
            raise bad_option(f"{quoted(value)} is not allowed", f"use {choices}")
        return value.lower()

    return read


def read_resources(value: str) -> dict[str, str]:
    resources = {}
    for item in filter(None, split_unquoted(read_text(value).replace('\\"', '"'), ",")):
        name, equals, text = (part.strip() for part in item.partition("="))
        name = name.lower()
        # The select grammar reads its own quotes. A bare name means true.
        resources[name] = "true" if not equals else text if name == "select" else unquote(text)
    return resources


def read_variables(value: str) -> dict[str, str | None]:
    """A name with no value stands for its value where the job is submitted."""
    items = (item.partition("=") for item in split_unquoted(read_text(value), ",") if item)
    return {name.strip(): unquote(text) if equals else None for name, equals, text in items}


def read_umask(value: str) -> int:
    return int(matching("0?[0-7]{1,3}", "octal digits, like 022")(value), 8)


def read_exclusive(value: str) -> bool:
    return bool(matching("naccesspolicy[:=]singlejob", "-l place=excl for exclusive nodes")(value))


def without_host(path: str, own_host: str) -> str:
    """PBS writes paths as [host:]path. Output is written in place, so the host has no part in it."""
    match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*):(.+)", path)
    if match and not (match[2][0] in "/~$" or any(names_server(match[1], host) for host in (own_host, "localhost"))):
        fix = f"write {match[2]} if {match[1]} is a host, or ./{path} if it is part of the name"
        raise Refused(Code.BAD_VALUE, f"the path {quoted(path)} is ambiguous", fix)
    return match[2] if match else path


def plain_path(text: str) -> str:
    if has_control(text):
        raise Refused(Code.BAD_OPTION, f"{quoted(text)} holds a control character")
    return text


def plain(text: str) -> str:
    """For what stands in a table beside other users' text."""
    if not text.isascii() and not set(text).isdisjoint(BIDI_CONTROLS):
        raise Refused(Code.BAD_OPTION, f"{quoted(text)} holds a character that reverses the text after it")
    return plain_path(text)


def check_name(name: str) -> str:
    if not name.strip() or "/" in name:
        raise Refused(Code.BAD_OPTION, f"{quoted(name)} cannot name a job's output files", "give a name with no /")
    limits.check("the job's name", len(name.encode()), limits.NAME_BYTES)
    return plain(name)


def check_path(path: str) -> str:
    return plain_path(without_host(path, "localhost") if ":" in path else path)


def check_shell(paths: str) -> str:
    """PBS takes path[@host],...: the entry with no host is the general one."""
    path = min(paths.split(","), key=lambda entry: "@" in entry).partition("@")[0]
    if not path.startswith("/"):
        raise Refused(Code.BAD_OPTION, f"the shell {quoted(path)} is not a full path", "write it like /bin/bash")
    return plain_path(path)


def check_group(name: str) -> str:
    return plain(name.partition("@")[0])


def check_priority(priority: int) -> int:
    if not -1024 <= priority <= 1023:
        raise Refused(Code.BAD_OPTION, f"priority {priority} is out of range", "use -1024 to 1023")
    return priority


def check_start_time(moment: int) -> int:
    if moment > 1 << 37:
        raise Refused(Code.BAD_OPTION, f"the start time {moment} is too far off", "give seconds since 1970")
    return max(moment, 0)


def letters(allowed: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not set(text) <= set(allowed):
            raise Refused(Code.BAD_OPTION, f"{quoted(text)} is not allowed", f"use the letters {allowed}")
        return text

    return check


def show_umask(umask: int) -> int | None:
    """PBS shows its octal digits as a number, unless it is the default."""
    return None if umask == 0o077 else int(f"{umask:o}")
