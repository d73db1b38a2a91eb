"""Decides what a fault in a round costs, so that the same round can be tried again without it."""

from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from batchbus.faults import OnFault, Part, fault_in_words
from batchbus.messages import events
from batchbus.messages.job_batch import Bundle, Entry
from batchbus.messages.node_protocol import Report
from batchbus.model.job import Job, JobKey, Spec, SystemHold
from batchbus.model.request import Chunk, Request
from batchbus.scheduling.blame import Blamed
from batchbus.state.cluster import State

Key = TypeVar("Key")
_SET_ASIDE_SECONDS = 60
_MOST_ALIKE = 3  # Once this many jobs with one owner and request have each broken a pass, the rest are held with them.
_MOST_IN_A_ROW = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60


class Quarantine:
    """Every fault puts something more aside, so a round is tried only so often. Times are monotonic."""

    def __init__(self, on_fault: OnFault) -> None:
        self.commands: dict[int, events.Failed] = {}  # What stands in for a command, by its place in the round.
        self.holds: dict[int, SystemHold] = {}  # By the job's number.
        self.reservations: dict[int, float] = {}  # Each of these has until when it is set aside.
        self._nodes: dict[str, float] = {}
        self._results: dict[JobKey, float] = {}
        self._node_checks_from: float | None = None
        self._paused_until: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        self._blamed: list[tuple[str, Request]] = []  # Since the last pass that worked.
        self._on_fault = on_fault

    @property
    def passes_paused(self) -> bool:
        return self._paused_until is not None

    @property
    def node_checks_paused(self) -> bool:
        return self._node_checks_from is not None

    def expire(self, now: float) -> None:
        if self._node_checks_from is not None and now >= self._node_checks_from:
            self._node_checks_from = None
        _drop_expired(self.reservations, now)
        _drop_expired(self._nodes, now)
        _drop_expired(self._results, now)
        if self._paused_until is not None and now >= self._paused_until:
            self._paused_until = None

    def round_worked(self) -> None:
        self.commands, self.holds, self._blamed = {}, {}, []
        if not self.passes_paused:
            self._pause = _FIRST_PAUSE_SECONDS

    def allowed(self, node: str, report: Report) -> Report | None:
        if node in self._nodes:
            return None
        if self._results:
            results = [item for item in report.results if (item[0].job, item[0].index) not in self._results]
            return replace(report, results=results)
        return report

    def report_failed(self, node: str, error: Exception, now: float) -> None:
        """A keeper repeats itself, so nothing is lost while it is not listened to."""
        if isinstance(error, Blamed) and isinstance(error.subject, Job):
            self._results[error.subject.key] = now + _SET_ASIDE_SECONDS
            self._record("report", f"the result of job {error.subject.id} waits on node {node}", error)
        else:
            self._nodes[node] = now + _SET_ASIDE_SECONDS
            self._record("report", f"node {node} is not listened to for {_SET_ASIDE_SECONDS} s", error)

    def node_check_failed(self, error: Exception, now: float) -> None:
        self._node_checks_from = now + _SET_ASIDE_SECONDS
        self._record("report", f"silent nodes are not looked for for {_SET_ASIDE_SECONDS} s", error)

    def command_failed(self, place: int, command: events.Command, error: Exception) -> None:
        why, user = fault_in_words(error), command.origin.user or "the planner"
        if not isinstance(command, events.Failed):
            self.commands[place] = events.Failed.of(command, why)
            fate = "has its jobs held" if isinstance(command, events.Submitted) else "was refused"
        elif command.submitted and not command.emptied:
            self.commands[place] = events.Failed(command.origin, why, _emptied(command.submitted), emptied=True)
            fate = "has its jobs ended unstarted"
        else:
            raise error  # Not even a refusal can be decided.
        self._record("command", f"a command of {user} {fate}", error)

    def pass_failed(self, state: State, error: Exception, now: float) -> None:
        subject = error.subject if isinstance(error, Blamed) else None
        if isinstance(subject, int):
            self.reservations[subject] = now + _SET_ASIDE_SECONDS
            self._record("pass", f"the times of R{subject} are not acted on for {_SET_ASIDE_SECONDS} s", error)
        elif subject and not subject.system_hold and len(self._blamed) < _MOST_IN_A_ROW:
            self._hold(subject, state.jobs.values(), error)
        elif self.passes_paused:
            raise error
        else:
            self._paused_until = now + self._pause
            self._record("pass", f"no job starts for {self._pause} s, and commands are still judged", error)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _hold(self, job: Job, others: Iterable[Job], error: Exception) -> None:
        self._blamed.append(kind := (job.origin.user, job.request))
        numbers = {job.id}
        if self._blamed.count(kind) >= _MOST_ALIKE:
            numbers.update(other.id for other in others if other.waits and (other.origin.user, other.request) == kind)
        more = len(numbers - self.holds.keys() - {job.id})
        self.holds |= dict.fromkeys(numbers, SystemHold("fault", fault_in_words(_cause(error))))
        self._record("pass", f"job {job.id} is held" + (f", with {more} like it" if more else ""), error)

    def _record(self, part: Part, cost: str, error: Exception) -> None:
        self._on_fault(part, cost, _cause(error))


def _cause(error: Exception) -> BaseException:
    return error.__cause__ or error if isinstance(error, Blamed) else error


def _drop_expired(deadlines: dict[Key, float], now: float) -> None:
    for key in [key for key, deadline in deadlines.items() if deadline <= now]:
        del deadlines[key]


def _emptied(submitted: events.Submitted) -> events.Submitted:
    """Jobs with the same numbers and names that ask for nothing, so that their owner can be told what happened."""
    bundle = submitted.bundle
    entries = [Entry(Spec(entry.spec.name), 0, None, 0) for entry in bundle.entries]
    return replace(submitted, bundle=Bundle(entries, [Request(bundle.requests[0].queue, [Chunk()])], [b"{}"]))
