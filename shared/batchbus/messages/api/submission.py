"""Requests that submit or change jobs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from batchbus.messages.api.base import Ids, Key, Message, Text


class Options(Message):
    """What can be set at submit, and changed later. A field that is given beats the script's directive."""

    name: str | None = None
    queue: Text | None = None
    resources: dict[str, str | int | float | bool] | None = None
    stdout: Text | None = None
    stderr: Text | None = None
    join: Literal["oe", "eo", "n"] | None = None
    keep: Text | None = None
    remove: Text | None = None
    shell: Text | None = None
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    group: Text | None = None
    account: Text | None = None
    project: Text | None = None
    priority: int | None = None
    rerunnable: bool | None = None
    exclusive: bool | None = None
    requirements: Text | None = None
    start_after: int | None = None
    depend: str | None = None
    max_running: int | None = None
    run_as: Text | None = None
    mail_points: Text | None = None
    mail_users: Text | None = None
    checkpoint: Text | None = None


class JobRequest(Options):
    """One job: exactly one of `script`, `script_base64` (for a script that is not UTF-8) and `command`."""

    script: str | None = None
    script_base64: bytes | None = None
    command: list[str] | None = None
    hold: bool | None = None
    array: str | None = None
    index_suffix: bool | None = None
    variables: dict[str, str] | None = None
    directory: Text | None = None
    directive_prefix: Annotated[str, Meta(max_length=64)] | None = None
    submit_arguments: Text | None = None


class Submit(Message):
    """All of its jobs are stored, or none is."""

    jobs: list[JobRequest]
    key: Key = ""
    workdir: Text = ""
    host: Text = ""
    environment: dict[str, str] = {}


class Note(Struct, frozen=True):
    """Something that the user should know, of the job at position `job` and any later ones like it."""

    job: int
    message: str


class Accepted(Struct):
    ids: list[str]
    notes: list[Note]


class Preview(Struct):
    """What would become of a job."""

    name: str
    queue: str
    route: list[str]
    rules: list[str]
    asked: dict[str, str]
    resource_list: dict[str, str | int]
    fits: bool
    notes: list[str]


class AlterJob(Message):
    id: str
    changes: Options
    key: Key = ""


class ControlJobs(Message):
    ids: Ids
    key: Key = ""
    force: bool = False
    holds: Annotated[str, Meta(pattern="^[uos]{1,3}$")] = "u"
    signal: Annotated[int, Meta(ge=0, le=64)] = 15
