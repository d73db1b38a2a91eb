"""Answers the negotiator's calls for proposals."""

from collections import deque

from batchbus.faults import OnFault, fault_in_words
from batchbus.messages.events import Command, Failed, Proposal, ProposalWanted, check_storable_command
from batchbus.state.cluster import State
from batchbus_planner.search.proposing import proposal_for

_MOST_REMEMBERED = 1000


class Proposer:
    """One at a time, as each must see the room that the last one took."""

    def __init__(self, state: State, on_fault: OnFault) -> None:
        self._state = state
        self._on_fault = on_fault
        self._answered: deque[tuple[tuple[str, str], int | None]] = deque(maxlen=_MOST_REMEMBERED)

    def note(self, command: Command) -> None:
        """Of each command that is stored in PLANNED, by this planner or another."""
        if isinstance(command, Proposal):
            self._answered.append((command.origin.request, command.tries))
        elif isinstance(command, Failed):
            self._answered.append((command.origin.request, None))

    def due(self) -> ProposalWanted | None:
        """The oldest call, unless its answer is on its way."""
        for request, wanted in self._state.calendar.wanted.items():
            answered = (request, wanted.tries) in self._answered or (request, None) in self._answered
            return None if answered else wanted
        return None

    def answer(self, wanted: ProposalWanted, now: float) -> Proposal | Failed:
        """It only reads the state, so a fault costs this request and no more."""
        try:
            proposal = proposal_for(self._state, now, wanted.request, wanted.tries)
            check_storable_command(proposal)
        except Exception as error:
            self._on_fault("command", f"a command of {wanted.request.origin.user} was refused", error)
            return Failed(wanted.request.origin, fault_in_words(error))
        return proposal
