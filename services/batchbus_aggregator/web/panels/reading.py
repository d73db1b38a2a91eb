"""One working-out of one panel, and the rows of jobs that several panels have."""

from collections.abc import Iterable
from typing import Any

from batchbus.ids import WHOLE
from batchbus.model.job import Job, JobKey
from batchbus_aggregator.explaining import Explainer
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import ending
from batchbus_aggregator.web.cpu_budget import CpuBudget, Stint
from batchbus_aggregator.web.forecast import Forecast
from batchbus_aggregator.web.query import Query

Data = dict[str, object]


class Reading:
    def __init__(
        self, model: ReadModel, query: Query, stint: Stint, forecast: Forecast, for_history: CpuBudget
    ) -> None:
        self.model, self.query, self.stint, self.forecast = model, query, stint, forecast
        self.state = model.state
        self.explainer = Explainer(model)
        self._for_history = for_history
        self._words = query.q.lower().split()

    async def history(self, sql: str, values: dict[str, Any]) -> list[Any]:
        async with self.stint.aside(self._for_history):
            return await self.model.archive.slow_query(sql, values)

    def short_id(self, job: Job) -> str:
        return job.name_on("").removesuffix(".")

    def live_jobs(self) -> list[Job]:
        """In the order of their numbers."""
        return [*self.state.jobs.values(), *self.model.undecided.values()]

    def has_words(self, text: str) -> bool:
        text = text.lower()
        return all(word in text for word in self._words)

    def matching(self, jobs: Iterable[Job]) -> Iterable[Job]:
        user, queue, server = self.query.user, self.query.queue, self.state.catalog.name
        if user:
            jobs = (job for job in jobs if job.origin.user == user)
        if queue:
            jobs = (job for job in jobs if job.request.queue == queue)
        if self._words:
            jobs = (job for job in jobs if self.has_words(_searched(job, server)))
        return jobs

    async def rows(self, keys: Iterable[JobKey]) -> list[Data]:
        """A reason can take a look at every node, so each job is looked up afresh after a pause."""
        rows = []
        for number, index in keys:
            await self.stint.pause()
            if job := self.model.job(number):
                rows.append(self.row(job if index == WHOLE else self.model.member(job, index)))
        return rows

    def row(self, job: Job) -> Data:
        views, run, members = self.explainer.views, job.run, job.members
        usage = run.usage if run else job.request.usage
        row: Data = {
            "id": self.short_id(job),
            "name": job.spec.name,
            "user": job.origin.user,
            "queue": job.request.queue,
            "state": views.letter(job),
            "cpus": usage.get("ncpus", 0),
            "gpus": usage.get("ngpus", 0),
            "submitted": job.origin.time,
            "started": run.started if run else members.began if members else 0,
            "walltime": run.walltime if run else job.request.walltime,
        }
        if members:
            row["members"] = {"all": len(members.every), "running": len(members.running), "wait": len(members.waiting)}
        if job.outcome:
            return row | {"ended": job.modified, "failed": not job.outcome.succeeded, "note": ending(job, job.outcome)}
        if run:
            nodes = list(dict.fromkeys(slot.node for slot in run.slots))
            return row | {"node": nodes[0], "nodes": len(nodes)}
        return row | {"note": views.comment(job)} | (self._start(job) if job.waits else {})

    def _start(self, job: Job) -> Data:
        if not self.explainer.needs_estimate(job):
            return {"estimate": "none"}
        if not (ahead := self.forecast.knowing(job)):
            return {"estimate": "pending"}
        if start := ahead.starts.get(job.key):
            return {"estimate": "at", "start": start}
        return {"estimate": "none"} if ahead.has_decided(job) else {"estimate": "after", "start": ahead.reached}


def _searched(job: Job, server: str) -> str:
    spec = job.spec
    return f"{job.name_on(server)} {spec.name} {job.origin.user} {job.request.queue} {spec.project} {spec.account}"
