"""Work that runs once for all who look, and only while someone does."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any


class Subscribers:
    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]], on_empty: Callable[[], object]) -> None:
        self._work, self._on_empty = work, on_empty
        self._size = 0

    @contextmanager
    def joined(self) -> Iterator[None]:
        if not self._size:
            self._task = asyncio.create_task(self._work())
        self._size += 1
        try:
            yield
        finally:
            self._size -= 1
            if not self._size:
                self._task.cancel()
                self._on_empty()
