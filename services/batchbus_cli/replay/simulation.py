"""Runs arrivals through admission, normalisation and the negotiator, with one node that ends jobs on time."""

import heapq
import math
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from batchbus.limits import LARGEST_NUMBER
from batchbus.messages import events
from batchbus.messages.job_batch import Bundle, Entry
from batchbus.model.catalog import Catalog
from batchbus.model.job import Origin, Outcome, Spec
from batchbus.refusal import Refused
from batchbus.site.rules import Facts
from batchbus_cli.replay.simulator import Simulator
from batchbus_cli.replay.trace import Arrival
from batchbus_router.job_options import charged_project
from batchbus_router.routing import Ask, Routing

_NODE = "machine"
_SUCCESS = Outcome("exit", 0)


class Result(Struct):
    """`runs` has each job that ran, with its start."""

    runs: list[tuple[Arrival, float]] = []
    refused: int = 0
    never_started: int = 0


def simulate(arrivals: list[Arrival], cpus: int, catalog: Catalog, progress: Callable[[int], None]) -> Result:
    """At each instant: ends, then arrivals, then one pass."""
    simulator, routing, result = Simulator(arrivals[0].submit), Routing(catalog), Result()
    state = simulator.negotiator.state
    # A trace tells only of cpus, so the node is short of nothing else.
    plenty = (name for name, resource in catalog.resources.items() if resource.consumable and resource.scope == "chunk")
    declared = dict.fromkeys(plenty, str(LARGEST_NUMBER)) | {"ncpus": str(cpus)}
    simulator.run([events.ApplySite(Origin("root", "", simulator.now), catalog)])
    simulator.send_heartbeats([(_NODE, simulator.heartbeat(_NODE, declared, "journal boot"))])
    waiting: dict[int, Arrival] = {}
    ends: list[tuple[float, int]] = []
    position = 0
    while position < len(arrivals) or ends:
        next_arrival = arrivals[position].submit if position < len(arrivals) else math.inf
        now = simulator.now = min(next_arrival, ends[0][0] if ends else math.inf)
        over, commands = [], list[events.Command]()
        while ends and ends[0][0] <= now:
            over.append(state.jobs[heapq.heappop(ends)[1]])
        while position < len(arrivals) and (arrival := arrivals[position]).submit <= now:
            position += 1
            number = state.last_id + len(commands) + 1
            cap = catalog.waiting_cap(arrival.user)
            queued = (
                state.shares.users[arrival.user].waiting + sum(c.origin.user == arrival.user for c in commands)
                if cap
                else 0
            )
            if not (cap and queued >= (cap.waiting or 0)) and (command := _admit(arrival, number, routing)):
                commands.append(command)
                waiting[number] = arrival
            else:
                result.refused += 1
            progress(1)
        for event in simulator.run(commands, simulator.results(over, _SUCCESS)):
            if isinstance(event, events.Started):
                arrival = waiting.pop(event.job)
                arrival = replace(arrival, run=min(arrival.run, event.walltime or math.inf))
                result.runs.append((arrival, now))
                heapq.heappush(ends, (now + arrival.run, event.job))
    result.never_started = len(waiting)
    return result


def _admit(arrival: Arrival, number: int, routing: Routing) -> events.Submitted | None:
    user = arrival.user
    spec = Spec("replay", project=charged_project("", user, routing.catalog))
    # As few chunks as the site allows, since each is rounded up.
    most = routing.catalog.allocation_for(routing.catalog.default_queue).maximum.get("ncpus") or arrival.cpus
    whole, rest = divmod(arrival.cpus, most)
    ask = Ask((("select", f"{whole}:ncpus={most}+{min(rest, 1)}:ncpus={rest}"), ("walltime", str(arrival.walltime))))
    try:
        routed = routing.route(ask, "", Facts("submit", user, user, project=spec.project))
    except Refused:
        return None
    bundle = Bundle([Entry(spec, 0, None, 0)], [routed.rounded], [b"{}"])
    return events.Submitted(Origin(user, "", arrival.submit), number, bundle, 0)
