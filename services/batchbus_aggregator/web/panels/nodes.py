"""The node map, and one node."""

import re
from collections import Counter
from functools import lru_cache

from batchbus.model.job import Job, JobKey
from batchbus.model.node import Node
from batchbus.refusal import Code, Refused, quoted
from batchbus_aggregator.views import cpus_by_node, node_view
from batchbus_aggregator.web.panels.reading import Data, Reading

# A cell has room for few stripes when there are many cells.
_MOST_STRIPES = 40_000
_MOST_STRIPES_IN_CELL = 64
_NAME_LETTERS = 40


async def node_map(reading: Reading) -> Data:
    """A node is its name, its state, its cpus, and pairs of a place in `holders` and the cpus that it has there."""
    nodes = sorted(reading.state.nodes.values(), key=lambda node: _natural(node.name))
    most = max(min(_MOST_STRIPES // (len(nodes) or 1), _MOST_STRIPES_IN_CELL), 1)
    holders: dict[tuple[str, str, str], int] = {}
    spread: dict[tuple[JobKey, int], Counter[str]] = {}
    reserved = {
        name for reservation in reading.state.calendar.live.values() for name in reservation.held_at(reading.model.now)
    }

    def cpus_of(job: Job, node: Node) -> int:
        if node.exclusive:
            return node.capacity.get("ncpus", 0)
        if job.run and len(job.run.slots) == 1:
            return job.run.usage.get("ncpus", 0)
        if (key := (job.key, job.attempts)) not in spread:
            spread[key] = cpus_by_node(job)
        return spread[key][node.name]

    cells = []
    for node in nodes:
        await reading.stint.pause()
        stripes: dict[int, int] = {}
        crowded = len(node.jobs) > most
        for job in node.jobs.values():
            user = job.origin.user
            holder = (user, "", "") if crowded else (user, reading.short_id(job), job.spec.name[:_NAME_LETTERS])
            place = holders.setdefault(holder, len(holders))
            stripes[place] = stripes.get(place, 0) + cpus_of(job, node)
        state = "down" if not node.up else "offline" if not node.usable else "reserved" * (node.name in reserved)
        cells.append((node.name, state, node.capacity.get("ncpus", 0), list(stripes.items())))
    return {"holders": list(holders), "nodes": cells}


async def node_page(reading: Reading) -> Data:
    query = reading.query
    if not (node := reading.state.nodes.get(query.id)):
        raise Refused(Code.UNKNOWN_NODE, f"Unknown node {quoted(query.id)}")
    view, keys = node_view(reading.model, node), list(node.jobs)
    return {"node": view, "jobs": query.paging(len(keys)) | {"rows": await reading.rows(query.rows_of(keys))}}


@lru_cache(100_000)
def _natural(name: str) -> str:
    """Puts n2 before n10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
