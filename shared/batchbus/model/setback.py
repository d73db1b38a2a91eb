"""What a node's trouble did to an attempt, and the words for it."""

from typing import Literal

from msgspec import Struct

SetbackCause = Literal[
    # The script did not start.
    "turned_away",  # By the node's fault.
    "prologue",
    "start_failed",  # By the node's fault or the job's.
    "not_started",  # By the job's fault.
    # The part is gone.
    "restarted",
    "restored",
    "removed",
    "shutdown",
    "silent",
]
FAILED_STARTS: tuple[SetbackCause, ...] = ("turned_away", "prologue", "start_failed", "not_started")


class Setback(Struct, frozen=True, omit_defaults=True):
    cause: SetbackCause
    node: str
    detail: str = ""  # The keeper's own words, or the manager who removed the node.
    passing: bool = False  # As in Outcome.

    def in_words(self) -> str:
        match self.cause:
            case "turned_away" | "prologue" | "start_failed" | "not_started":
                return f"on node {self.node} {self.detail}"
            case "restarted":
                return f"node {self.node} restarted"
            case "restored":
                return f"node {self.node} no longer had it after the restore"
            case "removed":
                return f"node {self.node} was removed by {self.detail}"
            case "shutdown":
                return f"node {self.node} was shut down"
            case "silent":
                return f"node {self.node} stopped answering"


class Retry(Struct, frozen=True, omit_defaults=True):
    """Why a job was last queued again, and what its starts have met since it last ran."""

    setback: Setback
    failed_starts: int = 0
    failed_on: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()  # The nodes that it is kept off.
    not_before: int = 0  # If it has no other node to try.
