"""A service's time of day, which follows a jump of the machine's clock only once the jump has lasted."""

import math
import time
from collections.abc import Callable

from msgspec import Struct

# Clocks that are this close agree, and a smaller step is no jump.
TOLERANCE_SECONDS = 5.0
SETTLE_SECONDS = 300.0
_TRIM_AFTER_SECONDS = 12 * 3600


class Instant(Struct, frozen=True, gc=False):
    """The time, as a core is told it. Silences and windows are measured by `monotonic`."""

    time: float
    monotonic: float
    certain: float  # What has surely come. It is behind `time` just after a start, if nothing vouches for the clock.

    @classmethod
    def at(cls, moment: float) -> "Instant":
        """In a simulation, whose clock is right."""
        return cls(moment, moment, moment)


def _since_boot() -> float:
    """Unlike time.monotonic it counts a suspend, after which the time of day has not jumped."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Clock:
    """Each clock is known by its offset from the monotonic one, which stays the same until it jumps."""

    def __init__(self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = _since_boot) -> None:
        self._wall = wall
        self._monotonic = monotonic
        self._began = self._steady_since = monotonic()
        self._offset = wall() - self._began  # The one that we go by.
        self._jump: tuple[float, float] | None = None  # The machine's offset while it differs, and since when.
        self._bus_offset: float | None = None
        self._certain_offset = math.inf

    def begin(self, bus_time: float, last_stored: float) -> None:
        """The machine's clock may be wrong from the start. The bus's, and its last write, are all there is to ask."""
        if self._bus_offset is not None:
            return
        self.hear(bus_time)
        own, monotonic = self.now(), self._monotonic()
        if abs(own - bus_time) > TOLERANCE_SECONDS:
            # Of two times that can both be right, the earlier destroys less.
            possible = [moment for moment in (own, bus_time) if moment >= last_stored - TOLERANCE_SECONDS]
            self._offset = min(possible, default=max(own, bus_time)) - monotonic
        if last_stored > 0 and self.now() - last_stored > SETTLE_SECONDS:
            self._certain_offset = last_stored - monotonic

    def hear(self, bus_time: float) -> None:
        self._bus_offset = bus_time - self._monotonic()

    def now(self) -> float:
        wall, monotonic = self._wall(), self._monotonic()
        offset = wall - monotonic
        if abs(offset - self._offset) > TOLERANCE_SECONDS:
            if self._jump is None or abs(offset - self._jump[0]) > TOLERANCE_SECONDS:
                self._jump = offset, monotonic
            if monotonic - self._jump[1] < SETTLE_SECONDS and not self._was_wrong_at_boot(offset, monotonic):
                return monotonic + self._offset
            self._steady_since = monotonic
        self._offset, self._jump = offset, None
        return wall

    def instant(self) -> Instant:
        now, monotonic = self.now(), self._monotonic()
        young = monotonic - self._began < SETTLE_SECONDS
        return Instant(now, monotonic, min(now, monotonic + self._certain_offset) if young else now)

    def surely_older(self, window: float) -> float | None:
        """The time before which all is surely older than the window. None until the clock has been steady for long."""
        now, monotonic = self.now(), self._monotonic()
        if self._jump or self._bus_offset is None or monotonic - self._steady_since < min(window, _TRIM_AFTER_SECONDS):
            return None
        return min(now, monotonic + self._bus_offset) - window

    def _was_wrong_at_boot(self, offset: float, monotonic: float) -> bool:
        """A clock that is put back soon after the start, to the bus's time, was never steady enough to hold on to."""
        agrees = self._bus_offset is not None and abs(offset - self._bus_offset) <= TOLERANCE_SECONDS
        return agrees and offset < self._offset and monotonic - self._began < SETTLE_SECONDS
