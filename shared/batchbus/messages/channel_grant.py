"""An aggregator's word to a node that a user may open a channel there, and to what."""

from typing import Literal

from msgspec import Struct

from batchbus.model.job import Spec


class OutputFile(Struct, frozen=True):
    """A job's stdout or stderr. Only the node can work out its path, from the owner's home and what is a folder."""

    owner: str
    job_id: str
    spec: Spec
    workdir: str
    letter: Literal["o", "e"]
    state: Literal["running", "finished", "failed_to_start"]
    # A file that has not changed since then may be an earlier job's. It is 0 once the job has surely opened its own.
    started: float


class Grant(Struct, frozen=True):
    channel: str
    output: OutputFile
