"""Functions that build, cut and compare strings."""

import math
import re
from collections.abc import Callable
from functools import partial

from batchbus.classad.evaluation import Scope
from batchbus.classad.functions.signature import ANY_NUMBER, Function
from batchbus.classad.limits import CHARACTERS_PER_STEP
from batchbus.classad.operators import ORDERINGS, mismatch
from batchbus.classad.values import ERROR, UNDEFINED, Special, Value, decode, encode

_ESCAPES = {
    **{byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127},
    **{ord(character): "\\" + letter for character, letter in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)},
}
_DIGITS = re.compile(rb"\d+")


def _string(scope: Scope, value: Value) -> str | Special:
    return value if isinstance(value, (str, Special)) else _written(scope, scope.export(value))


def _written(scope: Scope, value: object) -> str:
    """An exported value as it would be written in an expression."""
    match value:
        case str():
            scope.spend(len(value))
            text = '"' + encode(value).decode("latin-1").translate(_ESCAPES) + '"'
        case list():
            text = "{ " + ",".join([_written(scope, item) for item in value]) + " }"
        case dict():
            text = "[ " + "; ".join([f"{name} = {_written(scope, item)}" for name, item in value.items()]) + " ]"
        case float() if not math.isfinite(value):
            text = 'real("NaN")' if math.isnan(value) else f'real("{value:F}")'
        case float() if value:
            text = f"{value:.15E}"
        case _:
            text = repr(value).lower()
    scope.spend(4 + len(text) // CHARACTERS_PER_STEP)
    return text


def _strcat(scope: Scope, *values: Value) -> Value:
    parts = []
    for value in values:
        part = _string(scope, value)
        if isinstance(part, Special):
            return part
        parts.append(part)
    return "".join(parts)


def _join(scope: Scope, *values: Value) -> Value:
    """`join(list)`, `join(separator, list)` or `join(separator, item, ...)`. Undefined items are skipped."""
    if 1 <= len(values) <= 2 and isinstance(values[-1], list):
        values = (values[0] if len(values) == 2 else "", *values[-1])
    texts = [_string(scope, value) for value in values]
    if ERROR in texts:
        return ERROR
    parts = [text for text in texts[1:] if isinstance(text, str)]
    if not parts:
        return UNDEFINED if UNDEFINED in texts else ""
    separator = texts[0] if isinstance(texts[0], str) else ""
    scope.spend(len(parts) * len(separator) // CHARACTERS_PER_STEP)
    # HTCondor writes no separator until it has written some text.
    first = next((index for index, part in enumerate(parts) if part), len(parts))
    return separator.join(parts[first:])


def _recased(change: Callable[[bytes], bytes], scope: Scope, value: Value) -> Value:
    text = _string(scope, value)
    return text if isinstance(text, Special) else decode(change(encode(text)))


def _substr(text: Value, offset: Value, length: Value | None = None) -> Value:
    if UNDEFINED in (text, offset, length):
        return UNDEFINED
    if not isinstance(text, str) or type(offset) is not int or not (length is None or type(length) is int):
        return ERROR
    return decode(encode(text)[offset:][:length])


def _affix(has: Callable[[str, str], bool], text: Value, affix: Value) -> Value:
    return has(text, affix) if isinstance(text, str) and isinstance(affix, str) else mismatch(text, affix)


def _order(key: Callable[[bytes], bytes], scope: Scope, left: Value, right: Value) -> int | Special:
    if left is UNDEFINED or right is UNDEFINED:
        return UNDEFINED
    first, second = _string(scope, left), _string(scope, right)
    if isinstance(first, Special) or isinstance(second, Special):
        return ERROR
    a, b = encode(first), encode(second)
    if key is _version_key:
        scope.spend(2 * (len(a) + len(b)))
    a, b = key(a), key(b)
    return (a > b) - (a < b)


def _version_key(text: bytes) -> bytes:
    """Sorts runs of digits as numbers, and a run with leading zeros as a fraction, before any whole number."""

    def rank(match: re.Match[bytes]) -> bytes:
        digits = match[0]
        zeros = len(digits) - max(len(digits.lstrip(b"0")), 1)
        return b"0%08d" % (10**7 - zeros if zeros else 10**7 + len(digits)) + digits

    return _DIGITS.sub(rank, text)


def _version_test(symbol: str, scope: Scope, left: Value, right: Value) -> Value:
    order = _order(_version_key, scope, left, right)
    return order if isinstance(order, Special) else ORDERINGS[symbol](order, 0)


def _version_in_range(scope: Scope, version: Value, lowest: Value, highest: Value) -> Value:
    if lowest is UNDEFINED or highest is UNDEFINED:
        return UNDEFINED
    above, below = _version_test("<=", scope, lowest, version), _version_test("<=", scope, version, highest)
    return ERROR if isinstance(above, Special) or isinstance(below, Special) else above and below


FUNCTIONS = {
    "string": Function(_string, 1, 1, scoped=True),
    "strcat": Function(_strcat, 0, ANY_NUMBER, scoped=True),
    "join": Function(_join, 0, ANY_NUMBER, scoped=True),
    "toLower": Function(partial(_recased, bytes.lower), 1, 1, scoped=True),
    "toUpper": Function(partial(_recased, bytes.upper), 1, 1, scoped=True),
    "substr": Function(_substr, 2, 3),
    "startsWith": Function(partial(_affix, str.startswith), 2, 2),
    "endsWith": Function(partial(_affix, str.endswith), 2, 2),
    "strcmp": Function(partial(_order, bytes), 2, 2, scoped=True),
    "stricmp": Function(partial(_order, bytes.lower), 2, 2, scoped=True),
    "versioncmp": Function(partial(_order, _version_key), 2, 2, scoped=True),
    "versionEQ": Function(partial(_version_test, "=="), 2, 2, scoped=True),
    "versionLT": Function(partial(_version_test, "<"), 2, 2, scoped=True),
    "versionLE": Function(partial(_version_test, "<="), 2, 2, scoped=True),
    "versionGT": Function(partial(_version_test, ">"), 2, 2, scoped=True),
    "versionGE": Function(partial(_version_test, ">="), 2, 2, scoped=True),
    "version_in_range": Function(_version_in_range, 3, 3, scoped=True),
}
