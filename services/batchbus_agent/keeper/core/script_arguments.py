"""What the prologue and the epilogue are called with, as in PBS."""

from batchbus.model.job import Outcome
from batchbus.model.resources import BUILT_IN, resource_list
from batchbus.units import format_duration
from batchbus_agent.keeper.core.record import Epilogue, Job, Record


def prologue_arguments(record: Record, job: Job, group: str) -> list[str]:
    totals = {name: value for name, value in job.request.totals.items() if name in BUILT_IN}
    asked = ",".join(f"{name}={value}" for name, value in resource_list(BUILT_IN, totals).items())
    return [record.job_id, record.user, group, job.spec.name, asked, job.request.queue, job.spec.account or "null"]


def epilogue_command(epilogue: Epilogue, session: int, outcome: Outcome) -> list[str]:
    job_id, user, group, name, asked, queue, account = epilogue.arguments
    used = f"cput={format_duration(round(outcome.cput))},mem={outcome.mem // 1024}kb"
    used += f",walltime={format_duration(round(outcome.walltime))}"
    status = str(-1 if outcome.exit_status is None else outcome.exit_status)
    return [epilogue.path, job_id, user, group, name, str(session), asked, used, queue, account, status]
