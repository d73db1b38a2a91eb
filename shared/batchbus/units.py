"""Sizes, durations, numbers and booleans: from PBS's text to typed values, and back."""

import re

from batchbus import limits
from batchbus.refusal import Code, Refused, quoted

Value = int | float | bool | str | list[str]

_UNITS = ("", "k", "m", "g", "t", "p")
_FLAGS = re.ASCII | re.IGNORECASE
# Digits are bounded so that no text makes int() slow.
_SIZE = r"\+?(?=\.?\d)(\d{0,40})(?:\.(\d{0,40}))? ?(?:([kmgtp])(?:i(?=b|$))?)?([bw])?"
_CLOCK = r"(\d{1,40}(?::\d{1,40}){0,3})(?:\.(\d*))?"
_DAYS = r"(\d{1,40})-(\d{1,40})(?::(\d{1,40}))?(?::(\d{1,40}))?"
_SPELT = r"(?=\d)(?:(\d{1,40})d)?(?:(\d{1,40})h)?(?:(\d{1,40})m(?:in)?)?(?:(\d{1,40})s)?"
_SECONDS_IN = (86400, 3600, 60, 1)
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def _not_a(kind: str, text: str, example: str) -> Refused:
    fix = "variables are not expanded in directives" if "$" in text else f"write it like {example}"
    return Refused(Code.BAD_VALUE, f"{quoted(text)} is not {kind}", fix)


def _at_most(value: int, limit: int, text: str, shown: str) -> int:
    if abs(value) > limit:
        raise Refused(Code.BAD_VALUE, f"{quoted(text)} is too large", f"the most is {shown}")
    return value


def parse_size(text: str) -> int:
    """Bytes. Units are powers of 1024, a word is 8 bytes, and a fraction of a byte rounds up."""
    match = re.fullmatch(_SIZE, text.strip(), _FLAGS)
    if not match:
        raise _not_a("a size", text, "512mb or 4gb")
    whole, fraction, unit, base = (part.lower() for part in match.groups(""))
    scale = (8 if base == "w" else 1) << 10 * _UNITS.index(unit)
    size = -(-int(whole + fraction) * scale // 10 ** len(fraction))
    return _at_most(size, limits.LARGEST_NUMBER, text, format_size(limits.LARGEST_NUMBER))


def format_size(size: int) -> str:
    power = 0
    while size and size % 1024 == 0 and power < len(_UNITS) - 1:
        size //= 1024
        power += 1
    return f"{size}{_UNITS[power]}b"


def parse_duration(text: str) -> int:
    """Seconds, from [[[D:]H:]M:]S[.fraction], D-H[:M[:S]] or 1h30m."""
    clean = text.strip()
    clean += "0" if clean.endswith(":") else ""
    round_up = False
    if match := re.fullmatch(_CLOCK, clean, _FLAGS):
        fields = ["", "", "", *match[1].split(":")][-4:]
        round_up = (match[2] or "0") >= "5"
    elif match := re.fullmatch(_DAYS, clean, _FLAGS) or re.fullmatch(_SPELT, clean, _FLAGS):
        fields = list(match.groups(""))
    else:
        raise _not_a("a duration", text, "01:30:00 (hours, minutes, seconds)")
    seconds = sum(int(field or 0) * scale for field, scale in zip(fields, _SECONDS_IN, strict=True)) + round_up
    return _at_most(seconds, limits.LONGEST_SECONDS, text, format_duration(limits.LONGEST_SECONDS))


def format_duration(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def parse_integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d{1,40}", text.strip(), _FLAGS):
        raise _not_a("a whole number", text, "4")
    return _at_most(int(text), limits.LARGEST_NUMBER, text, str(limits.LARGEST_NUMBER))


def parse_float(text: str) -> float:
    if not re.fullmatch(r"[+-]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})(e[+-]?\d\d?)?", text.strip(), _FLAGS):
        raise _not_a("a number", text, "1.5")
    return float(text)


def parse_boolean(text: str) -> bool:
    value = _BOOLEANS.get(text.strip().lower())
    if value is None:
        raise _not_a("true or false", text, "true")
    return value


def split_unquoted(text: str, separator: str) -> list[str]:
    """Splits where the separator is neither inside quotes nor after a backslash. The parts keep their quotes."""
    parts: list[list[str]] = [[]]
    for token in re.findall(rf"""\\.|"[^"]*"|'[^']*'|[^\\"'{separator}]+|.""", text, re.DOTALL):
        if token == separator:
            parts.append([])
        elif token in "\"'":
            raise Refused(Code.BAD_OPTION, f"{quoted(text)} has a quote that is never closed")
        else:
            parts[-1].append(token)
    return ["".join(part).strip() for part in parts]


def unquote(text: str) -> str:
    return re.sub(r"""\\([\\,"' ])|"([^"]*)"|'([^']*)'""", lambda match: "".join(match.groups("")), text)
