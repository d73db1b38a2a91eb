"""Tells a job that a shutdown cut short from one that finished.

Nothing shows who signalled a process, or whether a trap has run. But a shutdown signals the keeper too. So a job was
interrupted if SIGTERM can explain its end, and the keeper had SIGTERM at about that time.
"""

import math
import signal

from batchbus.model.job import GRACE_SECONDS

# The most by which a shutdown's signals to the keeper and to a job are apart.
MOMENT_SECONDS = 1.0
# For a trap to run in. systemd allows 90 s by default.
_LONGEST_SHUTDOWN_SECONDS = 120.0
_SIGNALLED = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM)


def seconds_in_doubt(code: int, handles_sigterm: bool) -> float:
    """For how long a result is held back, in case the keeper's own signal is still on its way."""
    if code in _SIGNALLED:
        return MOMENT_SECONDS
    # This one has most likely finished, and a shutdown that comes meanwhile would have it run again.
    return MOMENT_SECONDS / 3 if handles_sigterm else 0.0


class Shutdown:
    def __init__(self) -> None:
        self.signalled = -math.inf  # When the keeper last had SIGTERM.
        self.certain = False  # It has interrupted a job.
        self.agent_connected = False

    def is_recent(self, now: float) -> bool:
        return now < self.signalled + MOMENT_SECONDS

    def explains(self, started: float, ended: float, handles_sigterm: bool) -> bool:
        """An end that is in doubt."""
        if self.certain:
            reach = _LONGEST_SHUTDOWN_SECONDS
        elif not handles_sigterm:
            reach = 2 * MOMENT_SECONDS
        elif self.agent_connected:
            # A real shutdown stops the agent too, so the signal may have been for the keeper alone.
            reach = GRACE_SECONDS
        else:
            reach = _LONGEST_SHUTDOWN_SECONDS
        return started < self.signalled + MOMENT_SECONDS and ended < self.signalled + reach
