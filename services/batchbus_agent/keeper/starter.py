"""Gets jobs' processes started as their owners.

Another user's jobs are spawned by a starter: a child that has become that user for good, before it touches any path.
It takes all of that user's jobs that came together, as a fork costs several spawns. When it exits they pass to the
keeper, which is their reaper.
"""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.files import Files
from batchbus_agent.keeper.spawning import Job, Spawned, spawn
from batchbus_agent.keeper.subprocesses import Done, Subprocesses
from batchbus_agent.keeper.users import CannotStart, User, find_user

_STARTER_SECONDS = 120
_STARTER_JOBS = 64
_SPAWNED = msgspec.json.Decoder(Spawned)


class Starter:
    """`on_spawn` hears once of each job."""

    def __init__(
        self,
        subprocesses: Subprocesses,
        files: Files,
        cgroups: Cgroups | None,
        on_spawn: Callable[[Job, Spawned], None],
    ) -> None:
        self._subprocesses = subprocesses
        self._files = files
        self._cgroups = cgroups
        self._on_spawn = on_spawn

    def start(self, jobs: list[Job]) -> None:
        batches: dict[tuple[User, int], list[Job]] = {}
        for job in jobs:
            try:
                user = find_user(job.record.user)
                gid = user.group(job.spec.group)
                self._prepare(job, user)
            except CannotStart as error:
                self._report(job, Spawned(error=str(error)))
            except OSError as error:
                self._report(job, Spawned(fault=f"the keeper cannot set up a job: {error}"))
            else:
                if user.is_keepers and (gid == os.getgid() or user.uid != 0):
                    self._report(job, spawn(job, user, gid))
                elif len(batch := batches.setdefault((user, gid), [])) + 1 < _STARTER_JOBS:
                    batch.append(job)
                else:
                    self._fork(user, gid, [*batches.pop((user, gid)), job])
        for (user, gid), batch in batches.items():
            self._fork(user, gid, batch)

    def _prepare(self, job: Job, user: User) -> None:
        self._files.write(job.record, user, job.node_file(), job.script)
        if self._cgroups:
            job.cgroup = self._cgroups.create(job.record.tracking_id, job.here.get("ncpus", 0), job.launch.terms.mem)

    def _fork(self, user: User, gid: int, jobs: list[Job]) -> None:
        def work() -> None:
            for job in jobs:
                os.write(1, msgspec.json.encode(spawn(job, user, gid)) + b"\n")

        def hear(output: bytes) -> None:
            """Those that run must be watched even while it hangs on a later one."""
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                for line in output.split(b"\n")[len(jobs) - len(untold) : -1]:
                    spawned = _SPAWNED.decode(line)
                    self._report(untold.popleft(), spawned)

        def finish(done: Done) -> None:
            hear(done.output)
            while untold and not done.began:
                self._report(untold.popleft(), Spawned(fault=f"the keeper {done.output.decode()}"))
            if untold:
                late = f"its start took over {_STARTER_SECONDS} s, as if a folder or output file did not answer"
                self._report(
                    untold.popleft(), Spawned(error=late if done.timed_out else "its starter was killed", unsure=True)
                )
            if untold:
                self._fork(user, gid, list(untold))

        untold, keep = deque(jobs), tuple(job.cgroup for job in jobs if job.cgroup is not None)
        self._subprocesses.start(work, finish, user=user, gid=gid, seconds=_STARTER_SECONDS, keep=keep, progress=hear)

    def _report(self, job: Job, spawned: Spawned) -> None:
        if job.cgroup is not None:
            os.close(job.cgroup)
        self._on_spawn(job, spawned)
