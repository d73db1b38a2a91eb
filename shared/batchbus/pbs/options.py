"""qsub's options, from a command line or a directive, as the fields of a job request."""

from __future__ import annotations

import re
import time

from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus.units import parse_boolean, parse_integer, split_unquoted, unquote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Fields = dict[str, Any]


def _bad(cause: str, fix: str = "") -> Refused:
    return Refused(Code.BAD_OPTION, cause, fix)


def _text(value: str) -> str:
    if not value:
        raise _bad("the value is empty")
    return value


def _matching(pattern: str, choices: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if not re.fullmatch(pattern, value, re.IGNORECASE | re.ASCII):
            raise _bad(f"{quoted(value)} is not allowed", f"use {choices}")
        return value.lower()

    return read


def _resources(value: str) -> dict[str, str]:
    resources = {}
    for item in filter(None, split_unquoted(_text(value).replace('\\"', '"'), ",")):
        name, equals, text = (part.strip() for part in item.partition("="))
        name = name.lower()
        # The select grammar reads its own quotes. A bare name means true.
        resources[name] = "true" if not equals else text if name == "select" else unquote(text)
    return resources


def _variables(value: str) -> dict[str, str | None]:
    """A name with no value stands for its value where the job is submitted."""
    items = (item.partition("=") for item in split_unquoted(_text(value), ",") if item)
    return {name.strip(): unquote(text) if equals else None for name, equals, text in items}


def _umask(value: str) -> int:
    return int(_matching("0?[0-7]{1,3}", "octal digits, like 022")(value), 8)


def _exclusive(value: str) -> bool:
    return bool(_matching("naccesspolicy[:=]singlejob", "-l place=excl for exclusive nodes")(value))


# option: (field, how its value is read). An option with no reader takes no value.
_OPTIONS: dict[str, tuple[str, Callable[[str], object] | None]] = {
    "A": ("account", _text),
    "a": ("start_after", _text),
    "C": ("directive_prefix", str),
    "c": ("checkpoint", _text),
    "d": ("directory", _text),
    "e": ("stderr", _text),
    "f": ("foreground", None),
    "h": ("hold", None),
    "J": ("array", _text),
    "j": ("join", _matching("oe|eo|n", "oe, eo or n")),
    "k": ("keep", _matching("n|[oed]{1,3}", "n, or any of o, e and d")),
    "l": ("resources", _resources),
    "M": ("mail_users", _text),
    "m": ("mail_points", _matching("n|[abefj,]+", "n, or any of a, b, e and j")),
    "N": ("name", _text),
    "n": ("exclusive", None),
    "o": ("stdout", _text),
    "P": ("project", _text),
    "p": ("priority", parse_integer),
    "q": ("queue", _text),
    "R": ("remove", _matching("o|e|oe|eo", "o, e or oe")),
    "r": ("rerunnable", parse_boolean),
    "S": ("shell", _text),
    "t": ("array", _text),
    "u": ("run_as", _text),
    "V": ("export", None),
    "v": ("variables", _variables),
    "z": ("quiet", None),
}
_ATTRIBUTES: dict[str, tuple[str, Callable[[str], object]]] = {
    "block": ("block", parse_boolean),
    "depend": ("depend", str),
    "group_list": ("group", _text),
    "max_run_subjobs": ("max_running", parse_integer),
    "requirements": ("requirements", str),
    "umask": ("umask", _umask),
    "x": ("exclusive", _exclusive),
}
_UNSUPPORTED = {
    "-I": "interactive jobs are not supported",
    "-X": "X11 forwarding needs an interactive job, and those are not supported",
    "-W stagein": "files are not staged: copy them in the script",
    "-W stageout": "files are not staged: copy them in the script",
    "-W sandbox": "there are no sandboxes: work in $TMPDIR, which is private and removed afterwards",
}
_TAKE_VALUES = "".join(letter for letter, (_, read) in _OPTIONS.items() if read) + "W"
# These split their own values, so a directive must leave their quotes in.
KEEP_QUOTES = ("-l", "-v", "-W")
# Fields that the submitting command acts on, and does not send.
LOCAL_FIELDS = ("block", "export", "foreground", "quiet")


def split_options(words: list[str], take_values: str) -> tuple[list[tuple[str, str]], list[str], list[str] | None]:
    """Options with their values, operands, and what follows `--`. Options may follow operands.

    Not getopt, whose import alone would take a tenth of the time that qsub may use.
    """
    options: list[tuple[str, str]] = []
    operands: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            return options, operands, list(rest)
        if word.startswith("--"):
            raise _bad(f"there is no option {word[:40]}")
        if not word.startswith("-") or word == "-":
            operands.append(word)
            continue
        for position, letter in enumerate(word[1:], 2):
            if letter not in take_values:
                options.append((letter, ""))
                continue
            value = word[position:].removeprefix("=") if word[position:] else next(rest, None)
            if value is None:
                raise _bad(f"-{letter} needs a value")
            options.append((letter, value))
            break
    return options, operands, None


def parse_options(words: list[str]) -> tuple[Fields, list[str], list[str] | None]:
    """The fields that qsub's words set, with the operands and the command after `--`."""
    options, operands, command = split_options(words, _TAKE_VALUES)
    return fields_of(options), operands, command


def fields_of(options: list[tuple[str, str]]) -> Fields:
    fields: Fields = {}
    for option, entry, text in _entries(options):
        if option in _UNSUPPORTED:
            raise _bad(f"{option}: {_UNSUPPORTED[option]}")
        if entry is None:
            raise _bad(f"there is no option {option[:40]}", did_you_mean(option, (f"-W {n}" for n in _ATTRIBUTES)))
        field, read = entry
        try:
            set_field(fields, field, read(text) if read else True)
        except Refused as refused:
            raise _bad(f"{option}: {refused.cause}", refused.fix) from None
        if option == "-t":
            fields["index_suffix"] = True
    return fields


def set_field(fields: Fields, field: str, value: Any) -> None:
    """A repeated option replaces the earlier one, except that resources and dependencies add up."""
    if field == "resources":
        fields.setdefault(field, {}).update(value)
    elif field == "depend" and fields.get(field) and value:
        fields[field] += f",{value}"
    else:
        fields[field] = value


def _entries(
    options: list[tuple[str, str]],
) -> Iterator[tuple[str, tuple[str, Callable[[str], object] | None] | None, str]]:
    for letter, value in options:
        if letter != "W":
            yield f"-{letter}", _OPTIONS.get(letter), value
            continue
        name, _, text = value.partition("=")
        if name.strip().lower() == "requirements":
            # An expression has quotes and commas of its own.
            text = text.strip()
            yield "-W requirements", _ATTRIBUTES["requirements"], text[1:-1] if text[:1] == text[-1:] == "'" else text
            continue
        # A comma starts a new attribute only before name=, as depend has commas of its own.
        for item in re.split(r",\s*(?=\w+=)", unquote(value)):
            name, _, text = item.partition("=")
            name = name.strip().lower()
            yield f"-W {name}", _ATTRIBUTES.get(name), text.strip()


def parse_start_time(text: str, now: float, letter: str = "a") -> int:
    """[[[[CC]YY]MM]DD]hhmm[.SS] in local time. Without a year, the next time that the clock shows it."""
    from datetime import datetime, timedelta

    match = re.fullmatch(r"(?:(?:(\d\d|\d{4})?(\d\d))?(\d\d))?(\d\d)(\d\d)(?:\.(\d\d))?", text, re.ASCII)
    if match:
        year, month, day, hour, minute, second = match.groups("")
        today = datetime(*time.localtime(now)[:3])
        try:
            today = today.replace(hour=int(hour), minute=int(minute), second=int(second or 0))
            if year:
                full_year = int(year) + (0 if len(year) == 4 else 2000 if int(year) < 69 else 1900)
                return int(today.replace(year=full_year, month=int(month), day=int(day)).timestamp())
            # Eight years reach the next 29 February.
            for moment in (today + timedelta(days) for days in range(8 * 366)):
                on_the_day = int(day or moment.day) == moment.day and int(month or moment.month) == moment.month
                if on_the_day and moment.timestamp() > now - 60:
                    return int(moment.timestamp())
        except ValueError:
            pass
    fix = "write [[[[CC]YY]MM]DD]hhmm[.SS], like 1730 or 203501021730"
    raise _bad(f"-{letter}: {quoted(text)} is not a time", fix).concerning("start_after")
