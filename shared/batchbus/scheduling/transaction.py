"""The decisions of one round: applied to the state at once, and acted on only when they are stored."""

import math
from collections.abc import Callable

from batchbus.messages import events
from batchbus.model.job import Job, Outcome, SystemHold
from batchbus.state.cluster import State


def system_hold(job: Job, why: SystemHold) -> events.Held:
    return events.Held(job.id, job.holds.removesuffix("s") + "s", "batchbus", why)


class Transaction:
    def __init__(self, state: State | None = None) -> None:
        self.state = state or State()
        self.state.on_change = self._note
        self.now = 0.0
        self.certain = math.inf  # Nothing is destroyed for a time after this, as the clock may be wrong.
        self.events: list[events.Decision] = []
        self.changed: dict[Job, None] = {}
        # Hears of each decision before it is applied. It is set only while this negotiator leads.
        self.watcher: Callable[[events.Decision], None] | None = None
        self.observer: Callable[[events.Decision], None] | None = None  # The same, besides the scheduler.

    def make(self, event: events.Decision) -> None:
        assert self.watcher
        self.watcher(event)
        if self.observer:
            self.observer(event)
        self.state.apply(event, self.now)
        self.events.append(event)

    def end_unstarted(self, job: Job, outcome: Outcome) -> None:
        """Ends a waiting job, or an array's members that wait."""
        if job.members is None:
            self.make(events.Ended(job.id, outcome))
        elif job.members.waiting:
            self.make(events.Dropped(job.id, outcome))

    def hold(self, job: Job, why: SystemHold) -> None:
        self.make(system_hold(job, why))

    def _note(self, job: Job) -> None:
        if self.watcher:
            self.changed[job] = None
