"""Runs a compiled expression: finds attributes through nested scopes, within a budget."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from batchbus.classad.limits import CHARACTERS_PER_STEP, MAX_DEPTH, MAX_STEPS, STEPS_PER_CHUNK
from batchbus.classad.values import ERROR, SCALARS, UNDEFINED, Ad, Value

Code: TypeAlias = Callable[["Scope"], Value]

_REFERENCE_STEPS = 5
_REFERENCE_DEPTH = 4


class Exhausted(Exception):
    """The evaluation passed a limit. It is not a value, so that `isError` cannot swallow it and carry on."""


class Expression:
    """A compiled expression. It holds no state, so one serves any number of ads."""

    __slots__ = ("code", "depth", "names", "steps", "text", "unknown_functions")

    def __init__(
        self, text: str, code: Code, names: frozenset[str], unknown_functions: frozenset[str], steps: int, depth: int
    ) -> None:
        self.text = text
        self.code = code
        self.names = names
        self.unknown_functions = unknown_functions
        self.steps = steps
        self.depth = depth

    def evaluate(self, my: Ad, target: Ad | None = None, steps: int | None = None) -> Value:
        """The value of this expression in `my`, matched against `target`, within `steps` if given. Never raises."""
        scope = Scope(my, target)
        if steps is not None:
            scope.budget().steps = steps
        try:
            value = self.code(scope)
            return value if type(value) in SCALARS else scope.export(value)
        # The caller's stack may be nearly full, and its ads may hold integers too large for a real.
        except (Exhausted, RecursionError, OverflowError):
            return ERROR

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"


class CpuBudget:
    """What one evaluation has left, and what it is in the middle of."""

    __slots__ = ("depth", "open_references", "programs", "steps")

    def __init__(self, my: Ad) -> None:
        chunks = my.get("chunks")
        self.steps = MAX_STEPS + (STEPS_PER_CHUNK * len(chunks) if isinstance(chunks, list) else 0)
        self.depth = MAX_DEPTH
        self.open_references: set[tuple[int, int]] = set()
        # Compiled regular expressions that are paid for, kept here as the shared cache may drop them.
        self.programs: dict[bytes, Any] = {}


class Record(dict[str, "Value | Expression"]):
    """An ad that has left the scope it was written in, and remembers it."""

    __slots__ = ("scope",)

    def __init__(self, scope: "Scope") -> None:
        super().__init__(scope.ad)
        self.scope = scope


class Scope:
    """An ad in which names are looked up, with the ads around it and the one it is matched against."""

    # Defaults live on the class, as most evaluations need none of these and should not pay to set them.
    parent: "Scope | None" = None
    # A bare name that no enclosing ad has is sought in the target.
    reaches_target = True
    # `ad.name` stops at this ad. Set for a caller's dict, or an unset `env.USER` would give the job's `user`.
    sealed = False
    _budget: CpuBudget | None = None

    def __init__(self, ad: Mapping[str, Any], target: Mapping[str, Any] | None) -> None:
        self.ad = ad
        self.target = target

    def budget(self) -> CpuBudget:
        if self._budget is None:
            self._budget = CpuBudget(self.ad)
        return self._budget

    def spend(self, steps: int) -> None:
        budget = self._budget or self.budget()
        budget.steps -= steps
        if budget.steps < 0:
            raise Exhausted

    def nest(self, ad: Ad, *, reaches_target: bool = False, sealed: bool = False) -> "Scope":
        """The scope of an ad that lies inside this one."""
        inner = Scope(ad, self.target)
        inner.parent = self
        inner.reaches_target = reaches_target
        inner.sealed = sealed
        inner._budget = self._budget or self.budget()
        return inner

    def enter(self, ad: Ad) -> "Scope":
        """The scope of an ad that is a value here."""
        return ad.scope if isinstance(ad, Record) else self.nest(ad, sealed=True)

    def outermost(self) -> "Scope":
        scope = self
        while scope.parent is not None:
            scope = scope.parent
            self.spend(1)
        return scope

    def other(self) -> "Scope | None":
        """The target's scope, in which MY and TARGET change places."""
        if self.target is None:
            return None
        other = Scope(self.target, self.outermost().ad)
        other._budget = self.budget()
        return other

    def owner(self, name: str) -> "Scope | None":
        """The nearest scope, from this one outwards, that has the attribute."""
        scope: Scope | None = self
        while scope is not None and name not in scope.ad:
            scope = scope.parent
            if scope is not None:
                self.spend(1)
        return scope

    def look_up_mine(self, name: str) -> Value:
        """`MY.name`."""
        owner = self.owner(name)
        return UNDEFINED if owner is None else owner.resolve(owner.ad[name])

    def look_up_target(self, name: str) -> Value:
        """`TARGET.name`."""
        if self.target is None:
            return UNDEFINED
        value: Value = self.target.get(name, UNDEFINED)
        if type(value) in SCALARS:
            return value
        other = self.other()
        return UNDEFINED if other is None else other.lend(value)

    def look_up(self, name: str) -> Value:
        """A bare name."""
        owner = self.owner(name)
        if owner is not None:
            return owner.resolve(owner.ad[name])
        return self.look_up_target(name) if self.reaches_target else UNDEFINED

    def resolve(self, attribute: "Value | Expression") -> Value:
        """The value of one of this ad's attributes."""
        if not isinstance(attribute, Expression):
            return attribute
        budget = self.budget()
        reference = (id(self.ad), id(attribute))
        if reference in budget.open_references:
            return UNDEFINED
        depth = attribute.depth + _REFERENCE_DEPTH
        budget.depth -= depth
        budget.steps -= attribute.steps + _REFERENCE_STEPS
        if budget.depth < 0 or budget.steps < 0:
            raise Exhausted
        budget.open_references.add(reference)
        value = attribute.code(self)
        budget.open_references.remove(reference)
        budget.depth += depth
        return value

    def lend(self, attribute: "Value | Expression") -> Value:
        """Resolve an attribute for use in another scope: the ads in it stay tied to this one."""
        value = self.resolve(attribute)
        if isinstance(value, list):
            self.spend(len(value))
            return [self.lend(item) for item in value]
        if isinstance(value, dict) and not isinstance(value, Record):
            return self.enter(value).as_value()
        return value

    def as_value(self) -> Record:
        self.spend(_REFERENCE_STEPS + len(self.ad) // 8)
        return Record(self)

    def export(self, value: Value) -> Value:
        """A copy of a value in plain lists and dicts, with every attribute evaluated."""
        if not isinstance(value, (list, dict)):
            # A list can hold one long string many times, at no cost until someone prints it.
            if isinstance(value, str):
                self.spend(len(value) // CHARACTERS_PER_STEP)
            return value
        self.spend(_REFERENCE_STEPS + len(value))
        budget = self.budget()
        budget.depth -= _REFERENCE_DEPTH
        if budget.depth < 0:
            raise Exhausted
        copy: Value
        if isinstance(value, list):
            copy = [self.export(item) for item in value]
        else:
            inner = self.enter(value)
            copy = {name: inner.export(inner.resolve(attribute)) for name, attribute in value.items()}
        budget.depth += _REFERENCE_DEPTH
        return copy
