"""The journal of release 0.1.0, read as today's records."""

from contextlib import suppress

import psutil
from msgspec import Struct
from msgspec.structs import replace

from batchbus.messages.node_protocol import Attempt, RunLimits
from batchbus.model.job import Outcome, Spec
from batchbus.model.life_cycle import Phase
from batchbus_agent.keeper.core.delivery import output_of
from batchbus_agent.keeper.core.record import Epilogue, Record

_RESOURCES = {"walltime": "walltime", "cput": "cput", "memory": "mem"}


class OldRecord(Struct, tag="Record"):
    attempt: Attempt
    job_id: str
    terms: RunLimits
    user: str
    uid: int = -1
    started: float = 0.0
    session: int = 0
    stdout: str = ""
    stderr: str = ""
    remove: str = ""
    tmpdir: str = ""
    files: str = ""
    mark: int = 0
    gpus: tuple[int, ...] = ()
    node_gpus: int = 0
    stopping: Outcome | None = None
    cput: float = 0.0
    mem: int = 0
    in_prologue: bool = False
    epilogue: Epilogue | None = None
    ended: Outcome | None = None  # Its processes are gone, and its epilogue is not over.
    outcome: Outcome | None = None

    def migrated(self) -> Record:
        # Its output was written in place.
        spec = Spec("", stdout=self.stdout or "/dev/null", stderr=self.stderr or "/dev/null", keep="oed")
        outcome = self.outcome or self.ended
        return Record(
            self.attempt,
            self.job_id,
            self.terms,
            self.user,
            self.mark,
            self._phase(),
            uid=self.uid,
            gpus=self.gpus,
            node_gpus=self.node_gpus,
            tmpdir=self.tmpdir,
            files=self.files,
            output=output_of(self.job_id, "", replace(spec, remove=self.remove)),
            epilogue=self.epilogue if self.uid >= 0 else None,
            spawned=not self.in_prologue,
            started=self.started,
            session=self.session,
            cput=self.cput,
            mem=self.mem,
            stopping=migrated_outcome(self.stopping) if self.stopping else None,
            outcome=migrated_outcome(outcome) if outcome else None,
        )

    def _phase(self) -> Phase:
        if self.outcome:
            return Phase.ENDED
        if self.ended:
            return Phase.CLEANUP
        if self.in_prologue:
            return Phase.SETUP
        return Phase.STOPPING if self.stopping else Phase.RUNNING


def migrated_outcome(outcome: Outcome) -> Outcome:
    """That keeper said "lost" of a job whose status it could not learn."""
    if outcome.cause == "lost":
        return replace(outcome, cause="unknown", exit_status=None)
    return replace(outcome, resource=_RESOURCES.get(outcome.cause, ""))


def give_cpus(records: list[Record]) -> None:
    """To live parts, as 0.1.0 set none aside."""
    taken = 0
    for record in records:
        count = _cpus_of(record)
        record.cpus = tuple(range(taken, taken + count))
        taken += count


def _cpus_of(record: Record) -> int:
    """Only its variables say. Of a job on several nodes they do not say how many are here, so it gets the fewest."""
    with suppress(psutil.Error, KeyError, ValueError):
        variables = psutil.Process(record.session).environ() if record.session else {}
        if variables["PBS_JOBID"] == record.job_id and variables["PBS_NUM_NODES"] == "1":
            return min(max(int(variables["PBS_NCPUS"]), 0), 1 << 16)
    return 1
