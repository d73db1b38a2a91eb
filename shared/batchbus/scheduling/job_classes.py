"""The jobs that have nothing of their own in their way, in classes of jobs that are alike."""

import heapq
from collections import defaultdict

from msgspec import Struct

from batchbus.model.job import Job, Kind


class JobClass(Struct, eq=False):
    """Jobs of one kind and priority. If the oldest cannot start, none can."""

    key: tuple[Kind, int]
    head: Job
    jobs: dict[int, Job] = {}
    numbers: list[int] = []  # A heap, which below its top may still hold jobs that have left.
    parked_on: object = None


class JobClasses:
    """A class that cannot start until some one thing changes is parked on that thing, and costs nothing meanwhile."""

    def __init__(self) -> None:
        self.awake: dict[JobClass, None] = {}
        self._classes: dict[tuple[Kind, int], JobClass] = {}
        self._class_of: dict[int, JobClass] = {}
        self.parked: defaultdict[object, dict[JobClass, None]] = defaultdict(dict)

    def put(self, job: Job) -> bool:
        """True if that may let a job start."""
        key = job.kind, job.spec.priority
        if (job_class := self._class_of.get(job.id)) and job_class.key == key:
            return False
        left = self.remove(job)
        if (job_class := self._classes.get(key)) is None:
            job_class = self._classes[key] = JobClass(key, job)
            self.awake[job_class] = None
        heapq.heappush(job_class.numbers, job.id)
        job_class.jobs[job.id] = job
        self._class_of[job.id] = job_class
        if job.id < job_class.head.id:
            job_class.head = job
        return left or job_class.parked_on is None

    def remove(self, job: Job) -> bool:
        """True if that may let a job start, as this one may have been the top job."""
        if (job_class := self._class_of.pop(job.id, None)) is None:
            return False
        del job_class.jobs[job.id]
        if not job_class.jobs:
            del self._classes[job_class.key]
            self._drop(job_class)
        elif job is job_class.head:
            while job_class.numbers[0] not in job_class.jobs:
                heapq.heappop(job_class.numbers)
            job_class.head = job_class.jobs[job_class.numbers[0]]
        return job_class.parked_on is None

    def park(self, job_class: JobClass, cause: object) -> None:
        del self.awake[job_class]
        self.parked[cause][job_class] = None
        job_class.parked_on = cause

    def wake(self, cause: object) -> None:
        for job_class in self.parked.pop(cause, ()):
            job_class.parked_on = None
            self.awake[job_class] = None

    def wake_all(self) -> None:
        for cause in list(self.parked):
            self.wake(cause)

    def _drop(self, job_class: JobClass) -> None:
        if job_class.parked_on is None:
            del self.awake[job_class]
            return
        del self.parked[job_class.parked_on][job_class]
        if not self.parked[job_class.parked_on]:
            del self.parked[job_class.parked_on]
