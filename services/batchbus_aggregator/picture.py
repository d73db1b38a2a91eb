"""All that reads are answered from, and how to find jobs in it."""

from collections.abc import Iterator
from itertools import chain

from msgspec import Struct, field

from batchbus import events
from batchbus.api import Happening, SiteVersion
from batchbus.catalog import Catalog
from batchbus.dependencies import Fate
from batchbus.ids import WHOLE, parse_id
from batchbus.indices import Indices
from batchbus.jobs import Job, JobKey
from batchbus.lookup import unknown_job
from batchbus.orders import Attempt, Holding
from batchbus.state import State
from batchbus_aggregator.happenings import Notable, happenings_of


class Picture(Struct):
    state: State
    now: float = 0.0
    undecided: dict[int, Job] = {}  # Acknowledged, and not yet in DECIDED.
    usage: dict[str, dict[Attempt, Holding]] = {}  # From each node's last heartbeat.
    services: dict[str, bool] = field(default_factory=lambda: {"planner": False, "negotiator": False})
    sites: list[tuple[SiteVersion, Catalog]] = []
    # What happened to a job besides its submission, its last start and its end, which its record has.
    happenings: dict[JobKey, list[Happening]] = {}

    def apply(self, event: events.Decision, time: float) -> None:
        if isinstance(event, events.CatalogChanged):
            self.sites.append((SiteVersion(event.catalog.version, time, event.by), event.catalog))
        elif isinstance(event, Notable):
            key = event.job, getattr(event, "index", WHOLE)
            job = self.state.running.get(key) or self.state.jobs[event.job]
            self.happenings.setdefault(key, []).extend(happenings_of(event, job, time))
        self.state.apply(event, time)

    @property
    def last_id(self) -> int:
        return next(reversed(self.undecided), self.state.last_id)

    def job(self, number: int) -> Job | None:
        return self.state.jobs.get(number) or self.state.finished.get(number) or self.undecided.get(number)

    def named(self, text: str) -> tuple[Job, Indices | None]:
        """The job that an id names, and which of its members, if it names any."""
        server = self.state.catalog.name
        number, ranges = parse_id(text, server)
        job = self.job(number)
        if job is None:
            raise unknown_job(number, server)
        if ranges is not None and (job.members is None or not any(i in job.members.every for i in chain(*ranges))):
            raise unknown_job(number, server, ranges[0][0])
        return job, None if ranges is None else Indices(ranges)

    def jobs_from(self, first: int, finished: bool) -> Iterator[Job]:
        state = self.state
        if finished:
            yield from filter(None, map(self.job, range(first, state.last_id + 1)))
        else:
            number = first - 1
            while (number := state.dependencies.fates.find(Fate.LIVE, number + 1)) >= 0:
                yield state.jobs[number]
        yield from (job for job in self.undecided.values() if job.id >= first)

    def held_by_node(self, job: Job) -> Holding | None:
        if job.run is None:
            return None
        return self.usage.get(job.run.slots[0].node, {}).get(Attempt(job.id, job.index, job.attempts))


def member_of(array: Job, index: int) -> Job:
    """One that never started has no record, and gets one made."""
    members = array.members
    assert members and index != WHOLE
    if member := members.running.get(index) or members.finished.get(index):
        return member
    member = array.member(index)
    member.holds, member.unmet = array.holds, array.unmet
    member.outcome = None if index in members.waiting else members.dropped
    return member
