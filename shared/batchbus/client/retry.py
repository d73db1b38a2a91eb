"""When a client tries a request again. Every request that changes something has a key, so that is always safe."""

import os
import time

from batchbus.refusal import Code, Refused

# A service answers within this, or is taken to be gone. A wait adds its own time.
REPLY_SECONDS = 10.0
FOR_EVER = float("inf")


def new_key() -> str:
    return os.urandom(12).hex()


class Patience:
    """For one request. `seconds` defaults to $BATCHBUS_TIMEOUT, or else 30, and counts from the first failure."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is None:
            from batchbus.units import parse_float

            text = os.environ.get("BATCHBUS_TIMEOUT")
            seconds = parse_float(text) if text else 30.0
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = 0.02

    def pause_after(self, refused: Refused, changes: bool = False) -> float:
        """How long to sleep before the next try. Raises if the refusal is final, or the outage has lasted too long."""
        if refused.code != Code.UNAVAILABLE:
            raise refused
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() >= self._deadline:
            fix = "the request may still take effect: check with qstat" if changes else refused.fix
            raise Refused(Code.UNAVAILABLE, refused.cause, fix) from None
        self._pause = min(self._pause * 2, 0.5)
        return self._pause
