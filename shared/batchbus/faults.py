"""Bugs in batchbus that a service has contained: logged, counted, and told to the aggregators."""

import time
from collections.abc import Callable
from typing import Literal

import structlog
from msgspec import Struct

from batchbus.refusal import printable

log = structlog.get_logger()
Part = Literal["request", "command", "report", "pass", "orders", "repair", "fold", "view", "snapshot", "history"]
# Told the part of the work that raised, what that has cost, and the error.
OnFault = Callable[[Part, str, BaseException], None]
_LOG_SECONDS = 10


def fault_in_words(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return printable(f"{type(error).__name__}: {error}")[:200]


def reraise(part: Part, cost: str, error: BaseException) -> None:
    """For a simulation, in which a fault would make the result wrong."""
    raise error


class Tally(Struct):
    count: int
    last: str
    age: float  # Of the last, in seconds.


class Faults:
    def __init__(self) -> None:
        self._counts: dict[Part, int] = {}
        self._last: dict[Part, tuple[str, float]] = {}
        self._logged: dict[Part, tuple[str, float]] = {}

    def record(self, part: Part, cost: str, error: BaseException) -> None:
        text, now = f"{cost} ({fault_in_words(error)})", time.monotonic()
        self._counts[part] = self._counts.get(part, 0) + 1
        self._last[part] = text, now
        # One fault may be met for each of a million jobs.
        logged, when = self._logged.get(part, ("", 0.0))
        if logged != text or now - when > _LOG_SECONDS:
            self._logged[part] = text, now
            log.error("fault contained", part=part, cost=cost, error=fault_in_words(error), exc_info=error)

    def tallies(self) -> dict[Part, Tally]:
        now = time.monotonic()
        return {part: Tally(self._counts[part], text, now - when) for part, (text, when) in self._last.items()}
