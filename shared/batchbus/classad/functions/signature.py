"""How a library function is declared."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from batchbus.classad.values import Value

ANY_NUMBER: Final = sys.maxsize


@dataclass(frozen=True, slots=True)
class Function:
    """A call with `least` to `most` arguments is charged for their sizes, and then `apply` gets their values."""

    apply: Callable[..., Value]
    least: int
    most: int
    # It takes the Scope first, to pay for work that is more than linear in its arguments.
    scoped: bool = False
    # False for a function of one argument whose size does not matter to it, so that nothing is charged.
    walks_arguments: bool = True
