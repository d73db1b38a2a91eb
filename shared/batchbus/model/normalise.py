"""Normalisation in exact integers: raise to the minimum, round up to the increment, never shrink."""

from collections.abc import Mapping
from fractions import Fraction

from msgspec.structs import replace

from batchbus.model.catalog import Allocation
from batchbus.model.request import Request


def normalise(needs: dict[str, int], allocation: Allocation) -> dict[str, int]:
    result = dict(needs)
    for name in allocation.minimum | allocation.increment:
        minimum = allocation.minimum.get(name, 0)
        amount = max(needs.get(name, 0), minimum)
        step = allocation.increment.get(name, minimum)
        if allocation.calculator == "memory":
            step = (step or minimum) if name == "mem" else 0
        rounded = -(-amount // step) * step if step else amount
        # The maximum caps the rounding. An amount above it is refused at admission.
        rounded = min(rounded, max(allocation.maximum.get(name, rounded), amount))
        if rounded or name in needs:
            result[name] = rounded
    return result


def above_maximum(needs: dict[str, int], allocation: Allocation) -> str | None:
    """The first resource of which a chunk asks more than it may have."""
    return next((name for name, most in allocation.maximum.items() if needs.get(name, 0) > most), None)


def share_of(amounts: Mapping[str, int], share: Fraction, steps: Mapping[str, int]) -> dict[str, int]:
    """Multiplied, and normalised down to whole steps."""
    exact = ((name, amount * share.numerator // share.denominator) for name, amount in amounts.items())
    return {name: amount - amount % (steps.get(name) or 1) for name, amount in exact}


def normalise_request(request: Request, allocation: Allocation) -> Request:
    if not allocation.minimum and not allocation.increment:
        return request
    return replace(request, chunks=[replace(c, needs=normalise(c.needs, allocation)) for c in request.chunks])
