"""What the machine tells its shell to do. The journal is written first, and then the rest is done."""

from typing import Any, Literal

from msgspec import Struct

from batchbus.messages.lineage import Mark
from batchbus.messages.node_protocol import Attempt
from batchbus_agent.keeper.core.record import Head, Job, Output, Owner, Record

ScriptKind = Literal["prologue", "epilogue", "health check"]


class Note(Struct, gc=False):
    record: Record
    sync: bool = False


class Forget(Struct):
    attempts: list[Attempt]
    seen: Mark


class Join(Struct):
    """Begins the journal again, for another store."""

    head: Head
    forget: list[Attempt]


class Look(Struct, gc=False):
    """At a part's processes. The answer is Seen."""

    record: Record


class Signal(Struct):
    """To every process of a part."""

    record: Record
    numbers: tuple[int, ...]


class RunScript(Struct):
    """One of the site's. The answer is ScriptEnded."""

    kind: ScriptKind
    command: list[str]
    seconds: int
    record: Record | None = None


class GiveUp(Struct):
    """On a part's task. The answer is Abandoned, unless the task's own comes first."""

    attempt: Attempt


class TellOldKeeper(Struct):
    """A part's terms."""

    record: Record


class Log(Struct, gc=False):
    line: dict[str, Any]


class BaseTask(Struct, tag=True, array_like=True, gc=False):
    """Work that may hang, so a worker does it. It has one answer, which may be Abandoned. A part has one at a time."""


class Prepare(BaseTask):
    """Looks up the owner, and then makes the part's files and its cgroup. The answer is Prepared or NotStarted."""

    attempt: Attempt
    user: str
    group: str
    name: str = ""  # Of its TMPDIR and its files. With none, it only looks up the owner.
    node_file: bytes = b""
    script: bytes | None = None
    tracking_id: int = 0
    cpus: int = 0
    mem: int = 0


class Start(BaseTask):
    """The answer is Started or NotStarted."""

    attempt: Attempt
    owner: Owner
    job: Job
    record: Record


class Search(BaseTask):
    """For what is left of a part that a lost journal had. The answer is Found."""

    attempt: Attempt
    owner: Owner
    job_id: str
    tracking_id: int


class Deliver(BaseTask):
    """The last things that are done to a job's output. The answer is Done, if a part waits for it."""

    attempt: Attempt | None
    owner: Owner | str  # A name is looked up.
    output: Output
    rename: bool = True
    remove: bool = False  # The streams that -R names.
    stdout: bytes = b""  # To add.
    stderr: bytes = b""
    create: bool = False  # The job has failed to start, so its files may not have been made.
    rerun: bool = False


class Tidy(BaseTask):
    """Removes a part's TMPDIR, files and cgroup. The answer is Done, if the part waits for it."""

    attempt: Attempt | None
    tmpdir: str
    files: str
    tracking_id: int


class Probe(BaseTask):
    """Tries what the start of a user's job needs of the node. The answer is Probed."""

    user: str
    attempt: None = None


Task = Prepare | Start | Search | Deliver | Tidy | Probe
Instruction = Note | Forget | Join | Look | Signal | RunScript | GiveUp | TellOldKeeper | Log | Task
