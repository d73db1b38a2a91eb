"""For each kind of chunk, the nodes that may have room for it, so that first fit does not pass the full ones again."""

from collections import OrderedDict
from collections.abc import Collection

from batchbus.model.node import Node
from batchbus.model.request import Chunk
from batchbus.placement.first_fit import fits

_MOST_KINDS = 64
_MOST_NEWS = 20_000


class NodeIndex:
    """A node leaves a list when it is found without room, and is back on all of them whenever it gains any."""

    def __init__(self) -> None:
        self._lists: dict[str, tuple[OrderedDict[Node, None], int]] = {}  # Each with how much of the news it has had.
        self._news: list[Node] = []

    def gained_room(self, node: Node) -> None:
        if self._lists:
            self._news.append(node)
            if len(self._news) > _MOST_NEWS:
                self._lists, self._news = {}, []

    def nodes_for(self, chunk: Chunk, kind: str, scattered: bool, open_nodes: Collection[Node]) -> Collection[Node]:
        """All of the open nodes that have room for it, and perhaps other nodes after the first that are enough."""
        nodes, had = self._lists.pop(kind, None) or (OrderedDict.fromkeys(open_nodes), len(self._news))
        if had < len(self._news):
            nodes.update(dict.fromkeys(self._news[had:]))
        self._lists[kind] = nodes, len(self._news)
        if len(self._lists) > _MOST_KINDS:
            del self._lists[next(iter(self._lists))]
        wanted, full = chunk.count, []
        for node in nodes:
            if not (count := node in open_nodes and fits(chunk, node, node.free, 1 if scattered else wanted)):
                full.append(node)
            elif (wanted := wanted - count) <= 0:
                break
        for node in full:
            del nodes[node]
        return nodes
