"""Why the node can take no jobs for now, and the checks by which it comes back."""

import math

from batchbus.model.catalog import NodeScripts
from batchbus_agent.keeper.core.instructions import Instruction, Probe, RunScript

PROBE_SECONDS = 1.0


class Health:
    def __init__(self) -> None:
        self.scripts: NodeScripts | None = None  # None until the first orders.
        self.journal_trouble = ""
        self._start_trouble = ""
        self._user = ""  # Whose job met it.
        self._probe_due = math.inf
        self._probing = False
        self._check_failure: str | None = None  # None until it is known.
        self._check_due = math.inf
        self._checking: NodeScripts | None = None

    @property
    def trouble(self) -> str | None:
        """Empty if there is none, and None until that is known."""
        return self.journal_trouble or self._start_trouble or self._check_failure

    def follow(self, scripts: NodeScripts) -> None:
        self.scripts = scripts
        if scripts.health_check:
            self._check_failure, self._check_due = None, -math.inf
        else:
            self._check_failure, self._check_due = "", math.inf

    def cannot_start_jobs(self, why: str, user: str, now: float) -> None:
        self._start_trouble, self._user = why, user
        self._probe_due = min(self._probe_due, now + PROBE_SECONDS)

    def probed(self, trouble: str, now: float) -> None:
        self._start_trouble, self._probing = trouble, False
        self._probe_due = now + PROBE_SECONDS if trouble else math.inf

    def checked(self, failure: str, began: bool, now: float) -> None:
        # That of a check which the site has since replaced does not count.
        if self.scripts and self._checking is self.scripts:
            self._check_failure = failure
            self._check_due = now + (self.scripts.health_interval if began else PROBE_SECONDS)
        self._checking = None

    def due(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        if now >= self._probe_due and not self._probing:
            self._probing = True
            instructions.append(Probe(self._user))
        if self.scripts and now >= self._check_due and not self._checking:
            self._checking = self.scripts
            instructions.append(RunScript("health check", [self.scripts.health_check], self.scripts.timeout))
        return instructions
