"""The decisions that an administrator would look for in the log."""

from typing import Any

from batchbus.feasibility.pending_reasons import hold_in_words
from batchbus.ids import format_id, reservation_id
from batchbus.messages import events
from batchbus.model.job import SystemHold
from batchbus.model.node import FailingStarts


def log_lines(made: list[events.Decision], server: str) -> list[dict[str, Any]]:
    lines: list[dict[str, Any]] = []
    for event in made:
        if type(event) is events.Started:
            job = format_id(event.job, server, event.index)
            lines.append({"event": "started", "job": job, "node": event.slots[0].node})
        elif type(event) is events.Ended:
            job, outcome = format_id(event.job, server, event.index), event.outcome
            lines.append({"event": "ended", "job": job, "cause": outcome.cause, "exit_status": outcome.exit_status})
        elif line := _rarer(event, server):
            lines.append(line)
    return lines


def _rarer(event: events.Decision, server: str) -> dict[str, Any] | None:
    match event:
        case events.Requeued():
            why = event.retry.setback.in_words() if event.retry else "it was asked for"
            return {"event": "queued again", "job": format_id(event.job, server, event.index), "why": why}
        case events.ResultCame():
            job, outcome = format_id(event.job, server, event.index), event.outcome
            return {"event": "late result", "job": job, "cause": outcome.cause, "exit_status": outcome.exit_status}
        case events.StartsJudged(failing=None):
            return {"event": "node starts jobs again", "node": event.node}
        case events.StartsJudged(failing=FailingStarts() as failing):
            return {
                "event": "node on trial" if failing.on_trial else "node paused",
                "node": event.node,
                "why": failing.why,
            }
        case events.FormatRaised():
            return {"event": "format raised", "format": event.format}
        case events.Held(why=SystemHold() as hold):
            return {"event": "held", "job": format_id(event.job, server), "why": hold_in_words(hold)}
        case events.NodeUp():
            return {"event": "node up", "node": event.node, "fault": event.fault or event.health}
        case events.NodeDown() | events.NodeRemoved():
            return {"event": "node down" if type(event) is events.NodeDown else "node removed", "node": event.node}
        case events.NodeMarked():
            return {
                "event": f"node {'offline' if event.offline else 'online'}",
                "node": event.node,
                "why": event.comment,
            }
        case events.Booked() | events.Rebooked() | events.Unbooked():
            why = "confirmed" if isinstance(event, events.Booked) else event.why
            return {
                "event": "reservation changed",
                "reservation": reservation_id(event.reservation, server),
                "why": why,
            }
        case events.CatalogChanged():
            return {"event": "site changed", "version": event.catalog.version, "user": event.by}
    return None
