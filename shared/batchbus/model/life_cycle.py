"""The phases of a job and of its part on each node, and the one table of the moves between them."""

from enum import StrEnum


class Phase(StrEnum):
    WAITING = "waiting"
    SETUP = "setup"  # A part is made ready: its files and the prologue. A job is here until all of its parts are.
    RUNNING = "running"
    SUSPENDED = "suspended"
    STOPPING = "stopping"  # It has been told to go, and may still have processes.
    CLEANUP = "cleanup"  # The script is over. The epilogue and the delivery of output remain.
    ENDED = "ended"


# A job that is queued again goes back to WAITING. A part never does: the next attempt has new ones.
MOVES: dict[Phase, frozenset[Phase]] = {
    Phase.WAITING: frozenset({Phase.SETUP, Phase.RUNNING, Phase.ENDED}),
    Phase.SETUP: frozenset({Phase.RUNNING, Phase.STOPPING, Phase.CLEANUP, Phase.WAITING, Phase.ENDED}),
    Phase.RUNNING: frozenset({Phase.SUSPENDED, Phase.STOPPING, Phase.CLEANUP, Phase.WAITING, Phase.ENDED}),
    Phase.SUSPENDED: frozenset({Phase.RUNNING, Phase.STOPPING, Phase.CLEANUP, Phase.WAITING, Phase.ENDED}),
    Phase.STOPPING: frozenset({Phase.CLEANUP, Phase.WAITING, Phase.ENDED}),
    Phase.CLEANUP: frozenset({Phase.WAITING, Phase.ENDED}),
    Phase.ENDED: frozenset(),
}


class IllegalMove(Exception):
    pass


def can_move(old: Phase, new: Phase) -> bool:
    return new in MOVES[old]


def moved(old: Phase, new: Phase) -> Phase:
    """Every change of phase goes through this."""
    if new not in MOVES[old]:
        raise IllegalMove(f"nothing goes from the phase {old} to {new}")
    return new
