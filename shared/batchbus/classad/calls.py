"""Makes the closure for a function call."""

from collections.abc import Sequence
from typing import Final

from batchbus.classad import closures, contexts
from batchbus.classad.closures import Compiled, constant, over
from batchbus.classad.evaluation import Code, Scope
from batchbus.classad.functions import LIBRARY, quantities, stringlists
from batchbus.classad.functions.signature import Function
from batchbus.classad.limits import CHARACTERS_PER_STEP
from batchbus.classad.syntax import Call
from batchbus.classad.values import ERROR, UNDEFINED, Value

OVER_CHUNKS: Final = frozenset({"anychunk", "allchunks"})
# These choose when and where their arguments are evaluated, so they are not in the library. The values are arities.
_LAZY: Final = {"ifthenelse": 3, "anychunk": 1, "allchunks": 1, "evalineachcontext": 2, "countmatches": 2}
FUNCTION_NAMES: Final = frozenset(LIBRARY) | frozenset(_LAZY)

# A string this short costs no more than the call itself, so it need not wake the budget.
_SHORT = 32


def call(node: Call, arguments: Sequence[Compiled], steps: int) -> Compiled:
    """`steps` is the cost of evaluating the arguments once. A wrong name or number of arguments gives error."""
    if _LAZY.get(node.name) == len(arguments):
        return _lazy(node, arguments, steps)
    function = LIBRARY.get(node.name)
    if function is None or not function.least <= len(arguments) <= function.most:
        return constant(ERROR)
    if node.name in quantities.FUNCTIONS and (known := arguments[0].constant) is not None and known is not UNDEFINED:
        return constant(quantities.fold(node.name, known, node.arguments[0].position))
    code = _eager(function, tuple(argument.code for argument in arguments))
    if node.name == "stringlistmember" and len(arguments) == 2 and isinstance(arguments[1].constant, str):
        code = _member_of_constant(function, arguments[0].code, arguments[1].constant)
    return over(code, *arguments)


def _lazy(node: Call, arguments: Sequence[Compiled], steps: int) -> Compiled:
    first = arguments[0]
    if node.name == "ifthenelse":
        return closures.conditional([(first, arguments[1])], arguments[2])
    if node.name in OVER_CHUNKS:
        return over(contexts.over_chunks(first.code, steps, decisive=node.name == "anychunk"), first)
    make = contexts.count_matches if node.name == "countmatches" else contexts.in_each_context
    return over(make(contexts.body(node.arguments[0], first.code, steps), arguments[1].code), *arguments)


def _eager(function: Function, codes: tuple[Code, ...]) -> Code:
    apply, scoped = function.apply, function.scoped
    if not function.walks_arguments:
        (only,) = codes
        return (lambda scope: apply(scope, only(scope))) if scoped else (lambda scope: apply(only(scope)))

    def run(scope: Scope) -> Value:
        values = []
        for code in codes:
            value = code(scope)
            if isinstance(value, str):
                if len(value) > _SHORT:
                    scope.spend(len(value) // CHARACTERS_PER_STEP)
            elif isinstance(value, list):
                characters = sum(len(item) for item in value if isinstance(item, str))
                scope.spend(2 * len(value) + characters // CHARACTERS_PER_STEP)
            values.append(value)
        return apply(scope, *values) if scoped else apply(*values)

    return run


def _member_of_constant(function: Function, code: Code, text: str) -> Code:
    """Quotas test every job's owner against a fixed list, so it is split only once."""
    members = frozenset(stringlists.items(text, stringlists.MEMBER_DELIMITERS))

    def test(scope: Scope) -> Value:
        item = code(scope)
        return item in members if isinstance(item, str) else function.apply(item, "")

    return test
