"""What the keeper remembers. Other versions read these from the journal, so a new field needs a default."""

from msgspec import Struct

from batchbus.messages.formats import FORMAT
from batchbus.messages.node_protocol import Attempt, Launch, RunLimits
from batchbus.model.job import Outcome, Spec
from batchbus.model.life_cycle import Phase
from batchbus.model.request import Request


class Head(Struct, frozen=True, tag="_Head"):
    """Whose journal it is."""

    journal: str
    boot: str
    format: int = FORMAT
    store: str = ""
    moves: int = 0  # How often it has voided all earlier orders without a reboot.

    @property
    def incarnation(self) -> str:
        name = f"{self.journal} {self.boot}"
        return f"{name} {self.moves}" if self.moves else name


class Output(Struct, frozen=True, gc=False):
    """All that names a job's output files."""

    job_id: str
    workdir: str
    spec: Spec


class Epilogue(Struct, frozen=True):
    path: str
    timeout: int
    arguments: list[str]  # The prologue's.


class Record(Struct, tag="Part", omit_defaults=True, gc=False):
    """An attempt's part on this node. Its last line in the journal is its state."""

    attempt: Attempt
    job_id: str
    terms: RunLimits
    user: str
    tracking_id: int
    phase: Phase = Phase.WAITING
    first: bool = True  # The script runs here.
    rerunnable: bool = True
    rerun: bool = False
    uid: int = -1
    cpus: tuple[int, ...] = ()
    gpus: tuple[int, ...] = ()
    node_gpus: int = 0
    tmpdir: str = ""
    files: str = ""  # The start of the paths of its script and its node file.
    output: Output | None = None  # None if there is nothing to deliver.
    epilogue: Epilogue | None = None
    spawned: bool = False  # Its script may have been started, so it never is again.
    in_old_keeper: bool = False  # It is a child of the keeper of 0.1.0.
    started: float = 0.0  # On the monotonic clock, which all processes of one boot share.
    session: int = 0
    cput: float = 0.0
    mem: int = 0
    stopping: Outcome | None = None  # Why it has been told to go.
    outcome: Outcome | None = None  # From the clean-up on. It is given once the part has ended.


class Job(Struct, frozen=True, gc=False):
    """A launch, with what it names taken out of the bundle. It is kept only until the script starts."""

    server: str
    node: str
    launch: Launch
    spec: Spec
    request: Request
    script: bytes | None
    environment: bytes
    preamble: bytes = b""  # What the prologue wrote.

    @property
    def has_several_nodes(self) -> bool:
        return any(slot.node != self.node for slot in self.launch.slots)

    def amount(self, resource: str) -> int:
        """What it has of this node."""
        chunks, slots = self.request.chunks, self.launch.slots
        return sum(chunks[s.chunk].needs.get(resource, 0) * s.count for s in slots if s.node == self.node)

    def node_file(self) -> bytes:
        """A line for each MPI process, which is one for each chunk unless mpiprocs says more."""
        lines = [(s.node, s.count * self.request.chunks[s.chunk].layout.get("mpiprocs", 1)) for s in self.launch.slots]
        return "".join(f"{node}\n" * count for node, count in lines).encode()


class Owner(Struct, frozen=True, array_like=True, gc=False):
    """A job's user as this node knows them, with the group that the job works in."""

    name: str
    uid: int
    gid: int
    group: str
    groups: tuple[int, ...]
    home: str
    shell: str
