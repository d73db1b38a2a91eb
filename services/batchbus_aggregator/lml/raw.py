"""A snapshot of the whole cluster as LML's objects."""

import time
from collections import Counter, defaultdict
from itertools import chain

from batchbus.limits import MIB
from batchbus.lml.sheets import SYSTEM_TIME, Rows, escaped
from batchbus.model.catalog import Queue
from batchbus.model.node import Node
from batchbus.model.reservation import Reservation
from batchbus_aggregator.lml.jobs import JobRows, account_of, add_step, date
from batchbus_aggregator.read_model import ReadModel

_NODE_KEYS = "node\tid\tncores\tstate\tphysmem\tmemU\tavailmem\tgpus\tfeatures"


def snapshot(model: ReadModel, jobs: JobRows, accounts: bool = False) -> Rows:
    """With `accounts` it has steps and a usermap too, which LLview reads and the schema does not allow."""
    state, now, rows = model.state, model.now, Rows()
    name, clock = state.catalog.name, time.strftime(SYSTEM_TIME, time.localtime(now))
    rows.add("system", "sys1", name, {"hostname": name, "type": "Cluster", "system_time": clock})
    reserved = {track for reservation in state.calendar.live.values() for track in reservation.held_at(now)}
    # An id is never the node's name: one that starts with "gpu" would mark a device.
    rows[_NODE_KEYS] = [
        f"nd{n}\t{_node(node, node.name in reserved)}" for n, node in enumerate(state.nodes.values(), 1)
    ]
    jobs.add(rows, model)
    for reservation in state.calendar.live.values():
        if data := _reservation(reservation, now):
            rows.add("reservation", f"r{reservation.id}", f"R{reservation.id}", data)
    for number, queue in enumerate(state.catalog.queues.values(), 1):
        if not queue.route_to:
            rows.add("class", f"c{number}", queue.name, _class(queue))
    if accounts:
        _add_accounts(rows, model, jobs)
    return rows


def _node(node: Node, reserved: bool) -> str:
    idle = "Reserved" if reserved else "Idle"
    state = "Down" if not node.up else "Drained" if not node.usable else "Running" if node.jobs else idle
    name, has = escaped(node.name), node.capacity
    memory, used, gpus = has.get("mem", 0) // MIB, node.used("mem") // MIB, has.get("ngpus", 0)
    kind = "gpu" if gpus else "cpu"
    return f"{name}\t{name}\t{has.get('ncpus', 0)}\t{state}\t{memory}\t{used}\t{max(memory - used, 0)}\t{gpus}\t{kind}"


def _reservation(reservation: Reservation, now: float) -> dict[str, object]:
    """Its present or next occurrence."""
    ahead = [booking for booking in reservation.bookings if booking.end > now]
    if not ahead:
        return {}
    bookings = [booking for booking in reservation.bookings if booking.occurrence == ahead[0].occurrence]
    start, end = min(booking.start for booking in bookings), max(booking.end for booking in bookings)
    nodes = dict.fromkeys(node for booking in bookings for node in booking.amounts)
    changes: Counter[int] = Counter()
    for booking in bookings:
        cores = sum(amounts.get("ncpus", 0) for amounts in booking.amounts.values())
        changes[booking.start] += cores
        changes[booking.end] -= cores
    definition, held = reservation.definition, 0
    flags = {"MAINT": definition.maintenance is not None, "RECURRING": bool(definition.recurrence)}
    return {
        "resid": f"R{reservation.id}",
        "resname": definition.name or f"R{reservation.id}",
        "state": "ACTIVE" if start <= now else "INACTIVE",
        "starttime": date(start),
        "endtime": date(end),
        "wall": end - start,
        "nodecnt": len(nodes),
        "corecnt": max((held := held + changes[moment]) for moment in sorted(changes)),
        "nodelist": ",".join(nodes),
        "flags": ",".join(flag for flag, is_set in flags.items() if is_set),
        "accounts": ",".join(definition.users),
    }


def _class(queue: Queue) -> dict[str, object]:
    """LLview's classes are limits on jobs, which here belong to queues."""
    data: dict[str, object] = {"name": queue.name, "UsageFactor": "1.0"}
    if "nodect" in queue.max:
        data["max_size"] = queue.max["nodect"]
    if "walltime" in queue.max:
        data["max_wall"] = f"{queue.max['walltime'] / 3600:g}"
    return data


def _add_accounts(rows: Rows, model: ReadModel, jobs: JobRows) -> None:
    for job in chain(model.state.running.values(), jobs.finished.values()):
        add_step(rows, job, jobs.number(job, job.index))
    projects: defaultdict[str, set[str]] = defaultdict(set)
    for job in chain(model.live_jobs(), jobs.finished.values()):
        projects[job.origin.user].add(account_of(job))
    for project, users in model.state.catalog.projects.items():
        for user in users or ():
            projects[user].add(project)
    for number, (user, names) in enumerate(sorted(projects.items()), 1):
        data = {"id": user, "wsaccount": user, "projects": ",".join(sorted(names)), "ts": int(model.now)}
        rows.add("usermap", f"U{number}", user, data)
