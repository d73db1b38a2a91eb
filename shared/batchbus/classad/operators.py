"""What the strict operators give for each pair of values."""

import math
import operator
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from batchbus.classad.values import ERROR, MAX_INTEGER, UNDEFINED, Special, Value, encode, truth, wrap

Binary: TypeAlias = Callable[[Value, Value], Value]

ORDERINGS: Final[dict[str, Callable[[Any, Any], bool]]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def mismatch(*operands: Value) -> Special:
    """The result for operands of the wrong types: error outranks undefined, which outranks a wrong type."""
    return UNDEFINED if UNDEFINED in operands and ERROR not in operands else ERROR


def _comparison(holds: Callable[[Any, Any], bool]) -> Binary:
    def compare(left: Value, right: Value) -> Value:
        if isinstance(left, int) and isinstance(right, int):
            return holds(left, right)
        if isinstance(left, str) and isinstance(right, str):
            return holds(encode(left).lower(), encode(right).lower())
        if isinstance(left, (int, float)) and isinstance(right, (int, float)):
            return holds(float(left), float(right))
        return mismatch(left, right)

    return compare


def _identical(left: Value, right: Value) -> Value:
    if isinstance(left, str):
        return left == right
    if isinstance(left, list):
        return ERROR if isinstance(right, list) else False
    if isinstance(left, dict):
        return ERROR if isinstance(right, dict) else False
    return type(left) is type(right) and left == right


def _not_identical(left: Value, right: Value) -> Value:
    same = _identical(left, right)
    return ERROR if same is ERROR else not same


def _arithmetic(on_integers: Callable[[int, int], int], on_reals: Callable[[float, float], float] | None) -> Binary:
    def calculate(left: Value, right: Value) -> Value:
        if isinstance(left, int) and isinstance(right, int):
            try:
                return wrap(on_integers(left, right))
            except ZeroDivisionError:
                return ERROR
        if on_reals and isinstance(left, (int, float)) and isinstance(right, (int, float)):
            result = on_reals(float(left), float(right))
            # HTCondor takes only positive infinity for an overflow.
            return ERROR if result == math.inf else result
        return mismatch(left, right)

    return calculate


def _quotient(left: int, right: int) -> int:
    size = abs(left) // abs(right)
    return min(size, MAX_INTEGER) if (left < 0) == (right < 0) else -size


def _remainder(left: int, right: int) -> int:
    size = abs(left) % abs(right)
    return -size if left < 0 else size


def _real_quotient(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _bitwise(combine: Callable[[int, int], int]) -> Binary:
    def calculate(left: Value, right: Value) -> Value:
        if type(left) is int and type(right) is int:
            return wrap(combine(left, right))
        return mismatch(left, right)

    return calculate


def _shift_right(number: int, places: int) -> int:
    return number >> (places % 64 if number >= 0 else max(places, 0))


def _shift_right_unsigned(number: int, places: int) -> int:
    if number >= 0:
        return number >> places % 64
    return (number % (1 << 64)) >> (places % 64 or 64)


def _negative(value: Value) -> Value:
    if type(value) is int:
        return wrap(-value)
    return -value if type(value) is float else mismatch(value)


def _positive(value: Value) -> Value:
    return value if type(value) in (int, float) else mismatch(value)


def _complement(value: Value) -> Value:
    return ~value if type(value) is int else mismatch(value)


def _opposite(value: Value) -> Value:
    verdict = truth(value)
    return not verdict if isinstance(verdict, bool) else verdict


COMPARISONS: Final[dict[str, Binary]] = {
    **{symbol: _comparison(holds) for symbol, holds in ORDERINGS.items()},
    "=?=": _identical,
    "=!=": _not_identical,
}
BINARY: Final[dict[str, Binary]] = {
    **COMPARISONS,
    "+": _arithmetic(operator.add, operator.add),
    "-": _arithmetic(operator.sub, operator.sub),
    "*": _arithmetic(operator.mul, operator.mul),
    "/": _arithmetic(_quotient, _real_quotient),
    "%": _arithmetic(_remainder, None),
    "&": _bitwise(operator.and_),
    "|": _bitwise(operator.or_),
    "^": _bitwise(operator.xor),
    "<<": _bitwise(lambda number, places: number << places % 64),
    ">>": _bitwise(_shift_right),
    ">>>": _bitwise(_shift_right_unsigned),
}
UNARY: Final[dict[str, Callable[[Value], Value]]] = {"-": _negative, "+": _positive, "~": _complement, "!": _opposite}
