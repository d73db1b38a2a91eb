"""Finds the jobs that end with output which no keeper has given its final name."""

from batchbus.messages import events
from batchbus.model.job import Job
from batchbus.state.cluster import State


def undelivered(state: State, event: events.Decision) -> list[Job]:
    """`state` is as it is before the event. To deliver twice does no harm."""
    if type(event) is events.Ended:
        job = state.running.get((event.job, event.index)) or state.jobs[event.job]
        if job.run is None:
            return [job] if job.rerun else []
        node_away = not state.nodes[job.run.first_node].up
        earlier_output = job.rerun and event.outcome.cause == "deleted"
        return [job] if node_away or event.outcome.setback or job.run.again or earlier_output else []
    if type(event) is events.Dropped:
        array = state.jobs[event.job]
        assert array.members
        return [
            array.member(index)
            for index, past in array.members.requeued.items()
            if past.rerun and index in array.members.waiting and _is_among(index, event.members)
        ]
    return []


def _is_among(index: int, ranges: events.Ranges | None) -> bool:
    return ranges is None or any(index in range(*part) for part in ranges)
