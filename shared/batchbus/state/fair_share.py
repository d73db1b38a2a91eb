"""What each user has of the cluster, now and lately. Fair share and the cap on waiting jobs read this."""

import math
from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from batchbus.model.job import Job

HOUR, DAY = 3600, 86400
_STARTS_HALF_LIFE = 600


class Tally(Struct):
    used: dict[str, int] = {}
    waiting: int = 0  # Jobs, with each member of an array counted.
    average: float = 0.0  # Of the dominant share, halving each day.
    starts: float = 0.0  # Halving every ten minutes.
    updated: float = 0.0
    usual_run: float = 0.0  # Seconds: a geometric mean in which the latest run counts for half.
    # The oldest job to have started in the last hour or so after waiting a day, and when it did.
    old_job: int = 0
    old_job_started: float = -math.inf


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

    def charge(self, job: Job, usage: Mapping[str, int], sign: int, now: float) -> None:
        tally = self.users[job.origin.user]
        used = tally.used if tally.updated == now else self._as_of(job, now).used
        for name, amount in usage.items():
            used[name] = used.get(name, 0) + sign * amount

    def started(self, job: Job, now: float) -> None:
        tally = self._as_of(job, now)
        tally.waiting -= 1
        tally.starts += 1
        if now - job.origin.time > DAY and (job.id <= tally.old_job or now - tally.old_job_started >= HOUR):
            tally.old_job, tally.old_job_started = job.id, now

    def ran(self, job: Job, seconds: float) -> None:
        tally, seconds = self.users[job.origin.user], max(seconds, 1)
        tally.usual_run = math.sqrt(seconds * (tally.usual_run or seconds))

    def _as_of(self, job: Job, now: float) -> Tally:
        tally = self.users[job.origin.user]
        if tally.updated != now:
            _, tally.average, tally.starts = self.lately(tally, now)
            tally.updated = now
        return tally
