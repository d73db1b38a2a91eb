"""The conditions that a layout puts on a table's rows."""

import operator
import re
from collections.abc import Callable
from typing import Any

from batchbus import limits
from batchbus.refusal import Code, Refused, quoted

LONGEST_PATTERN = 1000
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def number_in(text: str) -> int | float | None:
    """Integers stay exact, as job ids have more digits than a float."""
    if len(text) > 40 or not (match := _NUMBER.fullmatch(text)):
        return None
    return float(text) if match[1] else int(text)


class Filter:
    def __init__(self, relation: str, value: str) -> None:
        self.relation = relation
        self.value = value
        self._number = number_in(value)
        if relation in ("=~", "!~"):
            self._pattern = _compiled(value)
        elif relation not in _COMPARISONS:
            fix = f"use one of {' '.join(_COMPARISONS)} =~ !~"
            raise Refused(Code.BAD_VALUE, f"the request has the relation {quoted(relation)}", fix)

    def passes(self, cell: str) -> bool:
        """Numbers are compared as numbers, and the rest as text, which puts dates in order."""
        if self.relation not in _COMPARISONS:
            return bool(self._pattern.search(cell)) == (self.relation == "=~")
        compare = _COMPARISONS[self.relation]
        if self._number is not None and (number := number_in(cell)) is not None:
            return compare(number, self._number)
        in_order = self._number is None and cell not in ("?", "Unknown")
        return (in_order or self.relation in ("=", "!=")) and compare(cell, self.value)


def _compiled(pattern: str) -> Any:
    """RE2 takes linear time, whatever the pattern."""
    import re2

    limits.check("a pattern of the request", len(pattern), LONGEST_PATTERN, "characters")
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error:
        fix = "use RE2's syntax, which has no look-around and no back-references"
        raise Refused(Code.BAD_VALUE, f"the request has the bad pattern {quoted(pattern)}", fix) from None
