"""What comes before an attempt's processes and after them: the prologue, the epilogue and the tidying up."""

from collections.abc import Callable
from contextlib import suppress

import structlog
from msgspec.structs import replace

from batchbus.model.catalog import NodeScripts
from batchbus.model.job import LIMIT_STATUSES, Outcome
from batchbus.model.resources import BUILT_IN, resource_list
from batchbus.units import format_duration
from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.files import Files
from batchbus_agent.keeper.journal import Epilogue, Record
from batchbus_agent.keeper.site_scripts import run_script
from batchbus_agent.keeper.spawning import Job, gpu_variables
from batchbus_agent.keeper.subprocesses import Subprocesses
from batchbus_agent.keeper.users import CannotStart, find_user, group_name

log = structlog.get_logger()


class PrologueEpilogue:
    def __init__(self, subprocesses: Subprocesses, files: Files, cgroups: Cgroups | None) -> None:
        self._subprocesses = subprocesses
        self._files = files
        self._cgroups = cgroups

    def open(self, job: Job, scripts: NodeScripts, then: Callable[[str], None]) -> bool:
        """True if there is no prologue. Otherwise `then` is told why it failed, or nothing."""
        record = job.record
        if scripts.epilogue:
            record.epilogue = Epilogue(scripts.epilogue, scripts.timeout, _arguments(job))
        # A job whose owner is not known here fails by itself, and must not take the node with it.
        if not scripts.prologue or record.uid < 0:
            record.in_prologue = False
            return True

        def done(failure: str, output: bytes) -> None:
            job.preamble = output
            then(failure)

        command = [scripts.prologue, *_arguments(job)]
        run_script(self._subprocesses, "prologue", command, _variables(record), scripts.timeout, done)
        return False

    def close(self, record: Record, then: Callable[[Outcome], None]) -> None:
        ended = record.ended
        assert ended

        def finish(outcome: Outcome) -> None:
            self._files.untidy.append(record)
            if self._cgroups and not self._cgroups.remove(record.tracking_id):
                log.warning("cannot remove a job's cgroup", job=record.job_id)
            then(outcome)

        def after_epilogue(failure: str, output: bytes) -> None:
            outcome = replace(ended, fault=ended.fault or failure) if failure else ended
            remove = record.remove * ended.succeeded
            self._files.last_words(record, output, _notice(ended), remove, lambda: finish(outcome))

        if (epilogue := record.epilogue) is None or record.uid < 0:
            after_epilogue("", b"")
            return
        job, user, group, name, asked, queue, account = epilogue.arguments
        used = f"cput={format_duration(round(ended.cput))},mem={ended.mem // 1024}kb"
        used += f",walltime={format_duration(round(ended.walltime))}"
        status = str(-1 if ended.exit_status is None else ended.exit_status)
        command = [epilogue.path, job, user, group, name, str(record.session), asked, used, queue, account, status]
        run_script(self._subprocesses, "epilogue", command, _variables(record), epilogue.timeout, after_epilogue)


def _arguments(job: Job) -> list[str]:
    group = ""
    with suppress(CannotStart):
        group = group_name(find_user(job.record.user).group(job.spec.group))
    totals = {name: value for name, value in job.request.totals.items() if name in BUILT_IN}
    asked = ",".join(f"{name}={value}" for name, value in resource_list(BUILT_IN, totals).items())
    spec, record = job.spec, job.record
    return [record.job_id, record.user, group, spec.name, asked, job.request.queue, spec.account or "null"]


def _variables(record: Record) -> dict[str, str]:
    return {"PBS_JOBID": record.job_id} | gpu_variables(record)


def _notice(outcome: Outcome) -> bytes:
    if outcome.cause in LIMIT_STATUSES:
        return f"=>> PBS: job killed: {outcome.detail}\n".encode()
    return f"=>> PBS: job could not start: {outcome.detail}\n".encode() * (outcome.cause == "not_started")
