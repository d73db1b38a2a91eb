"""Functions that convert and round numbers."""

import math
import re
from collections.abc import Callable
from functools import partial

from batchbus.classad.functions.signature import Function
from batchbus.classad.operators import BINARY, mismatch
from batchbus.classad.values import ERROR, MAX_INTEGER, MIN_INTEGER, UNDEFINED, Special, Value, encode, truth

_LEADING_NUMBER = re.compile(
    r"""\s* (?:
      (?P<hex> [-+]? 0x (?:[\da-f]+\.?[\da-f]*|\.[\da-f]+) (?:p[-+]?\d+)? )
    | [-+]? (?: (?:\d+\.?\d*|\.\d+) (?:e[-+]?\d+)? | inf | nan )
    )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_NEARLY_ZERO = 1e-8


def to_real(value: Value) -> float | Special:
    """A string gives the number it starts with, as C's strtod reads it."""
    if isinstance(value, (int, float)):
        return float(value)
    if not isinstance(value, str):
        return mismatch(value)
    match = _LEADING_NUMBER.match(value)
    if match is None:
        return ERROR
    try:
        return float.fromhex(match["hex"]) if match["hex"] else float(match[0])
    except OverflowError:
        return -math.inf if match["hex"].startswith("-") else math.inf


def to_integer(real: float, rounding: Callable[[float], int] = math.trunc) -> int:
    """What does not fit 64 bits becomes the lowest integer, as it does in HTCondor on x86."""
    return rounding(real) if MIN_INTEGER <= real <= MAX_INTEGER else MIN_INTEGER


def _int(value: Value) -> int | Special:
    if isinstance(value, int):
        return int(value)
    real = to_real(value)
    return real if isinstance(real, Special) else to_integer(real)


def _bool(value: Value) -> Value:
    if isinstance(value, str):
        return {b"true": True, b"false": False}.get(encode(value).lower(), UNDEFINED)
    return truth(value)


def _rounded(rounding: Callable[[float], int], value: Value) -> Value:
    if type(value) is int:
        return value
    real = to_real(value)
    return ERROR if isinstance(real, Special) else to_integer(real, rounding)


def _pow(base: Value, exponent: Value) -> Value:
    x, y = to_real(base), to_real(exponent)
    if isinstance(x, Special) or isinstance(y, Special):
        return ERROR
    try:
        power = math.pow(x, y)
    except (OverflowError, ValueError):
        if x < 0 and not y.is_integer():
            return math.nan
        power = math.copysign(math.inf, x) if y % 2 == 1 else math.inf
    # HTCondor's rounding, kept although it makes a negative power one too high.
    return to_integer(power + 0.5) if type(base) is int and type(exponent) is int and y >= 0 else power


def _quantize(value: Value, steps: Value) -> Value:
    """The first listed step that is large enough, or else the next multiple of the last."""
    real = to_real(value)
    if isinstance(real, Special):
        return ERROR
    step: Value = 0
    size = 0.0
    for step in steps if isinstance(steps, list) else [steps]:
        converted = to_real(step)
        if isinstance(converted, Special):
            return ERROR
        size = converted
        if isinstance(steps, list) and size >= real:
            return step
    if abs(size) <= _NEARLY_ZERO:
        return value
    if type(value) is int and type(step) is int:
        return BINARY["*"](BINARY["/"](BINARY["+"](value, step - 1), step), step)
    multiples = real / size
    return (math.copysign(math.ceil(multiples), multiples) if math.isfinite(multiples) else multiples) * size


def _interval(value: Value) -> Value:
    total = _int(value)
    if isinstance(total, Special):
        return ERROR
    minutes, seconds = divmod(abs(total), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    text = f"{days}+{hours:02}:{minutes:02}:{seconds:02}".lstrip("0+:") or "0"
    return f"-{text}" if total < 0 else text


FUNCTIONS = {
    "int": Function(_int, 1, 1),
    "real": Function(to_real, 1, 1),
    "bool": Function(_bool, 1, 1),
    "floor": Function(partial(_rounded, math.floor), 1, 1),
    "ceil": Function(partial(_rounded, math.ceil), 1, 1),
    "ceiling": Function(partial(_rounded, math.ceil), 1, 1),
    "round": Function(partial(_rounded, round), 1, 1),
    "pow": Function(_pow, 2, 2),
    "quantize": Function(_quantize, 2, 2),
    "interval": Function(_interval, 1, 1),
}
