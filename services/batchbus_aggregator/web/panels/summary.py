"""The cluster in a few figures, which every view has."""

import heapq

from batchbus_aggregator.views import node_counts
from batchbus_aggregator.web.panels.reading import Data, Reading

_RESOURCES = ("ncpus", "mem", "ngpus")
_MOST_USERS = 200


async def summary(reading: Reading) -> Data:
    model, state = reading.model, reading.state
    users = {name: tally for name, tally in state.shares.users.items() if tally.waiting or tally.used.get("jobs")}
    cpus = {name: tally.used.get("ncpus", 0) for name, tally in users.items()}
    return {
        "name": state.catalog.name,
        "now": model.now,
        "nodes": node_counts(model),
        "running": len(state.running),
        "waiting": sum(tally.waiting for tally in users.values()) + len(model.undecided),
        "used": {name: sum(tally.used.get(name, 0) for tally in users.values()) for name in _RESOURCES},
        "capacity": {name: state.shares.capacity.get(name, 0) for name in _RESOURCES},
        "queues": list(state.catalog.queues),
        "user_count": len(users),
        "users": [(name, cpus[name]) for name in heapq.nlargest(_MOST_USERS, cpus, key=cpus.__getitem__)],
    }
