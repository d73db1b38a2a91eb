"""Functions that search and summarise lists."""

from collections.abc import Callable
from functools import partial, reduce

from batchbus.classad.evaluation import Scope
from batchbus.classad.functions.signature import Function
from batchbus.classad.limits import CHARACTERS_PER_STEP
from batchbus.classad.operators import BINARY, COMPARISONS, ORDERINGS, mismatch
from batchbus.classad.values import ERROR, UNDEFINED, Value, encode

_BY_NAME = {
    **{symbol: COMPARISONS[symbol] for symbol in ORDERINGS},
    "is": COMPARISONS["=?="],
    "isnt": COMPARISONS["=!="],
}


def _size(scope: Scope, value: Value) -> Value:
    if isinstance(value, str):
        scope.spend(len(value) // CHARACTERS_PER_STEP)
        return len(encode(value))
    return len(value) if isinstance(value, (list, dict)) else mismatch(value)


def _pay_for_comparisons(scope: Scope, value: Value, items: list[Value]) -> None:
    if isinstance(value, str):
        scope.spend(len(items) * (len(value) // CHARACTERS_PER_STEP))


def _member(symbol: str, scope: Scope, wanted: Value, items: Value) -> Value:
    strict = symbol == "=="
    if items is UNDEFINED or (strict and wanted is UNDEFINED):
        return UNDEFINED
    if not isinstance(items, list) or isinstance(wanted, (list, dict)) or (strict and wanted is ERROR):
        return ERROR
    _pay_for_comparisons(scope, wanted, items)
    same = COMPARISONS[symbol]
    return any(same(item, wanted) is True for item in items)


def _compare(decisive: bool, scope: Scope, symbol: Value, items: Value, value: Value) -> Value:
    if not isinstance(symbol, str) or symbol not in _BY_NAME:
        return mismatch(symbol)
    if not isinstance(items, list):
        return mismatch(items)
    _pay_for_comparisons(scope, value, items)
    for item in items:
        verdict = _BY_NAME[symbol](item, value)
        if verdict is UNDEFINED:
            return False
        if verdict is decisive or verdict is ERROR:
            return verdict
    return not decisive


def _summary(summarise: Callable[[list[Value]], Value], empty: Value, items: Value) -> Value:
    if not isinstance(items, list):
        return mismatch(items)
    numbers: list[Value] = [item for item in items if item is not UNDEFINED]
    if not all(isinstance(number, (int, float)) for number in numbers):
        return ERROR
    return summarise(numbers) if numbers else empty


def _sum(numbers: list[Value]) -> Value:
    return reduce(BINARY["+"], numbers)


def _average(numbers: list[Value]) -> Value:
    return BINARY["/"](_sum(numbers), float(len(numbers)))


def _extreme(symbol: str, numbers: list[Value]) -> Value:
    best = reduce(lambda best, number: number if COMPARISONS[symbol](number, best) else best, numbers)
    if len(numbers) == 1 or not isinstance(best, int):
        return best
    return float(best) if any(isinstance(number, float) for number in numbers) else int(best)


FUNCTIONS = {
    "size": Function(_size, 1, 1, scoped=True, walks_arguments=False),
    "member": Function(partial(_member, "=="), 2, 2, scoped=True),
    "identicalMember": Function(partial(_member, "=?="), 2, 2, scoped=True),
    "anyCompare": Function(partial(_compare, True), 3, 3, scoped=True),
    "allCompare": Function(partial(_compare, False), 3, 3, scoped=True),
    "sum": Function(partial(_summary, _sum, 0), 1, 1),
    "avg": Function(partial(_summary, _average, 0), 1, 1),
    "min": Function(partial(_summary, partial(_extreme, "<"), UNDEFINED), 1, 1),
    "max": Function(partial(_summary, partial(_extreme, ">"), UNDEFINED), 1, 1),
}
