"""An attempt that is under way, as clients see it: its parts, and how far it has come."""

from typing import Literal

from batchbus.feasibility.pending_reasons import first_few
from batchbus.messages.api.jobs import PartView
from batchbus.model.job import DELETED_STATUS, LOST_STATUS, OTHER_NODE_STATUS, RERUN_STATUS, Job, Run
from batchbus.model.life_cycle import Phase
from batchbus.model.setback import Setback
from batchbus.refusal import printable
from batchbus.state.cluster import State
from batchbus_aggregator.read_model import ReadModel


def part_views(model: ReadModel, job: Job) -> list[PartView]:
    assert job.run
    if job.outcome and len(job.run.parts) == 1:
        return [PartView(job.run.first_node, Phase.ENDED, job.outcome.cput, job.outcome.mem)]
    views = []
    for node, part in job.run.parts.items():
        status = None if part.phase is Phase.ENDED else model.status_on(node, job)
        if status:
            views.append(PartView(node, part.phase, status.cput, status.mem, status.cpus, status.gpus))
        else:
            views.append(PartView(node, part.phase, part.cput, part.mem))
    return views


def likely_status(state: State, run: Run) -> int:
    """The exit status of a job that is on its way out. Tools expect one with the state E, and take it for final."""
    own = run.result.exit_status if run.result else None
    if run.stop and (own is None or run.setback):
        return RERUN_STATUS if run.stop.rerun else DELETED_STATUS
    if run.setback and run.setback.node != run.first_node:
        return OTHER_NODE_STATUS
    if own is None or (own == 0 and state.silent_nodes_of(run)):
        return LOST_STATUS
    return own


def stop_cause(run: Run) -> Literal["delete", "rerun", "reservation", "setback"] | None:
    if run.stop is None:
        return "setback" if run.setback else None
    if run.stop.reservation:
        return "reservation"
    return "rerun" if run.stop.rerun else "delete"


def last_setback(job: Job) -> Setback | None:
    if job.outcome and job.outcome.setback:
        return job.outcome.setback
    if job.run and job.run.setback:
        return job.run.setback
    return job.retry.setback if job.retry else None


def progress_in_words(state: State, job: Job, run: Run) -> str:
    """What follows "Job run at ...". It is empty for a job that just runs."""
    text = ""
    if run.stop:
        text = f" and is being stopped for {run.stop.by}"
    elif run.setback:
        text = f" and is being stopped, as {printable(run.setback.in_words())}"
    elif job.phase is Phase.CLEANUP:
        text = " and is being cleaned up"
    elif job.phase is Phase.SETUP:
        unready = [node for node, part in run.parts.items() if part.phase is Phase.SETUP]
        text = f" and is being set up on {first_few(unready)}"
    away = [node for node in run.live_nodes if not state.nodes[node].up]
    if away and len(run.parts) == 1:
        text += "; its node is not answering"
    elif away:
        text += f"; of its nodes, {first_few(away)} {'is' if len(away) == 1 else 'are'} not answering"
    return text
