"""Functions that test a value's type."""

from collections.abc import Callable

from batchbus.classad.functions.signature import Function
from batchbus.classad.values import ERROR, UNDEFINED, Value

_TESTS: dict[str, Callable[[Value], bool]] = {
    "isUndefined": lambda value: value is UNDEFINED,
    "isError": lambda value: value is ERROR,
    "isBoolean": lambda value: type(value) is bool,
    "isInteger": lambda value: type(value) is int,
    "isReal": lambda value: type(value) is float,
    "isString": lambda value: isinstance(value, str),
    "isList": lambda value: isinstance(value, list),
    "isClassAd": lambda value: isinstance(value, dict),
}

FUNCTIONS = {name: Function(test, 1, 1, walks_arguments=False) for name, test in _TESTS.items()}
