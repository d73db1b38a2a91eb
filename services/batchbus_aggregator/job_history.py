"""The less usual events of a job's life, in words, for its history."""

from typing import assert_never

from batchbus.api import Happening
from batchbus.feasibility.pending_reasons import hold_in_words
from batchbus.messages import events
from batchbus.model.job import Job, Run, SystemHold

Notable = events.Altered | events.Held | events.Stopping | events.Signalled | events.Requeued


def start_of(run: Run) -> Happening:
    nodes = list(run.parts)
    return Happening(
        run.started, f"started on {', '.join(nodes[:5])}" + f" and {len(nodes) - 5} more" * (len(nodes) > 5)
    )


def happenings_of(event: Notable, job: Job, time: float) -> list[Happening]:
    """`job` is as it was before the event."""
    match event:
        case events.Altered() if event.request.queue != job.request.queue:
            text = f"moved from {job.request.queue} to {event.request.queue} by {event.by}"
        case events.Altered():
            old, new = job.request.asked, event.request.asked
            changes = [f"{name}={text}" for name, text in new.items() if old.get(name) != text]
            changes += [
                name for name in job.spec.__struct_fields__ if getattr(job.spec, name) != getattr(event.spec, name)
            ]
            text = f"altered by {event.by}: {', '.join(changes)[:200] or 'no change'}"
        case events.Held(why=SystemHold() as why):
            text = f"held, as {hold_in_words(why)}"
        case events.Held():
            text = f"{'held' if len(event.holds) > len(job.holds) else 'released'} by {event.by}"
        case events.Stopping():
            text = f"told to {'stop and run again' if event.stop.rerun else 'stop'} by {event.stop.by}"
        case events.Signalled():
            text = f"sent signal {event.signal} by {event.by}"
        case events.Requeued():
            assert job.run
            cause = event.retry.setback.in_words() if event.retry else event.why
            again = Happening(time, f"queued again, as {cause}" if cause else "queued again")
            return [start_of(job.run), again] if event.ran else [again]
        case _:
            assert_never(event)
    return [Happening(time, text)]
