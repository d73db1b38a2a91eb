"""One job, with its history and a page of its members."""

from itertools import islice

from batchbus_aggregator.explaining import one_job
from batchbus_aggregator.views import cpus_by_node
from batchbus_aggregator.web.panels.reading import Data, Reading
from batchbus_aggregator.web.query import PAGE_ROWS

_MOST_NODES = 200


async def job_page(reading: Reading) -> Data:
    query, job = reading.query, one_job(reading.model, reading.query.id)
    # The explainer's views have no viewer, and so no command, arguments or environment.
    explanation = reading.explainer.explanation(job, full=True)
    if reading.explainer.needs_estimate(job) and (ahead := reading.forecast.knowing(job)):
        explanation.estimated_start, explanation.estimate = ahead.estimate(job)
    assert explanation.job.detail
    explanation.job.detail.slots = []
    nodes = list(islice(cpus_by_node(job).items(), _MOST_NODES))
    page: Data = {"row": reading.row(job), "explanation": explanation, "nodes": nodes}
    if job.members:
        total = len(job.members.every)
        indices = islice(job.members.every, first := query.first_row(total), first + PAGE_ROWS)
        page["members"] = query.paging(total) | {"rows": await reading.rows((job.id, index) for index in indices)}
    return page
