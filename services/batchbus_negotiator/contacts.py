"""What a term knows of its nodes besides the state, and whether a heartbeat is to be believed."""

import secrets

from msgspec import Struct

from batchbus.messages.node_protocol import SILENCE_SECONDS, Attempt, AttemptStatus, Report
from batchbus.model.job import Job, Outcome
from batchbus.model.node import Node


class NameTaken(Exception):
    """Two machines claim to be one node. Believing both would run its jobs twice."""


class Challenge(Struct, frozen=True):
    token: str
    issued: float


class Contacts(Struct):
    """Times are on our monotonic clock, unless they say otherwise."""

    began: float
    heard: dict[str, float] = {}  # When each last was, unless it counts as silent.
    silent_since: dict[str, float] = {}
    latest: dict[str, float] = {}  # When its newest heartbeat or farewell was sent, on its own clock.
    challenges: dict[str, Challenge] = {}
    parts: dict[str, dict[Attempt, AttemptStatus]] = {}  # As of each node's last heartbeat.

    def is_late(self, name: str, report: Report) -> bool:
        # Only until it counts as silent, as a virtual machine that is rolled back takes its clock with it.
        return name in self.heard and report.sent < self.latest.get(name, 0)

    def check_name(self, node: Node, report: Report) -> None:
        # The same journal on a new boot is the same machine.
        if node.name in self.heard and journal_of(node.incarnation) != journal_of(report.incarnation):
            raise NameTaken(node.name)

    def answers(self, name: str, report: Report, now: float) -> bool:
        """Whether the heartbeat was sent after our challenge, and so cannot be an old one that was held up."""
        challenge = self.challenges.get(name)
        return challenge is not None and report.answer == challenge.token and now <= challenge.issued + SILENCE_SECONDS

    def challenge(self, name: str, now: float) -> str:
        challenge = self.challenges.get(name)
        if challenge is None or now > challenge.issued + SILENCE_SECONDS:
            challenge = self.challenges[name] = Challenge(secrets.token_hex(8), now)
        return challenge.token

    def status(self, job: Job, node: str) -> AttemptStatus | None:
        return self.parts.get(node, {}).get(Attempt(job.id, job.index, job.attempts))

    def last_known(self, job: Job, node: str) -> Outcome:
        """Stands for the result of a part that is gone without one, with what it was last known to have used."""
        status = self.status(job, node)
        return Outcome("stopped", cput=status.cput, mem=status.mem) if status else Outcome("stopped")

    def forget(self, name: str) -> None:
        for table in (self.heard, self.silent_since, self.latest, self.challenges, self.parts):
            table.pop(name, None)


def journal_of(incarnation: str) -> list[str]:
    """An incarnation is a journal's name, a boot's, and how often it has moved to another store."""
    return incarnation.split()[:1]


def boot_of(incarnation: str) -> list[str]:
    return incarnation.split()[1:2]
