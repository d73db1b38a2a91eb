"""The policies: in which order the classes get their turn. docs/scheduling.md gives the reasons for the default's."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Protocol

from batchbus.scheduling.blame import Blame
from batchbus.scheduling.job_classes import JobClass
from batchbus.state.cluster import State
from batchbus.state.fair_share import DAY, HOUR, Tally

_SHORTEST_RUN = 10
_SHARE_WEIGHT = 4
_FLOOD_JOBS = 20
Key = tuple[float, ...]


class Order(Protocol):
    """`open` holds the classes that may still start a job in this pass. A class is offered again until it leaves."""

    def leading(self) -> Iterator[JobClass]:
        """Jobs start in this order, and the first that does not fit is the top job."""

    def backfilling(self) -> Iterator[JobClass]: ...


class ByAge:
    def __init__(self, state: State, open_classes: dict[JobClass, None], now: float) -> None:
        self._open = open_classes
        self._backfills = state.catalog.policy != "fcfs"

    def leading(self) -> Iterator[JobClass]:
        heads = [(job_class.head.id, job_class) for job_class in self._open]
        heapq.heapify(heads)
        while heads:
            job_class = heapq.heappop(heads)[1]
            yield job_class
            if job_class in self._open:
                heapq.heappush(heads, (job_class.head.id, job_class))

    def backfilling(self) -> Iterator[JobClass]:
        return self.leading() if self._backfills else iter(())


class _User:
    """A user's classes in one pass."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.sizes: dict[JobClass, float] = {}
        self.share = 0.0
        self.floods = self.just_started = False


class Fair:
    """Users take turns by their share and the size of their jobs. Priority orders a user's own jobs."""

    def __init__(self, state: State, open_classes: dict[JobClass, None], now: float) -> None:
        self._shares = state.shares
        self._open = open_classes
        self._now = now
        users: dict[str, _User] = {}
        for job_class in open_classes:
            name = job_class.head.origin.user
            user = users.get(name) or users.setdefault(name, _User(state.shares.users[name]))
            with Blame(job_class.head):
                user.sizes[job_class] = self._size(job_class, user.tally)
        self._users = list(users.values())
        for user in self._users:
            self._measure(user)
        self._mean = sum(user.share for user in self._users) / len(self._users)

    def leading(self) -> Iterator[JobClass]:
        """A user earns the turn with their smallest job and spends it on their oldest, so neither starves."""
        return self._turns(lambda user, job_class: 0, self._leading_key)

    def backfilling(self) -> Iterator[JobClass]:
        return self._turns(
            lambda user, job_class: user.sizes[job_class],
            lambda user, job_class, _: self._key(user, user.sizes[job_class]),
        )

    def _turns(
        self, within: Callable[[_User, JobClass], float], between: Callable[[_User, JobClass, float], Key]
    ) -> Iterator[JobClass]:
        def own_entry(user: _User, job_class: JobClass) -> tuple[int, float, int, JobClass]:
            return -job_class.head.spec.priority, within(user, job_class), job_class.head.id, job_class

        turns = []
        for user in self._users:
            if own := [own_entry(user, job_class) for job_class in user.sizes if job_class in self._open]:
                heapq.heapify(own)
                smallest = min(user.sizes[entry[3]] for entry in own)
                turns.append((between(user, own[0][3], smallest), own[0][2], smallest, user, own))
        heapq.heapify(turns)
        while turns:
            _, _, smallest, user, own = heapq.heappop(turns)
            job_class, waiting = heapq.heappop(own)[3], user.tally.waiting
            yield job_class
            if job_class in self._open:
                heapq.heappush(own, own_entry(user, job_class))
            if user.tally.waiting != waiting:
                self._measure(user)
            if own:
                heapq.heappush(turns, (between(user, own[0][3], smallest), own[0][2], smallest, user, own))

    def _leading_key(self, user: _User, oldest: JobClass, smallest: float) -> Key:
        submitted = oldest.head.origin.time
        # Or else an old backlog would take every slot.
        paused = (
            self._hogs(user) and self._now - user.tally.old_job_started < HOUR and user.tally.old_job <= oldest.head.id
        )
        return (0, submitted) if self._now - submitted > DAY and not paused else self._key(user, smallest)

    def _key(self, user: _User, size: float) -> Key:
        return (2, user.share) if self._hogs(user) else (1, size * (1 + _SHARE_WEIGHT * user.share))

    def _hogs(self, user: _User) -> bool:
        return user.floods and (user.just_started or user.share > self._mean)

    def _measure(self, user: _User) -> None:
        present, average, starts = self._shares.lately(user.tally, self._now)
        user.share = (present + average) / 2
        user.floods = user.tally.waiting + starts > _FLOOD_JOBS
        user.just_started = starts >= 0.5

    def _size(self, job_class: JobClass, tally: Tally) -> float:
        """Walltimes are mostly far too long, so the owner's recent runs stand in where they were shorter."""
        request = job_class.head.request
        seconds = min(request.expected_walltime or DAY, tally.usual_run or math.inf)
        return math.sqrt(self._shares.dominant(request.usage)) * max(seconds, _SHORTEST_RUN)


POLICIES: dict[str, Callable[[State, dict[JobClass, None], float], Order]] = {
    "fcfs": ByAge,
    "easy": ByAge,
    "default": Fair,
}
