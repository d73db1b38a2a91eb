"""Makes the closures that read attributes: names, `ad.name` and `value[index]`."""

from collections.abc import Callable
from typing import Final

from batchbus.classad.evaluation import Code, Scope
from batchbus.classad.limits import CHARACTERS_PER_STEP
from batchbus.classad.operators import mismatch
from batchbus.classad.values import ERROR, SCALARS, UNDEFINED, Value, decode, encode

MINE: Final = frozenset({"my", "self"})
THEIRS: Final = frozenset({"target", "other"})


def _root(scope: Scope) -> Scope | None:
    # In a match, HTCondor's root is the pair of ads, which has none of their attributes.
    return scope.outermost() if scope.target is None else None


SCOPE_WORDS: Final[dict[str, Callable[[Scope], Scope | None]]] = {
    **dict.fromkeys(MINE, lambda scope: scope),
    **dict.fromkeys(THEIRS, Scope.other),
    "parent": lambda scope: scope.parent,
    "root": _root,
    "toplevel": _root,
}


def bare(name: str) -> Code:
    if name in SCOPE_WORDS:
        ad = whole_ad(name)
        return lambda scope: ad(scope) if scope.owner(name) is None else scope.look_up(name)

    def read(scope: Scope) -> Value:
        value: Value = scope.ad.get(name, scope)
        return value if type(value) in SCALARS else scope.look_up(name)

    return read


def mine(name: str) -> Code:
    def read(scope: Scope) -> Value:
        value: Value = scope.ad.get(name, scope)
        return value if type(value) in SCALARS else scope.look_up_mine(name)

    return read


def theirs(name: str) -> Code:
    return lambda scope: scope.look_up_target(name)


def whole_ad(word: str) -> Code:
    find = SCOPE_WORDS[word]
    return lambda scope: UNDEFINED if (found := find(scope)) is None else found.as_value()


def select(base: Code, name: str) -> Code:
    return lambda scope: _select(scope, base(scope), name)


def subscript(base: Code, index: Code) -> Code:
    def read(scope: Scope) -> Value:
        container, key = base(scope), index(scope)
        if isinstance(container, list) and type(key) is int:
            return container[key] if 0 <= key < len(container) else ERROR
        if isinstance(container, dict) and isinstance(key, str):
            scope.spend(len(key) // CHARACTERS_PER_STEP)
            return scope.enter(container).lend(container.get(decode(encode(key).lower()), UNDEFINED))
        return mismatch(container, key)

    return read


def _select(scope: Scope, container: Value, name: str) -> Value:
    if isinstance(container, dict):
        if name in container and type(value := container[name]) in SCALARS:
            return scope.resolve(value)
        inner = scope.enter(container)
        owner = inner if inner.sealed else inner.owner(name)
        if owner is None:
            return whole_ad(name)(inner) if name in SCOPE_WORDS else UNDEFINED
        return owner.lend(owner.ad.get(name, UNDEFINED))
    if isinstance(container, list):
        scope.spend(4 * len(container))
        return [_select(scope, item, name) for item in container]
    return mismatch(container)
