"""Why jobs wait, in Slurm's words, which are the only ones that LLview knows."""

from batchbus.feasibility import pending_reasons
from batchbus.feasibility.eligibility import limit_obstacle, over_quota, own_obstacle
from batchbus.model.job import Job, Payer
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews

_NODE_LOOKS = 20_000
_WORDS: dict[type, str] = {
    pending_reasons.Depends: "Dependency",
    pending_reasons.NotBefore: "BeginTime",
    pending_reasons.ArrayFull: "JobArrayTaskLimit",
    pending_reasons.QueueGone: "PartitionInactive",
    pending_reasons.QueueStopped: "PartitionDown",
    pending_reasons.OverQuota: "QOSResourceLimit",
    pending_reasons.SiteRequirements: "QOSResourceLimit",
    pending_reasons.NotInProject: "InvalidAccount",
    pending_reasons.NoMatch: "BadConstraints",
    pending_reasons.BehindTopJob: "Priority",
    pending_reasons.RetryLater: "BeginTime",
    pending_reasons.NotBegun: "Reservation",
    pending_reasons.ReservationFull: "Resources",
    pending_reasons.Reserved: "ReqNodeNotAvail",
    pending_reasons.PoolShort: "Licenses",
    pending_reasons.NoNodes: "NodeDown",
    pending_reasons.NodesAway: "ReqNodeNotAvail",
    pending_reasons.NoRoom: "Resources",
}


class SlurmReasons:
    """For one snapshot. A reason that lies in the nodes takes a look at all of them, so only so many are sought."""

    def __init__(self, model: ReadModel) -> None:
        self._model = model
        self._views = JobViews(model)
        self._looks = _NODE_LOOKS // (len(model.state.nodes) + 10)
        self._shared: dict[tuple[Payer, str], str] = {}

    def of(self, job: Job) -> str:
        """Its reason and its detailed status, parted by a tab."""
        try:
            return self._of(job)
        except Exception as error:
            self._model.on_fault("view", f"job {job.id} is shown without its reason", error)
            return "None\tQUEUED_ACTIVE"

    def _of(self, job: Job) -> str:
        model = self._model
        if job.holds:
            return "JobHeldUser\tUSER_ON_HOLD" if job.holds == "u" else "JobHeldAdmin\tSYSTEM_ON_HOLD"
        if own := own_obstacle(job, model.now):
            word = _WORDS.get(type(own), "None")
        elif job.id in model.undecided:
            word = "None"
        elif model.state.top_job and model.state.top_job.job == job.id:
            word = "Resources"
        else:
            key = job.payer, job.request.shape
            word = self._shared.get(key) or self._shared.setdefault(key, self._find(job))
        return f"{word}\t{'SYSTEM_ON_HOLD' if job.unmet else 'QUEUED_ACTIVE'}"

    def _find(self, job: Job) -> str:
        state = self._model.state
        # What whole nodes cost under a quota takes a look at the nodes too.
        costly = job.request.exclusive and state.quotas.accounts(job)
        limit = over_quota(state, job, job.request.usage) if costly else limit_obstacle(state, job, self._model.now)
        if limit:
            return _WORDS.get(type(limit), "None")
        if self._looks:
            self._looks -= 1
            reason = self._views.reason(job)
            while isinstance(reason, pending_reasons.Stranded | pending_reasons.AfterFailedStart):
                reason = reason.reason
            return _WORDS.get(type(reason), "None")
        # Slurm says the same of every job behind the first that it could not start.
        return "Priority" if state.top_job else "Resources"
