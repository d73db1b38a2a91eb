"""An exact search for a way to put unlike chunks on nodes, for when first fit finds none."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

Counts = tuple[int, ...]
_MOST_KINDS = 16
_MOST_STEPS = 2_000


class Bin(Struct, frozen=True):
    """A node: what it has, and the most of each kind of chunk that it could take if it took no other."""

    has: Mapping[str, int]
    most: Counts


class TooHard(Exception):
    """The search gave up, so it is not known whether the chunks fit."""


def pack(
    needs: Sequence[Mapping[str, int]], counts: Counts, bins: Sequence[Bin], one_each: bool
) -> list[Counts] | None:
    """How many of each kind go in each of the first bins, or None if there is no way."""
    names = sorted({name for need in needs for name in need})

    def demand(left: Counts) -> list[int]:
        amounts = (sum(need.get(name, 0) * count for need, count in zip(needs, left, strict=True)) for name in names)
        return [*left, sum(left), *amounts]

    # All that the bins from each position on could give, in the terms of `demand`.
    supply = [[0] * len(demand(counts))]
    for item in reversed(bins):
        own = [*item.most, 1 if one_each else sum(item.most), *(item.has.get(name, 0) for name in names)]
        supply.append([a + b for a, b in zip(own, supply[-1], strict=True)])
    supply.reverse()

    def hopeless(position: int, left: Counts) -> bool:
        return any(want > have for want, have in zip(demand(left), supply[position], strict=True))

    if hopeless(0, counts):
        return None
    if len(needs) > _MOST_KINDS:
        raise TooHard
    seen: set[tuple[int, Counts]] = set()
    path: list[Counts] = []
    stack = [(counts, _loads(needs, counts, bins[0].has, bins[0].most, one_each))]
    for _ in range(_MOST_STEPS + 4 * len(bins)):
        if not stack:
            return None
        left, loads = stack[-1]
        del path[(position := len(stack)) - 1 :]
        if (load := next(loads, None)) is None:
            stack.pop()
            continue
        path.append(load)
        rest = tuple(count - taken for count, taken in zip(left, load, strict=True))
        if not any(rest):
            return path
        if (position, rest) not in seen and not hopeless(position, rest):
            seen.add((position, rest))
            stack.append((rest, _loads(needs, rest, bins[position].has, bins[position].most, one_each)))
    raise TooHard


def _loads(
    needs: Sequence[Mapping[str, int]], left: Counts, has: Mapping[str, int], most: Counts, one_each: bool
) -> Iterator[Counts]:
    """The ways to fill one bin, fullest in the first kind first. Leaving room for the last kind never helps."""
    need = needs[0]
    top = min(left[0], most[0], *(has.get(name, 0) // amount for name, amount in need.items() if amount))
    if len(needs) == 1:
        yield (top,)
        return
    for count in range(top, -1, -1):
        after = {name: amount - count * need.get(name, 0) for name, amount in has.items()}
        others = (0,) * len(most[1:]) if one_each and count else most[1:]
        for rest in _loads(needs[1:], left[1:], after, others, one_each):
            yield (count, *rest)
