"""Places a request's chunks on nodes, or says what stands in the way."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from msgspec import Struct

from batchbus.model.node import Node
from batchbus.model.request import Chunk, Request, Slot
from batchbus.placement.bin_packing import Bin, TooHard, pack
from batchbus.units import Value

# What a node can give to a job, or None if it can give nothing.
Room = Callable[[Node], Mapping[str, int] | None]


class Shortage(Struct, frozen=True):
    """Only `fitted` of `wanted` chunks have a place. `resource` ruled out the most nodes: `nodes` of them."""

    resource: str
    need: Value
    most: int | None  # The most of it that one of those nodes has, if it is an amount.
    nodes: int
    fitted: int
    wanted: int
    selectors: dict[str, Value] = {}


def free_room(request: Request) -> Room:
    if request.exclusive:
        return lambda node: node.free if node.usable and not node.jobs else None
    return lambda node: node.free if node.usable and not node.exclusive else None


def whole_room(node: Node) -> Mapping[str, int]:
    """For the question whether a job could ever run."""
    return node.capacity


def place(request: Request, nodes: Collection[Node], room: Room) -> list[Slot] | None:
    for group in _groups(request, nodes):
        slots, short = _fill(request, group, room)
        if short is None:
            return slots
        with suppress(TooHard):
            if found := _search(request, group, room):
                return found
    return None


def in_doubt(request: Request, nodes: Collection[Node], room: Room) -> bool:
    """Whether `place` failed by giving up, and not by showing that there is no way."""
    try:
        for group in _groups(request, nodes):
            _search(request, group, room)
    except TooHard:
        return True
    return False


def shortage(request: Request, nodes: Collection[Node], room: Room) -> Shortage:
    """Why `place` fails, in the group of nodes that comes closest."""
    wanted = sum(chunk.count for chunk in request.chunks)
    tries = [(*_fill(request, group, room), group) for group in _groups(request, nodes)]
    if not tries:
        return Shortage(request.place.group, 1, None, len(nodes), 0, wanted, {request.place.group: "any value"})
    slots, short, group = max(tries, key=lambda attempt: sum(slot.count for slot in attempt[0]))
    chunk = request.chunks[short or 0]
    taken = request.amounts(slots)
    packed = request.place.arrangement == "pack"
    needs = {name: request.usage[name] for name in chunk.needs} if packed else chunk.needs
    selectors: Counter[str] = Counter()
    lacking: dict[str, list[int]] = {}
    for node in nodes if packed else group:
        if selector := next(
            filter(None, (mismatch(part, node) for part in (request.chunks if packed else [chunk]))), None
        ):
            selectors[selector] += 1
        elif (has := room(node)) is None or (node.name in taken and request.place.scattered):
            lacking.setdefault("nodes", []).append(0)
        else:
            used = {} if packed else taken.get(node.name, {})
            for name, amount in needs.items():
                if (left := has.get(name, 0) - used.get(name, 0)) < amount:
                    lacking.setdefault(name, []).append(max(left, 0))
    fitted = sum(slot.count for slot in slots)
    # A node that matches and is full says more than one that does not match.
    if lacking:
        name = max(lacking, key=lambda name: len(lacking[name]))
        return Shortage(name, needs.get(name, 1), max(lacking[name]), len(lacking[name]), fitted, wanted)
    # It is the selectors together that no node meets, and of a packed job those of all its chunks.
    picky = request.chunks if packed else [chunk]
    together = {n: value for part in picky for n, value in part.wants.items()}
    together |= {n: [f"^{value}" for value in avoided] for part in picky for n, avoided in part.avoids.items()}
    name, count = selectors.most_common(1)[0] if selectors else ("nodes", 0)
    return Shortage(name, 1, None, count, fitted, wanted, together)


def mismatch(chunk: Chunk, node: Node) -> str | None:
    """The first of a chunk's selectors that the node does not meet."""
    for name, want in chunk.wants.items():
        if not _meets(name, want, node.resources.get(name)):
            return name
    for name, avoided in chunk.avoids.items():
        if _meets(name, avoided, node.resources.get(name)):
            return name
    return None


def _meets(name: str, want: Value, has: Value | None) -> bool:
    if isinstance(want, bool):
        return want == bool(has)
    if isinstance(want, int | float):
        return (has if isinstance(has, int | float) else 0) >= want
    if name == "host":
        return any(_short_host(host) == _short_host(str(has)) for host in _listed(want))
    return has is not None and not set(_listed(want)).isdisjoint(_listed(has))


def _short_host(host: str) -> str:
    return host.lower() if host[:1].isdigit() else host.lower().partition(".")[0]


def _listed(value: Value) -> list[str]:
    return value if isinstance(value, list) else [str(value)]


