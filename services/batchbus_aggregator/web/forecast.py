"""One look-ahead, from which every viewer's estimated starts come."""

import asyncio

from batchbus.model.job import Job
from batchbus_aggregator.explaining import LookAhead
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.web.cpu_budget import SHARE, CpuBudget, Stint
from batchbus_aggregator.web.subscribers import Subscribers
from batchbus_aggregator.web.ticks import Current, changes

_MOST_SECONDS = 3.0
_SHOW_SECONDS = 0.5
_STALE_SECONDS = 60
# It outlasts a viewer's visit to another page, and then its copy of the state is let go.
_KEPT_SECONDS = 60


class Forecast:
    def __init__(self, current: Current, budget: CpuBudget) -> None:
        self.subscribers = Subscribers(self._keep_fresh, self._forget_later)
        self.latest: LookAhead | None = None
        self.version = 0
        self._current, self._budget = current, budget
        self._forgetting: asyncio.TimerHandle | None = None

    def knowing(self, job: Job) -> LookAhead | None:
        return self.latest if self.latest and self.latest.knows(job) else None

    async def _keep_fresh(self) -> None:
        if self._forgetting:
            self._forgetting.cancel()
        async for model in changes(self._current, _STALE_SECONDS):
            if not any(tally.waiting for tally in model.state.shares.users.values()):
                self._publish(None)
                continue
            async with self._budget.stint() as stint:
                try:
                    await self._look_ahead(model, stint)
                except Exception as error:
                    model.on_fault("view", "the web page has no estimates", error)
                    self._publish(None)
            # Or it would take half of the budget for ever.
            await asyncio.sleep(stint.spent / SHARE)

    async def _look_ahead(self, model: ReadModel, stint: Stint) -> None:
        ahead, first, shown = LookAhead(model), self.latest is None, 0.0
        for _ in ahead.steps():
            if stint.spent > _MOST_SECONDS:
                break
            # With nothing older to show, results are shown as they come.
            if first and stint.spent > shown + _SHOW_SECONDS:
                shown = stint.spent
                self._publish(ahead)
            await stint.pause()
        self._publish(ahead)

    def _publish(self, ahead: LookAhead | None) -> None:
        self.version += bool(ahead or self.latest)
        self.latest = ahead

    def _forget_later(self) -> None:
        self._forgetting = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._publish, None)
