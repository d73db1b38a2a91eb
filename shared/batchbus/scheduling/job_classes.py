"""The jobs that have nothing of their own in their way, in lines of jobs that are alike."""

import heapq
from collections import defaultdict

from msgspec import Struct

from batchbus.model.job import Job


class Line(Struct, eq=False):
    """Jobs with the same owner, project, priority and request. If the oldest cannot start, none can."""

    key: tuple[str, str, int, int]
    head: Job
    jobs: dict[int, Job] = {}
    numbers: list[int] = []  # A heap, which below its top may still hold jobs that have left.
    parked_on: object = None


class Lines:
    """A line that cannot start until some one thing changes is parked on that thing, and costs nothing meanwhile."""

    def __init__(self) -> None:
        self.awake: dict[Line, None] = {}
        self._lines: dict[tuple[str, str, int, int], Line] = {}
        self._line_of: dict[int, Line] = {}
        self.parked: defaultdict[object, dict[Line, None]] = defaultdict(dict)

    def put(self, job: Job) -> bool:
        """True if that may let a job start."""
        key = job.origin.user, job.spec.project, job.spec.priority, id(job.request)
        if (line := self._line_of.get(job.id)) and line.key == key:
            return False
        left = self.remove(job)
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = Line(key, job)
            self.awake[line] = None
        heapq.heappush(line.numbers, job.id)
        line.jobs[job.id] = job
        self._line_of[job.id] = line
        if job.id < line.head.id:
            line.head = job
        return left or line.parked_on is None

    def remove(self, job: Job) -> bool:
        """True if that may let a job start, as this one may have had the backfill hold."""
        if (line := self._line_of.pop(job.id, None)) is None:
            return False
        del line.jobs[job.id]
        if not line.jobs:
            del self._lines[line.key]
            self._drop(line)
        elif job is line.head:
            while line.numbers[0] not in line.jobs:
                heapq.heappop(line.numbers)
            line.head = line.jobs[line.numbers[0]]
        return line.parked_on is None

    def park(self, line: Line, cause: object) -> None:
        del self.awake[line]
        self.parked[cause][line] = None
        line.parked_on = cause

    def wake(self, cause: object) -> None:
        for line in self.parked.pop(cause, ()):
            line.parked_on = None
            self.awake[line] = None

    def wake_all(self) -> None:
        for cause in list(self.parked):
            self.wake(cause)

    def _drop(self, line: Line) -> None:
        if line.parked_on is None:
            del self.awake[line]
            return
        del self.parked[line.parked_on][line]
        if not self.parked[line.parked_on]:
            del self.parked[line.parked_on]
