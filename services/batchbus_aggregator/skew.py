"""How far the hosts' clocks are from each other, from the times of day in their pulses and heartbeats."""

import statistics
import time
from collections import deque

_SAMPLES = 3
_FORGET_SECONDS = 15


class Skew:
    def __init__(self) -> None:
        self._heard: dict[str, deque[tuple[float, float]]] = {}  # When, and its time less our monotonic clock's.

    def hear(self, who: str, time_of_day: float) -> None:
        if time_of_day:
            now = time.monotonic()
            self._heard.setdefault(who, deque(maxlen=_SAMPLES)).append((now, time_of_day - now))

    def ahead(self) -> dict[str, float]:
        """By how many seconds each is ahead of the median."""
        lately = time.monotonic() - _FORGET_SECONDS
        self._heard = {who: samples for who, samples in self._heard.items() if samples[-1][0] > lately}
        # A message that was delayed makes its clock seem behind, so the furthest ahead is the truest.
        offsets = {who: max(offset for _, offset in samples) for who, samples in self._heard.items()}
        median = statistics.median_low(offsets.values()) if offsets else 0
        return {who: offset - median for who, offset in offsets.items()}
