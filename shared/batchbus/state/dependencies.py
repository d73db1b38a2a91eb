"""The part of the state that is about dependencies: how each job ended, and who waits on those that have not."""

from collections.abc import Iterator
from enum import IntEnum

from batchbus.model.job import Dependency, DependencyKind, Job, Outcome


class Fate(IntEnum):
    """All that is remembered of a job where history is not kept."""

    LIVE = 0
    SUCCEEDED = 1
    FAILED = 2
    NEVER_RAN = 3
    SKIPPED = 4  # No job has this number.
    UNKNOWN = 5


_MET_BY: dict[DependencyKind, tuple[Fate, ...]] = {
    "after": (Fate.SUCCEEDED, Fate.FAILED, Fate.UNKNOWN),
    "afterok": (Fate.SUCCEEDED,),
    "afternotok": (Fate.FAILED,),
    "afterany": (Fate.SUCCEEDED, Fate.FAILED, Fate.UNKNOWN),
}
# In format 1, these too were met by a job that never ran.
_ONCE_MET_BY_NEVER_RAN = ("afternotok", "afterany")


def fate_of(job: Job, outcome: Outcome) -> Fate:
    if outcome.succeeded:
        return Fate.SUCCEEDED
    if outcome.cause == "unknown":
        return Fate.UNKNOWN
    ran = bool(job.members.began) if job.members else job.run is not None or job.rerun
    return Fate.FAILED if ran else Fate.NEVER_RAN


class Dependencies:
    """`jobs` is the state's own table of live jobs."""

    def __init__(self, jobs: dict[int, Job]) -> None:
        self.fates = bytearray([Fate.NEVER_RAN])  # By job number. There is no job 0.
        self.format = 1  # Events are folded by the rules under which they were decided.
        self._jobs = jobs
        self.dependents: dict[int, set[Job]] = {}

    def copy_for(self, jobs: dict[int, Job]) -> "Dependencies":
        twin = Dependencies(jobs)
        twin.fates, twin.format = self.fates.copy(), self.format
        for number, dependents in self.dependents.items():
            twin.dependents[number] = {jobs[job.id] for job in dependents if job.id in jobs}
        return twin

    def add_jobs(self, first: int, count: int) -> None:
        self.fates += bytes([Fate.SKIPPED]) * (first - len(self.fates)) + bytes(count)

    def skipped(self, number: int) -> bool:
        return number < len(self.fates) and self.fates[number] == Fate.SKIPPED

    def can_meet(self, dependency: Dependency) -> bool:
        live = dependency.job >= len(self.fates) or dependency.job in self._jobs
        if live or self.in_doubt(dependency):
            return True
        fate = self.fates[dependency.job]
        if self.format == 1 and fate == Fate.NEVER_RAN:
            return dependency.kind in _ONCE_MET_BY_NEVER_RAN
        return fate in _MET_BY[dependency.kind]

    def in_doubt(self, dependency: Dependency) -> bool:
        """Whether it turns on a result that is not known."""
        return self._unknown(dependency.job) and Fate.UNKNOWN not in _MET_BY[dependency.kind]

    def link(self, job: Job) -> None:
        job.unmet = set(job.spec.depend) or None
        for dependency in job.spec.depend:
            self._review(job, dependency)
        self.await_unmet(job)

    def await_unmet(self, job: Job) -> None:
        for dependency in job.unmet or ():
            if dependency.job in self._jobs or self.in_doubt(dependency):
                self.dependents.setdefault(dependency.job, set()).add(job)

    def unlink(self, job: Job) -> None:
        for dependency in job.spec.depend:
            if dependents := self.dependents.get(dependency.job):
                dependents.discard(job)
                if not dependents:
                    del self.dependents[dependency.job]
        job.unmet = job.impossible = None

    def ended(self, job: Job, fate: Fate) -> None:
        if self.format == 1 and fate == Fate.NEVER_RAN and job.attempts:
            fate = Fate.FAILED  # Then, a start that a node turned away counted as a run.
        self.fates[job.id] = fate
        if job.spec.depend:
            self.unlink(job)

    def affected_by(self, number: int) -> Iterator[Job]:
        """The jobs with a dependency that is now met, or never can be, as that job has started or ended."""
        settled = number not in self._jobs and not self._unknown(number)
        dependents = self.dependents.pop(number) if settled else self.dependents[number]
        dependencies = [Dependency(kind, number) for kind in _MET_BY]
        for job in sorted(dependents, key=lambda job: job.id):
            if sum(self._review(job, dependency) for dependency in dependencies):
                yield job

    def _unknown(self, number: int) -> bool:
        return number < len(self.fates) and self.fates[number] == Fate.UNKNOWN

    def _review(self, job: Job, dependency: Dependency) -> bool:
        if not job.unmet or dependency not in job.unmet:
            return False
        other = self._jobs.get(dependency.job)
        if other and not (dependency.kind == "after" and _began(other)):
            return False
        if self.in_doubt(dependency):
            return False
        if self.can_meet(dependency):
            job.unmet.remove(dependency)
        else:
            job.impossible = dependency
        return True


def _began(job: Job) -> bool:
    return bool(job.members.began) if job.members else job.attempts > 0
