"""qselect"""

from __future__ import annotations

import operator
import re
import time

from batchbus.pbs.options import parse_start_time
from batchbus.refusal import Refused, quoted
from batchbus.units import parse_boolean, parse_duration, parse_float, parse_integer, parse_size
from batchbus_cli.gate import Gate
from batchbus_cli.pbs.command import Command, Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from batchbus_cli.gate import Json

    Test = Callable[[Json], bool]

_USAGE = """qselect [-a [.op.]date_time] [-A account] [-h holds] [-H] [-J] [-l resource.op.value] [-N name]
               [-p [.op.]priority] [-P project] [-q destination] [-r y|n] [-s states]
               [-t c|m|q|s|a[.op.]date_time] [-T] [-u users] [-x]"""
_OPERATORS = r"\.(eq|ne|ge|gt|le|lt)\."
_TIMES = {"a": "start_after", "c": "submitted", "q": "submitted", "m": "modified", "s": "started"}


def main() -> int:
    return Command("qselect", _USAGE).run(_select)


def _select(command: Command) -> None:
    listed, operands = command.every_option("HJTx", "aAhlNpPqrstu")
    if operands:
        raise Usage
    options, tests = dict(listed), [test for option in listed for test in _tests(*option)]
    query = {
        "finished": "x" in options or "H" in options,
        "members": "T" in options,
        "full": bool(options.keys() & set("aAhlpPrt")),
        "queue": options.get("q"),
        "states": options.get("s", "F" if "H" in options else "").upper() or None,
        "users": [user.partition("@")[0] for user in options["u"].split(",")] if "u" in options else None,
    }
    for page in Gate().pages("jobs", query):
        for job in page["jobs"]:
            if all(test(job.get("detail", {}) | job) for test in tests):
                print(job["id"])


def _tests(letter: str, text: str) -> list[Test]:
    match letter:
        case "N" | "A" | "P":
            field = {"N": "name", "A": "account", "P": "project"}[letter]
            return [lambda job: job.get(field) == text]
        case "J":
            return [lambda job: "[" in job["id"]]
        case "h":
            return [lambda job: set(job["holds"]) == set(text) - {"n"}]
        case "r":
            return [_comparison("rerunnable", text, parse_boolean)]
        case "p":
            return [_comparison("priority", text, parse_integer)]
        case "a":
            return _tests("t", f"a{text}")
        case "t" if text[:1] in _TIMES:
            return [_comparison(_TIMES[text[0]], text[1:], _time)]
        case "t":
            raise Usage(f"-t: {quoted(text)} does not start with one of {', '.join(_TIMES)}")
        case "l":
            return [_resource_test(item) for item in text.split(",")]
    return []


def _time(text: str) -> int:
    """A time with no date is today's, and one with no year this year's."""
    digits = len(text.partition(".")[0])
    try:
        return parse_start_time(time.strftime("%Y%m%d")[: 12 - digits if digits < 10 else 0] + text, time.time())
    except Refused as refused:
        raise Refused(refused.code, f"{quoted(text)} is not a time", refused.fix) from None


def _comparison(field: str, text: str, parse: Callable[[str], Any]) -> Test:
    match = re.match(_OPERATORS, text)
    compare, wanted = getattr(operator, match[1] if match else "eq"), parse(text[match.end() if match else 0 :])
    return lambda job: field in job and bool(compare(int(job[field]), wanted))


def _resource_test(item: str) -> Test:
    match = re.fullmatch(rf"([\w-]+)(?:{_OPERATORS}|=)(.*)", item.strip())
    if not match:
        raise Usage(f"-l: {quoted(item)} is not like ncpus.ge.4")
    name, compare, text = match[1].lower(), getattr(operator, match[2] or "eq"), match[3]

    def test(job: Json) -> bool:
        if name not in job["resources"]:
            return False
        # How the job's own value is shown tells its type.
        value, shown = job["resources"][name], job["resource_list"][name]
        if isinstance(value, str | list):
            return bool(compare(shown, text))
        if isinstance(value, bool):
            return bool(compare(value, parse_boolean(text)))
        parse = parse_duration if ":" in str(shown) else parse_size if str(shown).endswith("b") else parse_float
        return bool(compare(value, parse(text)))

    return test
