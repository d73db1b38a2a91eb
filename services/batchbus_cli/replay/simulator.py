"""The negotiator's core with nodes that run nothing, on a clock that the caller moves. The tests build on it too."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from batchbus.clock import Instant
from batchbus.faults import OnFault, reraise
from batchbus.messages import events
from batchbus.messages.formats import FORMAT
from batchbus.messages.node_protocol import AttemptStatus, Report
from batchbus.model.job import Job, Outcome
from batchbus.model.life_cycle import Phase
from batchbus.state.cluster import State
from batchbus_negotiator.core import Negotiator
from batchbus_negotiator.dispatch import attempt_of, is_to_stop

Reports = Sequence[tuple[str, Report]]


class Simulator:
    """A node gets a part ready at once, and empties one that has no script as soon as it is told to.

    The caller says when a script ends.
    """

    def __init__(self, now: float, on_fault: OnFault = reraise) -> None:
        self.now = now
        self.stepped = 0.0  # By how much the clock has jumped, in all.
        self.negotiator = Negotiator(State(), self.instant, 0, on_fault)
        self.incarnations: dict[str, str] = {}
        self.slow: set[str] = set()  # These nodes do nothing by themselves.
        self._challenges: dict[str, str] = {}
        self._with_parts: dict[tuple[int, int], None] = {}  # The running jobs that wait for keepers' moves.

    @property
    def instant(self) -> Instant:
        return Instant(self.now, self.now - self.stepped, self.now)

    def run(
        self, commands: Sequence[events.Command] = (), reports: Reports = (), check_silence: bool = False
    ) -> list[events.Decision]:
        """Rounds, until nothing more happens at this instant."""
        made = self._round(commands, reports, check_silence)
        while True:
            reports = self._prompt_reports()
            if not (reports or self.negotiator.busy):
                return made
            more = self._round((), reports, False)
            if reports and not more and not self.negotiator.busy:
                return made  # They are not listened to.
            made += more

    def heartbeat(
        self, name: str, declared: dict[str, str], incarnation: str, holding: list[AttemptStatus] | None = None
    ) -> Report:
        """Without `holding`, of a node that has all that it should."""
        if holding is None:
            holding = [_status(job, name) for job in self.negotiator.state.nodes[name].jobs.values()]
        answer, sent = self._challenges.get(name, ""), self.instant.monotonic
        return Report(incarnation, holding=holding, declared=declared, answer=answer, sent=sent, format=FORMAT)

    def send_heartbeats(self, heartbeats: Reports) -> list[events.Decision]:
        """As a keeper does, a node that is challenged answers at once."""
        self.incarnations |= {name: report.incarnation for name, report in heartbeats}
        made = self.run(reports=heartbeats)
        answers = [
            (name, replace(report, answer=self._challenges[name]))
            for name, report in heartbeats
            if self._challenges.get(name, report.answer) != report.answer
        ]
        return made + self.run(reports=answers) if answers else made

    def results(self, jobs: Iterable[Job], outcome: Outcome) -> Reports:
        """Of their scripts."""
        reports = []
        for job in jobs:
            assert job.run
            node = job.run.first_node
            reports.append((node, Report(self.incarnations[node], [(attempt_of(job), outcome)])))
        return reports

    def decide(
        self, commands: Sequence[events.Command], reports: Reports, check_silence: bool
    ) -> list[events.Decision]:
        return self.negotiator.round(self.instant, commands, reports, check_silence)

    def store(self, made: list[events.Decision]) -> None:
        """What a service does once a round is decided. Here no order is even packed."""
        self.negotiator.dispatch.pending.clear()

    def _round(
        self, commands: Sequence[events.Command], reports: Reports, check_silence: bool
    ) -> list[events.Decision]:
        made = self.decide(commands, reports, check_silence)
        for name, todo in self.negotiator.dispatch.pending.items():
            if todo.challenge:
                self._challenges[name] = todo.challenge
        for event in made:
            if isinstance(event, events.Started) and event.setup:
                self._with_parts[event.job, event.index] = None
        self.store(made)
        return made

    def _prompt_reports(self) -> Reports:
        state, reports = self.negotiator.state, []
        for key in list(self._with_parts):
            job = state.running.get(key)
            if job is None or job.run is None:
                del self._with_parts[key]
                continue
            for name in job.run.live_nodes:
                if name in self.slow or not state.nodes[name].up:
                    continue
                if is_to_stop(job, name) and (name != job.run.first_node or job.run.held_back):
                    reports.append((name, Report(self.incarnations[name], [(attempt_of(job), Outcome("stopped"))])))
                elif job.run.parts[name].phase is Phase.SETUP:
                    ready = replace(_status(job, name), phase=Phase.RUNNING)
                    reports.append((name, Report(self.incarnations[name], holding=[ready])))
        return reports


def _status(job: Job, node: str) -> AttemptStatus:
    assert job.run
    return AttemptStatus(attempt_of(job), job.run.version, phase=job.run.parts[node].phase)
