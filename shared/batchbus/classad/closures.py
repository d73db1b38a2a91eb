"""Makes the closure for each operator, given the closures of its operands."""

from collections.abc import Sequence
from typing import NamedTuple

from batchbus.classad.evaluation import Code, Scope
from batchbus.classad.limits import CHARACTERS_PER_STEP
from batchbus.classad.operators import BINARY, ORDERINGS, UNARY
from batchbus.classad.values import ERROR, UNDEFINED, Value, truth

# Below this, comparing an integer with a real exactly is the same as converting it first.
_EXACT_IN_A_REAL = 1 << 53


class Compiled(NamedTuple):
    """A subtree's closure, its height, and its value if that is known before evaluation."""

    code: Code
    depth: int = 1
    constant: Value | None = None


def constant(value: Value) -> Compiled:
    return Compiled(lambda scope: value, 1, value)


def over(code: Code, *operands: Compiled) -> Compiled:
    return Compiled(code, 1 + max((operand.depth for operand in operands), default=0))


def unary(symbol: str, operand: Compiled) -> Compiled:
    apply, code = UNARY[symbol], operand.code
    if operand.constant is not None:
        return constant(apply(operand.constant))
    return over(lambda scope: apply(code(scope)), operand)


def chain(operands: Sequence[Compiled], symbols: Sequence[str]) -> Compiled:
    """Operands joined, left to right, by operators of one precedence."""
    codes = tuple(operand.code for operand in operands)
    symbol = symbols[0]
    if symbol in ("||", "&&"):
        return over(_logic(codes, decisive=symbol == "||"), *operands)
    if symbol == "?:":
        return over(_first_defined(codes), *operands)
    constants = [operand.constant for operand in operands if operand.constant is not None]
    if len(constants) == len(operands):
        value = constants[0]
        for symbol, right in zip(symbols, constants[1:], strict=True):
            value = BINARY[symbol](value, right)
        return constant(value)
    if len(operands) > 2:
        return over(_fold_left(codes, symbols), *operands)
    if (known := operands[1].constant) is not None:
        return over(_with_constant(symbol, codes[0], known), *operands)
    return over(_pair(symbol, *codes), *operands)


def conditional(branches: Sequence[tuple[Compiled, Compiled]], otherwise: Compiled) -> Compiled:
    pairs = tuple((test.code, result.code) for test, result in branches)
    fallback = otherwise.code

    def choose(scope: Scope) -> Value:
        for test, result in pairs:
            verdict = test(scope)
            if verdict is not True and verdict is not False:
                verdict = truth(verdict)
            if verdict is not False:
                return result(scope) if verdict is True else verdict
        return fallback(scope)

    return over(choose, otherwise, *(part for branch in branches for part in branch))


def list_of(items: Sequence[Compiled]) -> Compiled:
    constants = [item.constant for item in items if item.constant is not None]
    if len(constants) == len(items):
        return constant(constants)
    codes = tuple(item.code for item in items)
    return over(lambda scope: [code(scope) for code in codes], *items)


def _logic(terms: tuple[Code, ...], *, decisive: bool) -> Code:
    neutral = not decisive

    def combine(scope: Scope) -> Value:
        result: Value = neutral
        for term in terms:
            value = term(scope)
            if value is neutral:
                continue
            if value is decisive:
                return value
            value = truth(value)
            if value is decisive or value is ERROR:
                return value
            if value is UNDEFINED:
                result = value
        return result

    return combine


def _first_defined(choices: tuple[Code, ...]) -> Code:
    def choose(scope: Scope) -> Value:
        for choice in choices:
            if (value := choice(scope)) is not UNDEFINED:
                return value
        return UNDEFINED

    return choose


def _fold_left(codes: tuple[Code, ...], symbols: Sequence[str]) -> Code:
    first = codes[0]
    rest = tuple((BINARY[symbol], code) for symbol, code in zip(symbols, codes[1:], strict=True))

    def fold(scope: Scope) -> Value:
        left = first(scope)
        for apply, code in rest:
            right = code(scope)
            if isinstance(left, str) and isinstance(right, str):
                scope.spend((len(left) + len(right)) // CHARACTERS_PER_STEP)
            left = apply(left, right)
        return left

    return fold


def _pair(symbol: str, first: Code, second: Code) -> Code:
    apply = BINARY[symbol]

    def calculate(scope: Scope) -> Value:
        left, right = first(scope), second(scope)
        if isinstance(left, str) and isinstance(right, str) and (size := len(left) + len(right)) > 64:
            scope.spend(size // CHARACTERS_PER_STEP)
        return apply(left, right)

    return calculate


def _with_constant(symbol: str, code: Code, right: Value) -> Code:
    """Most of a site's rules compare an attribute with a constant, so that case skips the general dispatch."""
    apply = BINARY[symbol]
    if symbol in ORDERINGS and isinstance(right, (int, float)) and abs(right) < _EXACT_IN_A_REAL:
        holds = ORDERINGS[symbol]

        def compare_number(scope: Scope) -> Value:
            left = code(scope)
            return holds(left, right) if type(left) is int or type(left) is float else apply(left, right)

        return compare_number
    if symbol in ("==", "!=") and isinstance(right, str) and right.isascii():
        lower, length, equal = right.lower(), len(right), symbol == "=="

        def compare_string(scope: Scope) -> Value:
            left = code(scope)
            if isinstance(left, str):
                return (len(left) == length and left.lower() == lower and left.isascii()) is equal
            return apply(left, right)

        return compare_string
    if isinstance(right, str):
        return _pair(symbol, code, lambda scope: right)
    return lambda scope: apply(code(scope), right)
