"""Makes the closures that evaluate one expression in each ad of a list."""

from collections.abc import Callable
from typing import TypeAlias

from batchbus.classad.evaluation import Code, Expression, Scope
from batchbus.classad.operators import mismatch
from batchbus.classad.references import MINE, THEIRS
from batchbus.classad.syntax import Name, Node, Select
from batchbus.classad.values import ERROR, UNDEFINED, Value, truth

# Gives, for the caller's scope, the closure to run in each ad's scope.
Body: TypeAlias = Callable[[Scope], Code]

_STEPS_PER_AD = 5


def over_chunks(code: Code, steps: int, *, decisive: bool) -> Code:
    """`anyChunk` stops at true as `||` does, and `allChunks` at false as `&&` does."""

    def combine(scope: Scope) -> Value:
        chunks = scope.look_up_mine("chunks")
        if not isinstance(chunks, list):
            return mismatch(chunks)
        result: Value = not decisive
        for chunk in chunks:
            scope.spend(steps + _STEPS_PER_AD)
            if isinstance(chunk, dict):
                verdict = truth(code(scope.nest(chunk, reaches_target=scope.reaches_target)))
            else:
                verdict = mismatch(chunk)
            if verdict is decisive or verdict is ERROR:
                return verdict
            if verdict is UNDEFINED:
                result = verdict
        return result

    return combine


def body(node: Node, code: Code, steps: int) -> Body:
    """As in HTCondor, an argument that only names an attribute stands for that attribute's expression."""

    def run(inner: Scope) -> Value:
        inner.spend(steps)
        return code(inner)

    def find(scope: Scope) -> Code:
        attribute = _named_attribute(node, scope)
        return run if attribute is None else lambda inner: inner.resolve(attribute)

    return find


def in_each_context(find: Body, ads: Code) -> Code:
    def run(scope: Scope) -> Value:
        items = ads(scope)
        return _results(scope, find(scope), items) if isinstance(items, list) else mismatch(items)

    return run


def count_matches(find: Body, ads: Code) -> Code:
    def run(scope: Scope) -> Value:
        items = ads(scope)
        if not isinstance(items, list):
            return 0 if items is UNDEFINED else ERROR
        return sum(truth(result) is True for result in _results(scope, find(scope), items))

    return run


def _named_attribute(node: Node, scope: Scope) -> "Value | Expression | None":
    match node:
        case Name(name=name):
            owner = scope.owner(name) or scope.other()
        case Select(base=Name(name=word), name=name) if word in MINE | THEIRS:
            owner = scope.owner(name) if word in MINE else scope.other()
        case _:
            return None
    return None if owner is None else owner.ad.get(name)


def _results(scope: Scope, code: Code, items: list[Value]) -> list[Value]:
    scope.spend(_STEPS_PER_AD * len(items))
    results: list[Value] = []
    for item in items:
        if isinstance(item, dict):
            home = scope.enter(item)
            inner = (home.parent or home).nest(home.ad, reaches_target=True)
            results.append(code(inner))
        else:
            results.append(mismatch(item))
    return results
