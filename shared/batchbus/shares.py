"""What each user has of the cluster, now and lately. Fair share and the cap on waiting jobs read this."""

import math
from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from batchbus.jobs import Job

DAY = 86400
_STARTS_HALF_LIFE = 600


class Tally(Struct):
    used: dict[str, int] = {}
    waiting: int = 0  # Jobs, with each member of an array counted.
    average: float = 0.0  # Of the dominant share, halving each day.
    starts: float = 0.0  # Halving every ten minutes.
    updated: float = 0.0
    usual_run: float = 0.0  # Seconds: a geometric mean in which the latest run counts for half.
    old_job_started: float = -math.inf  # When a job that had waited a day last started.


class Shares:
    def __init__(self) -> None:
        self.users: defaultdict[str, Tally] = defaultdict(Tally)
        self.capacity: dict[str, int] = {}

    def add_capacity(self, amounts: Mapping[str, int], sign: int) -> None:
        for name, amount in amounts.items():
            self.capacity[name] = self.capacity.get(name, 0) + sign * amount

    def dominant(self, amounts: Mapping[str, int]) -> float:
        """The largest fraction of any one resource of the cluster."""
        largest = 0.0
        for name, amount in amounts.items():
            if (total := self.capacity.get(name, 0)) > 0 and amount > largest * total:
                largest = amount / total
        return largest

    def lately(self, tally: Tally, now: float) -> tuple[float, float, float]:
        """A user's dominant share now, its recent average, and their recent starts."""
        present, elapsed = self.dominant(tally.used), max(now - tally.updated, 0)
        average = present + (tally.average - present) * 0.5 ** (elapsed / DAY)
        return present, average, tally.starts * 0.5 ** (elapsed / _STARTS_HALF_LIFE)

    def charge(self, job: Job, sign: int, now: float) -> None:
        tally = self.users[job.origin.user]
        if tally.updated != now:
            _, tally.average, tally.starts = self.lately(tally, now)
            tally.updated = now
        used = tally.used
        for name, amount in job.request.usage.items():
            used[name] = used.get(name, 0) + sign * amount
        if sign > 0:
            tally.starts += 1
            if now - job.origin.time > DAY:
                tally.old_job_started = now
        elif job.run:
            ran = max(now - job.run.started, 1)
            tally.usual_run = math.sqrt(ran * (tally.usual_run or ran))
