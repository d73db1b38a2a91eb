"""The typed asyncio client, over NATS."""

import os
import pwd
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from batchbus import api, paths
from batchbus.client.job_output import JobOutput
from batchbus.client.paging import in_parts
from batchbus.client.requests import Requests
from batchbus.client.retry import FOR_EVER, REPLY_SECONDS, new_key
from batchbus.client.transports import ByBus, ByGate
from batchbus.messages.api.lml import LmlPage
from batchbus.messages.credential import Credential
from batchbus.messages.events import Action
from batchbus.pbs.submit_host import Submitter
from batchbus.refusal import Refused

T = TypeVar("T")


class Client:
    """Use it as `async with Client() as client`. Every method raises `Refused`, which names the cause.

    `credential` is a file, by default $BATCHBUS_CREDENTIAL or the user's own in the cluster's folder. A user who has
    none goes through the host's gate, and with `prefer_gate` so does any user of a host that has one. A request that
    gets no answer is repeated, safely, for `timeout` seconds.
    """

    def __init__(
        self, credential: str | Path | None = None, *, timeout: float | None = None, prefer_gate: bool = False
    ) -> None:
        self._transport = _transport(credential, prefer_gate)
        self._requests = Requests(self._transport, timeout)
        self._timeout = timeout
        self._opened = time.monotonic()

    async def __aenter__(self) -> Self:
        await self._transport.open(REPLY_SECONDS if self._timeout is None else max(self._timeout, 1))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()

    async def submit(self, job: api.JobRequest, *, key: str = "", workdir: str | None = None) -> str:
        """Gives the job's id once the job is on disk. Its output goes to `workdir`, by default the current folder."""
        return (await self.submit_many([job], key=key, workdir=workdir)).ids[0]

    async def submit_many(
        self, jobs: Sequence[api.JobRequest], *, key: str = "", workdir: str | None = None
    ) -> api.Accepted:
        """Up to 10,000 jobs, all or none. A second call with the same `key` gets the first one's ids."""
        submitter = Submitter(workdir)
        accepted = await self.request("submit", _submission(submitter, jobs) | {"key": key or new_key()}, api.Accepted)
        accepted.notes[:0] = [api.Note(0, note) for note in submitter.notes]
        return accepted

    async def preview(self, job: api.JobRequest, *, workdir: str | None = None) -> api.Preview:
        """What a submit would do. Nothing is stored."""
        return await self.request("preview", _submission(Submitter(workdir), [job]), api.Preview)

    async def wait(self, *ids: str) -> list[api.JobView]:
        """Gives the jobs once all have finished, however they did. It outlasts any outage."""
        if not ids:
            return []
        waits = self._requests.pages("wait", api.Wait(ids=list(ids)), api.Waited, FOR_EVER)
        return [job async for waited in waits for job in waited.jobs]

    async def wait_all(self) -> api.Waited:
        """Waits for every job that the caller has submitted so far. It outlasts any outage."""
        waits = self._requests.pages("wait", api.Wait(), api.Waited, FOR_EVER)
        (done,) = [waited async for waited in waits if waited.done]
        return done

    async def watch(self, after: api.Cursor | None = None) -> AsyncIterator[api.JobEvent]:
        """The caller's job events, for ever. It outlasts any outage, and misses no end.

        It starts from when this client was made, or after the event that has the cursor `after`.
        """

        def watch() -> api.Watch:
            return api.Watch(after=after, ago=time.monotonic() - self._opened)

        while True:
            watched = await self._requests.ask_afresh("watch", watch, api.Watched, FOR_EVER)
            after = watched.next
            for event in watched.events:
                yield event

    def logs(
        self, job_id: str, *, stderr: bool = False, follow: bool = False, note: Callable[[str], None] = lambda _: None
    ) -> AsyncGenerator[bytes]:
        """The output so far of one of the caller's jobs. With `follow`, up to the job's end, through any outage.

        `note` is told in words why nothing comes, such as that the job still waits.
        """
        return JobOutput(self._requests, api.LogQuery(id=job_id, stderr=stderr), follow, note).read()

    async def usage(self, query: api.UsageQuery | None = None) -> api.Usage:
        return await self.request("usage", query or api.UsageQuery(), api.Usage)

    async def job(self, job_id: str) -> api.JobView:
        """One job, finished or not, with its detail."""
        return await anext(self.jobs(api.JobQuery(ids=[job_id], finished=True, full=True)))

    async def jobs(self, query: api.JobQuery | None = None) -> AsyncIterator[api.JobView]:
        async for page in self._pages("jobs", query or api.JobQuery(), api.JobPage):
            for job in page.jobs:
                yield job

    async def explain(self, job_id: str) -> api.Explanation:
        return await self.request("explain", api.Explain(id=job_id), api.Explanation)

    async def nodes(self) -> list[api.NodeView]:
        return [node async for page in self._pages("nodes", api.NodeQuery(), api.NodePage) for node in page.nodes]

    async def status(self) -> api.Status:
        return await self.request("status", {}, api.Status)

    async def lml(self) -> str:
        return "".join([page.text async for page in self._requests.pages("lml", {}, LmlPage)])

    async def delete(self, *ids: str, force: bool = False) -> None:
        await self._control("delete", ids, force=force)

    async def hold(self, *ids: str) -> None:
        await self._control("hold", ids)

    async def release(self, *ids: str) -> None:
        await self._control("release", ids)

    async def signal(self, number: int, *ids: str) -> None:
        await self._control("signal", ids, signal=int(number))

    async def rerun(self, *ids: str) -> None:
        await self._control("rerun", ids)

    async def alter(self, job_id: str, changes: api.Options) -> None:
        """With `queue` among the changes, it is a move."""
        await self.request("alter", api.AlterJob(id=job_id, changes=changes, key=new_key()), api.Done)

    async def reserve(self, request: api.Reserve) -> api.Reserved:
        """Books, or with `id` updates, or with `dry_run` only shows. A denial is in the result, with its cause."""
        filled = msgspec.structs.replace(
            request, key=request.key or new_key(), host=request.host or os.uname().nodename
        )
        return await self.request("reserve", filled, api.Reserved)

    async def reservations(self, *ids: str, finished: bool = False) -> list[api.ReservationView]:
        query = api.ReservationQuery(ids=list(ids) or None, finished=finished)
        return [
            item async for page in self._pages("reservations", query, api.ReservationPage) for item in page.reservations
        ]

    async def unreserve(self, *ids: str) -> None:
        done = await self.request("unreserve", api.Unreserve(ids=list(ids), key=new_key()), api.Done)
        if done.refusals:
            raise done.refusals[0].refused()

    async def apply_site(self, source: str, condor_config: str | None = None) -> None:
        """`condor_config` is the text of the file that the site file names."""
        message = api.ApplySiteFile(source=source, condor_config=condor_config, key=new_key())
        await self.request("apply", message, api.Done)

    async def request(self, verb: str, message: object, reply: type[T]) -> T:
        """Sends any message of docs/api.md."""
        return await self._requests.ask(verb, message, reply)

    async def _pages(self, verb: str, query: api.Message, kind: type[Any]) -> AsyncIterator[Any]:
        async for page in self._requests.pages(verb, query, kind):
            if page.refusals:
                raise page.refusals[0].refused()
            yield page

    async def _control(self, action: Action, ids: Sequence[str], **fields: Any) -> None:
        """Acts on every job that it can, and then raises the first refusal."""
        if not ids:
            return
        refusals = []
        for part in in_parts(action, {"ids": ids} | fields):
            done = await self.request(action, api.ControlJobs(key=new_key(), **part), api.Done)
            refusals += done.refusals
        if refusals:
            raise refusals[0].refused()


def _transport(credential: str | Path | None, prefer_gate: bool) -> ByBus | ByGate:
    has_gate = os.path.exists(paths.nearest_gate())
    if prefer_gate and has_gate:
        return ByGate()
    if named := credential or os.environ.get("BATCHBUS_CREDENTIAL"):
        return ByBus(Credential.read(named))
    own = paths.credential_file(f"user-{pwd.getpwuid(os.getuid()).pw_name}")
    return ByGate() if has_gate and not os.path.exists(own) else ByBus(Credential.read(own))


def _submission(submitter: Submitter, jobs: Sequence[api.JobRequest]) -> dict[str, Any]:
    prepared = []
    for position, job in enumerate(jobs):
        try:
            prepared.append(submitter.prepare(msgspec.to_builtins(job, builtin_types=[bytes]))[0])
        except Refused as refused:
            refused.job = position
            raise
    return {"jobs": prepared} | submitter.context()
