"""The state as plain data, for snapshots. What can be worked out from the rest is left out."""

from msgspec import Struct, field
from msgspec.structs import replace

from batchbus.ids import WHOLE
from batchbus.limits import LARGEST_NUMBER
from batchbus.messages.events import CatalogChanged, FormatRaised, NodeUp, ProposalWanted, Restored
from batchbus.messages.lineage import Lineage
from batchbus.model.catalog import Catalog
from batchbus.model.job import TopJob
from batchbus.model.node import FailingStarts, Node
from batchbus.model.reservation import Reservation, Track
from batchbus.model.timeline import Timeline
from batchbus.state.avoidance import avoids_any
from batchbus.state.cluster import State
from batchbus.state.fair_share import Tally
from batchbus.state.job_rows import JobTable


class _Node(Struct, array_like=True):
    told: NodeUp
    up: bool
    offline: bool
    comment: str
    changed: float
    silent: bool = False
    failing: FailingStarts | None = None


class StateImage(Struct):
    time: float
    elected: float
    catalog: Catalog
    nodes: list[_Node]
    open_nodes: list[str]  # Their order decides ties.
    fates: bytes
    jobs: JobTable  # The running members of arrays come last.
    running: list[tuple[int, int]]
    top_job: TopJob | None = field(name="hold")
    tallies: dict[str, Tally]  # Without what is in use.
    reservations: list[Reservation]
    tracks: list[tuple[Track, list[float], dict[str, list[int | str]]]]
    last_reservation: int
    plan_version: int
    store: str = ""
    restored: Restored | None = None
    lineage: Lineage = field(default_factory=Lineage)
    loss: str = ""
    format: int = 1
    awaiting: JobTable | None = None  # Without the arrays that are still live.
    wanted: list[ProposalWanted] = []

    @classmethod
    def of(cls, state: State) -> "StateImage":
        """It shares parts with the state, so encode it before the next event."""
        calendar = state.calendar
        return cls(
            state.time,
            state.elected,
            state.catalog,
            [
                _Node(NodeUp.of(n), n.up, n.offline, n.comment, n.changed, n.silent, n.failing)
                for n in state.nodes.values()
            ],
            [node.name for node in state.open_nodes],
            bytes(state.dependencies.fates),
            JobTable.of([*state.jobs.values(), *(job for job in state.running.values() if job.index >= 0)]),
            list(state.running),
            state.top_job,
            {user: replace(tally, used={}) for user, tally in state.shares.users.items()},
            [*calendar.live.values(), *calendar.ended.values()],
            [(track, steps.times, _storable(steps.loads)) for track, steps in calendar.tracks.items()],
            calendar.last_id,
            calendar.version,
            state.store,
            state.restored,
            state.lineage,
            state.loss,
            state.format,
            JobTable.of(job for job in state.awaiting.values() if job.outcome),
            list(calendar.wanted.values()),
        )

    def state(self) -> State:
        state = State()
        state.apply(CatalogChanged(self.catalog, ""), self.time)
        state.apply(FormatRaised(self.format), self.time)
        for item in self.nodes:
            state.apply(item.told, self.time)
            node = state.nodes[item.told.node]
            node.up, node.offline, node.comment, node.changed = item.up, item.offline, item.comment, item.changed
            node.silent, node.failing = item.silent, item.failing
        state.silent_nodes = {node.name for node in state.nodes.values() if node.silent}
        state.dependencies.fates = bytearray(self.fates)
        for job in self.jobs.jobs(state.shared_request, state.shared_blob):
            if job.index < 0:
                state.jobs[job.id] = job
            elif members := (array := state.jobs[job.id]).members:
                job.environment, members.running[job.index] = array.environment, job
        for job in state.jobs.values():
            state.dependencies.await_unmet(job)
        state.avoiding = {job.id for job in state.jobs.values() if avoids_any(job)}
        for job in self.awaiting.jobs(state.shared_request, state.shared_blob) if self.awaiting else ():
            state.awaiting[job.key] = job
            if job.id in state.jobs:
                state.awaiting[job.id, WHOLE] = state.jobs[job.id]
        for job in state.awaiting.values():
            job.environment = state.awaiting[job.id, WHOLE].environment
        for number, index in self.running:
            job = members.running[index] if (members := state.jobs[number].members) else state.jobs[number]
            assert job.run
            for name in set(job.run.live_nodes) - state.nodes.keys():
                state.nodes.leaving.setdefault(name, Node(name))
            state.occupy(job, job.run, 1)
        state.open_nodes = dict.fromkeys(state.nodes[name] for name in self.open_nodes)
        for user, tally in self.tallies.items():
            state.shares.users[user] = replace(tally, used=state.shares.users[user].used)
        state.store, state.elected, state.top_job = self.store, self.elected, self.top_job
        state.restored, state.lineage, state.loss = self.restored, self.lineage, self.loss
        self._fill_calendar(state)
        return state

    def _fill_calendar(self, state: State) -> None:
        calendar = state.calendar
        for reservation in self.reservations:
            (calendar.ended if reservation.ending else calendar.live)[reservation.id] = reservation
        for track, times, loads in self.tracks:
            steps = calendar.tracks[track] = Timeline()
            steps.times, steps.loads = times, {name: list(map(int, column)) for name, column in loads.items()}
        calendar.wanted = {item.request.origin.request: item for item in self.wanted}
        calendar.last_id, calendar.version = self.last_reservation, self.plan_version


def _storable(loads: dict[str, list[int]]) -> dict[str, list[int | str]]:
    """A sum over many nodes can pass the 64 bits that msgpack has."""
    return {
        name: [load if abs(load) <= LARGEST_NUMBER else str(load) for load in column] for name, column in loads.items()
    }
