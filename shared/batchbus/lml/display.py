"""The node display: the empty machine, and who has which cores, with neighbours that are alike as one range."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from batchbus.lml.sheets import MISSING, Sheet, column, escaped, of_type

FREE = "empty"
_NUMBERED = re.compile(r"([^%&]*[^%&0-9]|)([0-9]{1,9})([^%&0-9]*)")
_PLACE = re.compile(r"\(([^,()]+),([0-9]{1,9})\)")


class _Node(NamedTuple):
    prefix: str
    suffix: str
    digits: int  # 0 if its name has no number.
    number: int
    name: str
    cores: int
    state: str


def node_display(sheets: list[Sheet], display_id: str) -> Iterator[str]:
    title = column(of_type(sheets, "system"), "hostname")[0]
    holders = _holders(of_type(sheets, "job"))
    scheme, data, last = [], [], -1
    for nodes in _series(_nodes(of_type(sheets, "node"))):
        head = nodes[0]
        # An index stands for one node in the whole display, so a series whose numbers are used up lists its names.
        if head.digits and head.number > last:
            first, naming = head.number, f'mask="{head.prefix}%0{head.digits}d{head.suffix}"'
        else:
            first, naming = last + 1, f'map="{",".join(node.name.replace(",", "_") for node in nodes)}"'
        last = first + len(nodes) - 1
        scheme.append(f'  <el1 tagname="node" min="{first}" max="{last}" {naming}>\n')
        if head.cores:
            scheme.append(f'   <el2 tagname="core" min="0" max="{head.cores - 1}" mask="-c%02d"/>\n')
        scheme.append("  </el1>\n")
        for (state, held), alike in groupby(nodes, lambda node: (node.state, holders.get(node.name, []))):
            count = len(list(alike))
            data.append(_range(first, first + count - 1, head.cores, state, held))
            first += count
    if not scheme:
        # The schema has no way to show nothing. This is PTP's.
        scheme, data = ['  <el1 tagname="__empty__" min="0"/>\n'], [f'  <el1 min="0" oid="{FREE}"/>\n']
    yield f'<nodedisplay id="{escaped(display_id)}" title="system: {title}">\n'
    yield f" <scheme>\n{''.join(scheme)} </scheme>\n <data>\n{''.join(data)} </data>\n</nodedisplay>\n"


def _nodes(sheets: list[Sheet]) -> list[_Node]:
    nodes = {}
    for sheet in sheets:
        for oid, name, cores, state in zip(
            sheet.ids, sheet.names, sheet.column("ncores"), sheet.column("state"), strict=True
        ):
            # LLview lists a GPU as a node.
            if not oid.startswith("gpu"):
                prefix, digits, suffix = match.groups() if (match := _NUMBERED.fullmatch(name)) else (name, "", "")
                nodes[name] = _Node(prefix, suffix, len(digits), int(digits or 0), name, _count(cores), state)
    return sorted(nodes.values())


def _series(nodes: list[_Node]) -> Iterator[list[_Node]]:
    """Of one size, and either numbered in a row or not numbered at all."""

    def kind(item: tuple[int, _Node]) -> object:
        position, node = item
        return node.cores, node.digits and (node[:3], node.number - position)

    for _, series in groupby(enumerate(nodes), kind):
        yield [node for _, node in series]


def _holders(jobs: list[Sheet]) -> dict[str, list[tuple[str, int]]]:
    """For each node, its jobs and how many cores each has there."""
    holders = defaultdict(list)
    for sheet in jobs:
        columns = map(sheet.column, ("status", "vnodelist", "nodelist", "totalcores"))
        for oid, status, counted, listed, total in zip(sheet.ids, *columns, strict=True):
            if status == "RUNNING":
                for node, cores in _PLACE.findall(counted) if counted != MISSING else _counted(listed, total):
                    holders[node].append((oid, int(cores)))
    return holders


def _counted(nodelist: str, total: str) -> list[tuple[str, int]]:
    """PTP lists each core's index, and LLview's adapter each node's count."""
    places = [(node, int(number)) for node, number in _PLACE.findall(nodelist)]
    cores = Counter(node for node, _ in places)
    are_counts = len(cores) == len(places) != _count(total) and all(number for _, number in places)
    return places if are_counts else list(cores.items())


def _count(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _range(first: int, last: int, cores: int, state: str, held: list[tuple[str, int]]) -> str:
    head = f'  <el1 min="{first}" max="{last}" status="{state}"'
    usage, parts, used = [], [], 0
    for oid, wanted in held:
        if count := min(wanted, cores - used):
            if count == cores:
                return f'{head} oid="{oid}"/>\n'
            usage.append(f'    <job oid="{oid}" cpucount="{count}"/>\n')
            parts.append(f'   <el2 min="{used}" max="{used + count - 1}" oid="{oid}"/>\n')
            used += count
    if not parts:
        return f'{head} oid="{FREE}"/>\n'
    summary = f'   <usage cpucount="{cores}">\n{"".join(usage)}   </usage>\n'
    return f'{head} oid="{FREE}">\n{summary}{"".join(parts)}  </el1>\n'
