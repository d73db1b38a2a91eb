"""Answers the verb logs: finds the node that has a job's output, and grants the job's owner a channel there."""

import asyncio
import os
import secrets
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec

from batchbus import api
from batchbus.bus.connection import Bus
from batchbus.ids import format_id
from batchbus.messages import subjects
from batchbus.messages.channel_grant import Grant, OutputFile
from batchbus.model.job import Job, Spec
from batchbus.model.output_paths import output_path
from batchbus.refusal import Code, Refused
from batchbus.service.rpc import Caller
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews

_WAIT_SECONDS = 5


class LogSources:
    def __init__(self, bus: Bus, follower: Follower) -> None:
        self._bus = bus
        self._follower = follower

    async def find(self, caller: Caller, query: api.LogQuery) -> api.LogSource:
        model = await self._follower.current()
        job = _own_job(model, caller, query.id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while _stage(job) == query.after:
                    await self._follower.change_of(job.id)
                    job = _own_job(model, caller, query.id)
        source = api.LogSource(job.name_on(model.state.catalog.name), _stage(job), JobViews(model).view(job).comment)
        letter = _letter(job.spec, query.stderr)
        if output_path(job.spec, job.origin.workdir, source.id, letter) == os.devnull:
            stream = "error" if query.stderr else "output"
            raise Refused(Code.BAD_VALUE, f"job {source.id} keeps no standard {stream}: it goes to {os.devnull}")
        if job.run is None:
            return source
        source.node = job.run.first_node
        source.node_up = source.node in model.state.nodes and model.state.nodes[source.node].up
        if query.after is None:
            await self._grant(source, _output_file(model, job, source.id, letter))
        return source

    async def _grant(self, source: api.LogSource, output: OutputFile) -> None:
        token = subjects.token(source.node)
        source.verb, source.channel = subjects.channel_verb(token), secrets.token_hex(12)
        await self._bus.publish(subjects.node(token, "grants"), msgspec.msgpack.encode(Grant(source.channel, output)))


def _own_job(model: ReadModel, caller: Caller, job_id: str) -> Job:
    job, indices = model.named(job_id)
    server = model.state.catalog.name
    if job.origin.user != caller.name:
        cause = f"Unauthorized Request {job.name_on(server)}: only its owner, {job.origin.user}, can read its output"
        raise Refused(Code.NOT_ALLOWED, cause)
    if caller.name == "root" and not caller.trusted:
        raise Refused(Code.NOT_ALLOWED, "Unauthorized Request: this gate does not vouch for root")
    if job.members is None:
        return job
    first = next(iter(indices or job.members.every))
    if indices is None or len(indices) > 1:
        fix = f"name one member, like {format_id(job.id, server, first)}"
        raise Refused(Code.BAD_VALUE, f"each member of the array {job.name_on(server)} has its own output", fix)
    return model.member(job, first)


def _output_file(model: ReadModel, job: Job, job_id: str, letter: Literal["o", "e"]) -> OutputFile:
    assert job.run
    file = partial(OutputFile, job.origin.user, job_id, job.spec, job.origin.workdir, letter)
    if job.outcome:
        return file("failed_to_start" if job.outcome.cause == "not_started" else "finished", job.run.started)
    held = model.held_by_node(job)
    if held and held.session:
        return file("running", 0.0)
    # A rerun adds to what the earlier attempts wrote.
    return file("running", job.origin.time if job.rerun else job.run.started)


def _stage(job: Job) -> api.JobStage:
    if job.outcome:
        return api.JobStage("finished", job.attempts)
    return api.JobStage("running" if job.run else "waiting", job.attempts)


def _letter(spec: Spec, stderr: bool) -> Literal["o", "e"]:
    """Of the file that the stream goes to. Joined streams share the one that -j names first."""
    if spec.join == "oe":
        return "o"
    return "e" if stderr or spec.join == "eo" else "o"
