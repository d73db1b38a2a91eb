"""When a client tries a request again. Every request that changes something has a key, so that is always safe."""

import os
import time

from batchbus.refusal import Code, Refused

# A service answers within this, or is taken to be gone. A wait adds its own time.
REPLY_SECONDS = 10.0


def new_key() -> str:
    return os.urandom(12).hex()


class Patience:
    """`seconds` defaults to $BATCHBUS_TIMEOUT, or else 30."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is None:
            from batchbus.units import parse_float

            seconds = parse_float(text) if (text := os.environ.get("BATCHBUS_TIMEOUT")) else 30.0
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = 0.02

    def pause_after(self, cause: str, changes: bool) -> float:
        """How long to sleep before the next try. Raises once there has been no answer for too long."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() >= self._deadline:
            raise Refused(Code.UNAVAILABLE, cause, "the request may still take effect: check with qstat" * changes)
        self._pause = min(self._pause * 2, 0.5)
        return self._pause
