"""Keeps the planner's copy of the state, and searches on it in a thread, so that a slow search delays no job."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from batchbus.bus.event_log import Batch
from batchbus.faults import OnFault
from batchbus.messages.events import Decision
from batchbus.state.cluster import State

T = TypeVar("T")


class SearchThread:
    """The state stands still during a search. What is decided meanwhile is folded afterwards."""

    def __init__(self, state: State, on_fault: OnFault) -> None:
        self.state = state
        self._on_fault = on_fault
        self._searching = asyncio.Lock()
        self._unfolded: list[Batch[Decision]] = []

    def follow(self, batch: Batch[Decision]) -> None:
        self._unfolded.append(batch)
        if not self._searching.locked():
            self._fold()

    async def run(self, search: Callable[[], T]) -> T:
        async with self._searching:
            self._fold()
            try:
                return await asyncio.to_thread(search)
            finally:
                self._fold()

    def _fold(self) -> None:
        batches, self._unfolded = self._unfolded, []
        for batch in batches:
            for event in batch.events:
                self.state.follow(event, batch.time, self._on_fault)
