"""Names what the scheduler was working on when it raised, so that the fault can cost that and no more."""

from types import TracebackType

from batchbus.messages.formats import BrokenStore
from batchbus.model.job import Job


class Blamed(Exception):
    """Its cause is the fault. `subject` is a job, or a reservation's number."""

    def __init__(self, subject: Job | int) -> None:
        super().__init__(f"while working on {f'job {subject.id}' if isinstance(subject, Job) else f'R{subject}'}")
        self.subject = subject


class Blame:
    """A context. Of nested ones, the innermost counts."""

    __slots__ = ("_subject",)

    def __init__(self, subject: Job | int) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and isinstance(error, Exception) and not isinstance(error, Blamed | BrokenStore):
            raise Blamed(self._subject) from error
