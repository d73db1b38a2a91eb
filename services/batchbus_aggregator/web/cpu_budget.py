"""Keeps all the work that viewers cause within a share of the aggregator's time."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

SHARE = 0.1
_MOST_SAVED_SECONDS = 3.0
# Updates leave this much unspent, so that a view that someone has just asked for comes at once.
_KEPT_FOR_NEW_VIEWS = 1.5
_SLICE_SECONDS = 0.01
_BATCH = 1000
_T = TypeVar("_T")


class CpuBudget:
    """Seconds of work. They are earned as time passes, and a few may be saved up."""

    def __init__(self, share: float = SHARE, most_saved: float = _MOST_SAVED_SECONDS) -> None:
        self._share, self._most_saved = share, most_saved
        self._saved, self._counted = most_saved, time.monotonic()
        self._lines = {True: asyncio.Lock(), False: asyncio.Lock()}
        self._urgent = 0  # How many new views wait for a turn. They go first.

    @asynccontextmanager
    async def stint(self, urgent: bool = False) -> AsyncIterator["Stint"]:
        await self.turn(urgent)
        stint = Stint(self, urgent)
        try:
            yield stint
        finally:
            stint.charge()

    def spend(self, seconds: float) -> None:
        self._saved = self._balance() - seconds

    async def turn(self, urgent: bool) -> None:
        floor = 0 if urgent else min(_KEPT_FOR_NEW_VIEWS, self._most_saved / 2)
        self._urgent += urgent
        try:
            async with self._lines[urgent]:
                await asyncio.sleep(0)
                while (short := floor - self._balance()) > 0 or (self._urgent and not urgent):
                    await asyncio.sleep(max(short / self._share, _SLICE_SECONDS))
        finally:
            self._urgent -= urgent

    def _balance(self) -> float:
        now = time.monotonic()
        self._saved, self._counted = min(self._saved + (now - self._counted) * self._share, self._most_saved), now
        return self._saved


class Stint:
    """One piece of work. The state may change at each of its pauses."""

    def __init__(self, budget: CpuBudget, urgent: bool) -> None:
        self.spent = 0.0
        self._budget, self._urgent = budget, urgent
        self._resumed: float | None = time.monotonic()

    def charge(self) -> None:
        if self._resumed is not None:
            self.spent += (seconds := time.monotonic() - self._resumed)
            self._budget.spend(seconds)
            self._resumed = None

    async def pause(self) -> None:
        if self._resumed and time.monotonic() - self._resumed >= _SLICE_SECONDS:
            self.charge()
            await self._budget.turn(self._urgent)
            self._resumed = time.monotonic()

    @asynccontextmanager
    async def aside(self, budget: CpuBudget) -> AsyncIterator[None]:
        """For work on another thread, which is charged to another budget."""
        self.charge()
        async with budget.stint(self._urgent):
            yield
        self._resumed = time.monotonic()

    async def batches(self, items: Sequence[_T]) -> AsyncIterator[Sequence[_T]]:
        for first in range(0, len(items), _BATCH):
            await self.pause()
            yield items[first : first + _BATCH]
