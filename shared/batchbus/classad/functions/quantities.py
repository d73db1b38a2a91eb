"""Functions that read sizes and durations as PBS writes them."""

from functools import partial

from batchbus.classad.functions.signature import Function
from batchbus.classad.operators import mismatch
from batchbus.classad.syntax import ExpressionError
from batchbus.classad.values import ERROR, Value
from batchbus.refusal import Refused
from batchbus.units import parse_duration, parse_size

_READERS = {"bytes": parse_size, "seconds": parse_duration}
_EXAMPLES = {"bytes": 'bytes("16gb")', "seconds": 'seconds("01:30:00")'}


def fold(name: str, argument: Value, position: int) -> Value:
    """Read a constant argument at compile time, where a slip can still be reported."""
    if not isinstance(argument, str):
        raise ExpressionError(f"{name}() needs a string", position, f"write it like {_EXAMPLES[name]}")
    try:
        return _READERS[name](argument)
    except Refused as refusal:
        raise ExpressionError(refusal.cause, position, refusal.fix) from None


def _read(name: str, text: Value) -> Value:
    if not isinstance(text, str):
        return mismatch(text)
    try:
        return _READERS[name](text)
    except Refused:
        return ERROR


FUNCTIONS = {name: Function(partial(_read, name), 1, 1) for name in _READERS}
