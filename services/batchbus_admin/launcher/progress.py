"""Says what the launcher is waiting for, once that has taken a while."""

import asyncio
import time

from batchbus_admin.console import note
from batchbus_admin.launcher.children import Child

_FIRST_SECONDS = 4
_AGAIN_SECONDS = 30


class Progress:
    def __init__(self, children: list[Child]) -> None:
        self.awaited = {"the NATS server": "nats-server"}  # In words, each with the child whose log may say why.
        self._children = {child.name: child for child in children}

    async def tell(self) -> None:
        began, told, told_at = time.monotonic(), "", 0.0
        while True:
            await asyncio.sleep(_FIRST_SECONDS)
            text, now = ", ".join(map(self._with_cause, self.awaited)), time.monotonic()
            if text and (text != told or now - told_at > _AGAIN_SECONDS):
                note(f"after {now - began:.0f} s, still waiting for {text}")
                told, told_at = text, now

    def _with_cause(self, awaited: str) -> str:
        trouble = self._children[self.awaited[awaited]].trouble or self._children["nats-server"].trouble
        return f"{awaited} ({trouble})" if trouble else awaited
