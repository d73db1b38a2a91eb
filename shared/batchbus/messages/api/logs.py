"""Requests for a job's output."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from batchbus import limits
from batchbus.messages.api.base import Message

CHECKED_BYTES = 4096


class JobStage(Struct, frozen=True):
    """How far a job has got. Its output is in one place for as long as this stays the same."""

    state: Literal["waiting", "running", "finished"]
    attempt: int


class LogQuery(Message):
    """With `after`, it opens no channel, and waits up to 5 s for the job to leave that stage."""

    id: str
    stderr: bool = False
    after: JobStage | None = None


class LogSource(Struct, omit_defaults=True):
    """`node` is the first of a job that has started. To read `channel`, send exchanges to `verb`."""

    id: str
    stage: JobStage
    comment: str
    node: str = ""
    node_up: bool = False
    verb: str = ""
    channel: str = ""


class LogPosition(Message):
    """Where to go on from, as a line of the channel's input. `checksum` is the CRC-32 of the 4,096 bytes before."""

    offset: Annotated[int, Meta(ge=0, le=limits.LARGEST_NUMBER)] = 0
    checksum: int = 0
