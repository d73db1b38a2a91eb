"""The policies: in which order the lines get their turn. docs/scheduling.md gives the reasons for the default's."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Protocol

from batchbus.scheduling.blame import Blame
from batchbus.scheduling.job_classes import Line
from batchbus.state.cluster import State
from batchbus.state.fair_share import DAY, HOUR, Tally

_SHORTEST_RUN = 10
_SHARE_WEIGHT = 4
_FLOOD_JOBS = 20
Key = tuple[float, ...]


class Order(Protocol):
    """`open` holds the lines that may still start a job in this pass. A line is offered again until it leaves."""

    def leading(self) -> Iterator[Line]:
        """Jobs start in this order, and the first that does not fit takes the backfill hold."""

    def backfilling(self) -> Iterator[Line]: ...


class ByAge:
    def __init__(self, state: State, open_lines: dict[Line, None], now: float) -> None:
        self._open = open_lines
        self._backfills = state.catalog.policy != "fcfs"

    def leading(self) -> Iterator[Line]:
        heads = [(line.head.id, line) for line in self._open]
        heapq.heapify(heads)
        while heads:
            line = heapq.heappop(heads)[1]
            yield line
            if line in self._open:
                heapq.heappush(heads, (line.head.id, line))

    def backfilling(self) -> Iterator[Line]:
        return self.leading() if self._backfills else iter(())


class _User:
    """A user's lines in one pass."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.sizes: dict[Line, float] = {}
        self.share = 0.0
        self.floods = self.just_started = False


class Fair:
    """Users take turns by their share and the size of their jobs. Priority orders a user's own jobs."""

    def __init__(self, state: State, open_lines: dict[Line, None], now: float) -> None:
        self._shares = state.shares
        self._open = open_lines
        self._now = now
        users: dict[str, _User] = {}
        for line in open_lines:
            name = line.head.origin.user
            user = users.get(name) or users.setdefault(name, _User(state.shares.users[name]))
            with Blame(line.head):
                user.sizes[line] = self._size(line, user.tally)
        self._users = list(users.values())
        for user in self._users:
            self._measure(user)
        self._mean = sum(user.share for user in self._users) / len(self._users)

    def leading(self) -> Iterator[Line]:
        """A user earns the turn with their smallest job and spends it on their oldest, so neither starves."""
        return self._turns(lambda user, line: 0, self._leading_key)

    def backfilling(self) -> Iterator[Line]:
        return self._turns(lambda user, line: user.sizes[line], lambda user, line, _: self._key(user, user.sizes[line]))

    def _turns(
        self, within: Callable[[_User, Line], float], between: Callable[[_User, Line, float], Key]
    ) -> Iterator[Line]:
        def own_entry(user: _User, line: Line) -> tuple[int, float, int, Line]:
            return -line.head.spec.priority, within(user, line), line.head.id, line

        turns = []
        for user in self._users:
            if own := [own_entry(user, line) for line in user.sizes if line in self._open]:
                heapq.heapify(own)
                smallest = min(user.sizes[entry[3]] for entry in own)
                turns.append((between(user, own[0][3], smallest), own[0][2], smallest, user, own))
        heapq.heapify(turns)
        while turns:
            _, _, smallest, user, own = heapq.heappop(turns)
            line, waiting = heapq.heappop(own)[3], user.tally.waiting
            yield line
            if line in self._open:
                heapq.heappush(own, own_entry(user, line))
            if user.tally.waiting != waiting:
                self._measure(user)
            if own:
                heapq.heappush(turns, (between(user, own[0][3], smallest), own[0][2], smallest, user, own))

    def _leading_key(self, user: _User, oldest: Line, smallest: float) -> Key:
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

    def _size(self, line: Line, tally: Tally) -> float:
        """Walltimes are mostly far too long, so the owner's recent runs stand in where they were shorter."""
        request = line.head.request
        seconds = min(request.expected_walltime or DAY, tally.usual_run or math.inf)
        return math.sqrt(self._shares.dominant(request.usage)) * max(seconds, _SHORTEST_RUN)


POLICIES: dict[str, Callable[[State, dict[Line, None], float], Order]] = {"fcfs": ByAge, "easy": ByAge, "default": Fair}
