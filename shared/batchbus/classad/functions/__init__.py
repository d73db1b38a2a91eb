"""The functions whose arguments are all evaluated before the call, by lower-case name."""

from typing import Final

from batchbus.classad.functions import lists, numbers, patterns, predicates, quantities, stringlists, strings
from batchbus.classad.functions.signature import Function

LIBRARY: Final[dict[str, Function]] = {
    name.lower(): function
    for module in (lists, numbers, patterns, predicates, quantities, stringlists, strings)
    for name, function in module.FUNCTIONS.items()
}