def groups_of(request: Request, nodes: Collection[Node]) -> Iterable[Collection[Node]]:
    """The sets of nodes that share a value of the resource that the job is grouped by."""
    if not (name := request.place.group):
        return (nodes,)
    by_value: dict[str, list[Node]] = {}
    for node in nodes:
        for value in _listed(node.resources.get(name, [])):
            by_value.setdefault(value, []).append(node)
    return by_value.values()


def _groups(request: Request, nodes: Collection[Node]) -> Iterable[Collection[Node]]:
    """The sets of nodes that could each hold the whole job."""
    groups = groups_of(request, nodes)
    if request.place.arrangement == "pack" and (len(request.chunks) > 1 or request.chunks[0].count > 1):
        return ((node,) for group in groups for node in group)
    return groups


def fits(chunk: Chunk, node: Node, has: Mapping[str, int] | None, most: int) -> int:
    """How many of the chunk fit on the node, up to `most`."""
    if has is None:
        return 0
    for name, amount in chunk.needs.items():
        if amount and (count := has.get(name, 0) // amount) < most:
            if count <= 0:
                return 0
            most = count
    return 0 if (chunk.wants or chunk.avoids) and mismatch(chunk, node) else most


def _fill(request: Request, nodes: Collection[Node], room: Room) -> tuple[list[Slot], int | None]:
    """First fit. Gives the slots found, and the number of the chunk that ran out of room, if one did."""
    scattered = request.place.scattered
    slots: list[Slot] = []
    left: dict[Node, Mapping[str, int] | None] = {}
    for number, candidates in _order(request, nodes, room):
        chunk = request.chunks[number]
        remaining = chunk.count
        for node in candidates:
            has = left[node] if node in left else room(node)
            if count := fits(chunk, node, has, 1 if scattered else remaining):
                slots.append(Slot(node.name, number, count))
                if len(request.chunks) > 1 and has is not None:
                    after = {name: amount - count * chunk.needs.get(name, 0) for name, amount in has.items()}
                    left[node] = None if scattered else after
                if not (remaining := remaining - count):
                    break
        if remaining:
            return slots, number
    # The job starts on the node of its first chunk.
    slots.sort(key=lambda slot: slot.chunk)
    return slots, None


def _search(request: Request, nodes: Collection[Node], room: Room) -> list[Slot] | None:
    """First fit is already exact for chunks that are all alike, and on one node."""
    numbers: dict[str, list[int]] = {}
    for number, kind in enumerate(request.kinds):
        numbers.setdefault(kind, []).append(number)
    if len(numbers) == 1 or len(nodes) == 1:
        return None
    chunks = [request.chunks[alike[0]] for alike in numbers.values()]
    counts = tuple(sum(request.chunks[number].count for number in alike) for alike in numbers.values())
    bins = {}
    for node in nodes:
        has = room(node)
        most = tuple(
            fits(c, node, has, 1 if request.place.scattered else n) for c, n in zip(chunks, counts, strict=True)
        )
        if has and any(most):
            bins[node.name] = Bin(has, most)
    loads = pack([chunk.needs for chunk in chunks], counts, list(bins.values()), request.place.scattered)
    if loads is None:
        return None
    slots, left = [], [chunk.count for chunk in request.chunks]
    for name, load in zip(bins, loads, strict=False):
        for alike, count in zip(numbers.values(), load, strict=True):
            while count:
                slots.append(Slot(name, alike[0], taken := min(count, left[alike[0]])))
                count, left[alike[0]] = count - taken, left[alike[0]] - taken
                if not left[alike[0]]:
                    del alike[0]
    return sorted(slots, key=lambda slot: slot.chunk)


def _order(request: Request, nodes: Collection[Node], room: Room) -> Iterable[tuple[int, Collection[Node]]]:
    """The chunks with the least choice go first, to the nodes that the others have least use for."""
    if len(request.chunks) == 1:
        return ((0, nodes),)
    rooms = [(node, room(node)) for node in nodes]
    choices: dict[str, dict[Node, int]] = {}
    kinds = request.kinds
    for kind, chunk in zip(kinds, request.chunks, strict=True):
        if kind not in choices:
            choices[kind] = {node: count for node, has in rooms if (count := fits(chunk, node, has, 1 << 20))}
    demand = Counter(node for choice in choices.values() for node in choice)
    ranks = {kind: (len(choice), sum(choice.values())) for kind, choice in choices.items()}
    ordered = {kind: sorted(choice, key=demand.__getitem__) for kind, choice in choices.items()}
    return [(number, ordered[kind]) for number, kind in sorted(enumerate(kinds), key=lambda item: ranks[item[1]])]
