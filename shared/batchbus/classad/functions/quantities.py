"""Functions that read sizes and durations as PBS writes them."""

from functools import partial

from batchbus.classad.functions.signature import Function
from batchbus.classad.operators import mismatch
from batchbus.classad.syntax import ExpressionError
from batchbus.classad.values import ERROR, MAX_INTEGER, Value
from batchbus.refusal import Refused
from batchbus.values import parse_duration, parse_size

_READERS = {"bytes": (parse_size, "16gb"), "seconds": (parse_duration, "01:30:00")}


def fold(name: str, argument: Value, position: int) -> Value:
    """Read a constant argument at compile time, where a slip can still be reported."""
    value = _read(name, argument)
    if value is ERROR:
        hint = f'it takes a string, as in {name}("{_READERS[name][1]}")'
        raise ExpressionError(f"{name}() cannot read {argument!r:.40}", position, hint)
    return value


def _read(name: str, text: Value) -> Value:
    if not isinstance(text, str):
        return mismatch(text)
    try:
        number = _READERS[name][0](text)
    except Refused:
        return ERROR
    return number if number <= MAX_INTEGER else ERROR


FUNCTIONS = {name: Function(partial(_read, name), 1, 1) for name in _READERS}
