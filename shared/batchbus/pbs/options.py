"""qsub's options, from a command line or a directive, as the fields of a job request."""

from __future__ import annotations

import re
import time

from batchbus.pbs.job_option_table import FLAGS
from batchbus.pbs.option_values import bad_option
from batchbus.refusal import Refused, did_you_mean, quoted
from batchbus.units import unquote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Fields = dict[str, Any]


_UNSUPPORTED = {
    "-I": "interactive jobs are not supported",
    "-X": "X11 forwarding needs an interactive job, and those are not supported",
    "-W stagein": "files are not staged: copy them in the script",
    "-W stageout": "files are not staged: copy them in the script",
    "-W sandbox": "there are no sandboxes: work in $TMPDIR, which is private and removed afterwards",
}
_TAKE_VALUES = "".join({flag.letter for _, flag in FLAGS.values() if flag.read})
# These split their own values, so a directive must leave their quotes in.
KEEP_QUOTES = ("-l", "-v", "-W")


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
            raise bad_option(f"there is no option {word[:40]}")
        if not word.startswith("-") or word == "-":
            operands.append(word)
            continue
        for position, letter in enumerate(word[1:], 2):
            if letter not in take_values:
                options.append((letter, ""))
                continue
            value = word[position:].removeprefix("=") if word[position:] else next(rest, None)
            if value is None:
                raise bad_option(f"-{letter} needs a value")
            options.append((letter, value))
            break
    return options, operands, None


def parse_options(words: list[str]) -> tuple[Fields, list[str], list[str] | None]:
    """The fields that qsub's words set, with the operands and the command after `--`."""
    options, operands, command = split_options(words, _TAKE_VALUES)
    return fields_of(options), operands, command


def fields_of(options: list[tuple[str, str]]) -> Fields:
    fields: Fields = {}
    for word, text in _flags_in(options):
        if word in _UNSUPPORTED:
            raise bad_option(f"{word}: {_UNSUPPORTED[word]}")
        if word not in FLAGS:
            attributes = (known for known in FLAGS if known.startswith("-W "))
            raise bad_option(f"there is no option {word[:40]}", did_you_mean(word, attributes))
        option, flag = FLAGS[word]
        try:
            set_field(fields, option.field, flag.read(text) if flag.read else True)
        except Refused as refused:
            raise bad_option(f"{word}: {refused.cause}", refused.fix) from None
        if flag.implies:
            fields[flag.implies] = True
    return fields


def set_field(fields: Fields, field: str, value: Any) -> None:
    """A repeated option replaces the earlier one, except that resources and dependencies add up."""
    if field == "resources":
        fields.setdefault(field, {}).update(value)
    elif field == "depend" and fields.get(field) and value:
        fields[field] += f",{value}"
    else:
        fields[field] = value


def _flags_in(options: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each with its text. One -W may have several."""
    for letter, value in options:
        if letter != "W":
            yield f"-{letter}", value
            continue
        name, _, text = value.partition("=")
        if name.strip().lower() == "requirements":
            # An expression has quotes and commas of its own.
            text = text.strip()
            yield "-W requirements", text[1:-1] if text[:1] == text[-1:] == "'" else text
            continue
        # A comma starts a new attribute only before name=, as depend has commas of its own.
        for item in re.split(r",\s*(?=\w+=)", unquote(value)):
            name, _, text = item.partition("=")
            name = name.strip().lower()
            yield f"-W {name}", text.strip()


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
    raise bad_option(f"-{letter}: {quoted(text)} is not a time", fix).concerning("start_after")
