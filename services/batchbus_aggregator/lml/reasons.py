"""Why jobs wait, in Slurm's words, which are the only ones that LLview knows."""

from batchbus import reasons
from batchbus.jobs import Job
from batchbus.waiting import limit_obstacle, own_obstacle
from batchbus_aggregator.picture import Picture
from batchbus_aggregator.views import JobViews

_NODE_LOOKS = 20_000
_WORDS: dict[type, str] = {
    reasons.Depends: "Dependency",
    reasons.NotBefore: "BeginTime",
    reasons.ArrayFull: "JobArrayTaskLimit",
    reasons.QueueGone: "PartitionInactive",
    reasons.QueueStopped: "PartitionDown",
    reasons.OverQuota: "QOSResourceLimit",
    reasons.SiteRequirements: "QOSResourceLimit",
    reasons.NotInProject: "InvalidAccount",
    reasons.NoMatch: "BadConstraints",
    reasons.BehindHold: "Priority",
    reasons.NotBegun: "Reservation",
    reasons.ReservationFull: "Resources",
    reasons.Reserved: "ReqNodeNotAvail",
    reasons.PoolShort: "Licenses",
    reasons.NoNodes: "NodeDown",
    reasons.NodesAway: "ReqNodeNotAvail",
    reasons.NoRoom: "Resources",
}


class SlurmReasons:
    """For one snapshot. A reason that lies in the nodes takes a look at all of them, so only so many are sought."""

    def __init__(self, picture: Picture) -> None:
        self._picture = picture
        self._views = JobViews(picture)
        self._looks = _NODE_LOOKS // (len(picture.state.nodes) + 10)
        self._shared: dict[tuple[str, str, str, str], str] = {}

    def of(self, job: Job) -> tuple[str, str]:
        """Its reason and its detailed status."""
        picture = self._picture
        if job.holds:
            return ("JobHeldUser", "USER_ON_HOLD") if job.holds == "u" else ("JobHeldAdmin", "SYSTEM_ON_HOLD")
        if own := own_obstacle(job, picture.now):
            return _WORDS[type(own)], "SYSTEM_ON_HOLD" if job.unmet else "QUEUED_ACTIVE"
        if job.id in picture.undecided:
            return "None", "QUEUED_ACTIVE"
        if picture.state.hold and picture.state.hold.job == job.id:
            return "Resources", "QUEUED_ACTIVE"
        key = job.origin.user, job.spec.project, job.request.queue, job.request.shape
        return self._shared.get(key) or self._shared.setdefault(key, self._find(job)), "QUEUED_ACTIVE"

    def _find(self, job: Job) -> str:
        state = self._picture.state
        if limit := limit_obstacle(state, job, self._picture.now):
            return _WORDS[type(limit)]
        if self._looks:
            self._looks -= 1
            return _WORDS.get(type(self._views.reason(job)), "None")
        # Slurm says the same of every job behind the first that it could not start.
        return "Priority" if state.hold else "Resources"
