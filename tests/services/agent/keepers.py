"""A real keeper, driven over its socket as its agent and the negotiator would."""

import itertools
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from batchbus.ids import WHOLE
from batchbus.messages.job_batch import Packer
from batchbus.messages.node_protocol import Attempt, Launch, Orders, Report, RunLimits
from batchbus.model.catalog import NodeScripts
from batchbus.model.job import Origin, Spec
from batchbus.model.request import Chunk, Request, Slot
from batchbus.paths import SocketAddress
from batchbus_agent import ipc
from batchbus_agent.keeper.connection import frame, take_frames
from tests.cluster import ME, alive, until

MODULE = "batchbus_agent.keeper.process"
# Runs until the test lets it go, and then exits with 5.
WAITS = "echo $$ > $PBS_JOBID.pid; until [ -e go ] || [ -e $PBS_JOBID.go ]; do sleep 0.02; done; exit 5"


class Job(msgspec.Struct):
    launch: Launch
    spec: Spec
    request: Request
    script: bytes | None

    @property
    def attempt(self):
        return self.launch.attempt

    @property
    def id(self):
        index = self.attempt.index
        return f"{self.attempt.job}.test" if index == WHOLE else f"{self.attempt.job}[{index}].test"

    def but(self, **changes):
        return replace(self, launch=replace(self.launch, **changes))

    def rerun(self):
        return self.but(attempt=replace(self.attempt, number=self.attempt.number + 1), rerun=True)


class Keeper:
    def __init__(self, folder):
        self.spool, self.work, self.tmp = (folder / name for name in ("spool", "work", "tmp"))
        for path in (self.spool, self.work, self.tmp):
            path.mkdir()
        self.store, self.position = secrets.token_hex(4), 1
        self.cpus, self.gpus, self.scripts = 8, 0, NodeScripts()
        self.enter = []  # A command that runs another in the keeper's namespace.
        self.root = Path("/")  # Its view of the files.
        self.reports, self.results = [], {}
        self._numbers = itertools.count(1)
        self._versions = itertools.count(1)
        self._socket = None
        self._started = []

    def start(self, prelude="", module=MODULE, address=ipc.SOCKET, **env):
        """`prelude` is Python that runs in the keeper first."""
        program = f"{prelude}\nimport runpy; runpy.run_module({module!r}, run_name='__main__')"
        with open(self.seen(self.spool) / ipc.LOG, "ab") as log:
            subprocess.run(
                [*self.enter, sys.executable, "-c", program, self.spool],
                env=os.environ | {"BATCHBUS_TMPDIR": str(self.tmp)} | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
                check=True,
            )
        self.connect(address)
        self.process = psutil.Process(self.peer_pid())
        self._started.append(self.process)
        return self

    def peer_pid(self):
        def newest():
            running = [p for p in psutil.process_iter(["cmdline"]) if str(self.spool) in (p.info["cmdline"] or ())]
            leaders = [p.pid for p in running if p not in self._started and os.getsid(p.pid) != p.pid]
            return leaders[0] if len(leaders) == 1 else None

        return until(newest)

    def connect(self, address=ipc.SOCKET):
        self.hang_up()
        self._socket, self._buffer = socket.socket(socket.AF_UNIX), bytearray()
        with SocketAddress(str(self.seen(self.spool) / address)) as path:
            self._socket.connect(path)
        self._socket.settimeout(60)
        self.incarnation = self.heartbeat().incarnation

    def hang_up(self):
        if self._socket:
            self._socket.close()

    def kill(self):
        self._started += self.process.children(recursive=True)
        self.process.kill()
        until(lambda: not alive(self.process))

    def close(self):
        (self.work / "go").touch()
        self.hang_up()
        for process in self._started:
            with suppress(psutil.Error):
                self._started += [child for child in process.children() if child not in self._started]
            with suppress(psutil.Error):
                process.kill()

    def seen(self, path):
        return self.root / path.relative_to("/")

    def log(self):
        lines = (self.seen(self.spool) / ipc.LOG).read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def job(self, line="true", *, nodes=("n1",), needs=None, user=ME, index=WHOLE, script=None, terms=None, **spec):
        command = () if script else ("/bin/sh", "-c", line)
        spec = {"command": command, "stdout": os.devnull, "stderr": os.devnull, "directory": str(self.work)} | spec
        attempt = Attempt(next(self._numbers), index, 1)
        origin = Origin(user, "", 0.0, workdir=str(self.work))
        launch = Launch(attempt, origin, [Slot(node, 0, 1) for node in nodes], RunLimits(**terms or {}))
        return Job(launch, Spec("job", **spec), Request("workq", [Chunk(len(nodes), needs or {"ncpus": 1})]), script)

    def orders(self, *jobs, **more):
        packer = Packer()
        for job in jobs:
            packer.add(job.spec, job.request, job.script, b"{}")
        self.position += 1
        launches = [job.launch for job in jobs]
        orders = Orders(self.incarnation, self.position, "test", self.gpus, self.scripts, launches, packer.bundle)
        return replace(orders, **{"store": self.store, "node": "n1", "cpus": self.cpus} | more)

    def send(self, orders):
        self.send_bytes(msgspec.msgpack.encode(orders))
        return orders

    def send_bytes(self, data):
        self._socket.sendall(frame(data))

    def launch(self, *jobs):
        self.send(self.orders(*jobs))
        return jobs[0] if len(jobs) == 1 else jobs

    def change(self, *jobs, **terms):
        terms["version"] = next(self._versions)
        self.send(self.orders(terms=[(job.attempt, replace(job.launch.terms, **terms)) for job in jobs]))

    def hear(self):
        """The next reports. None once the keeper has hung up."""
        with suppress(ConnectionResetError):
            if data := self._socket.recv(1 << 20):
                self._buffer += data
                reports = [msgspec.msgpack.decode(each, type=Report) for each in take_frames(self._buffer)]
                self.reports += reports
                for report in reports:
                    self.results |= report.results
                return reports
        return None

    def heartbeat(self):
        """One that was made after all that has been sent, if the keeper knows challenges."""
        challenge = secrets.token_hex(4)
        self.send(Orders("another", 0, "test", challenge=challenge))
        self.send_bytes(ipc.ROLL_CALL)
        while True:
            for report in self.hear():
                if report.declared is not None and (report.answer == challenge or report.format == 1):
                    return report

    def holding(self):
        return {status.attempt: status for status in self.heartbeat().holding}

    def announced(self, job, phase):
        """Its status in that phase, from a report that is no heartbeat. It asks for nothing."""
        while True:
            for report in self.reports:
                for status in report.holding if report.declared is None else ():
                    if (status.attempt, status.phase) == (job.attempt, phase):
                        return status
            assert self.hear() is not None

    def result(self, job):
        deadline = time.monotonic() + 60
        while job.attempt not in self.results:
            assert self.hear() is not None and time.monotonic() < deadline
        return self.results[job.attempt]

    def run(self, *arguments, **options):
        return self.result(self.launch(self.job(*arguments, **options)))

    def running(self, job):
        """The process of a job that WAITS, once the keeper too knows of it."""
        path = self.work / f"{job.id}.pid"
        process = psutil.Process(int(until(lambda: path.exists() and path.read_text())))
        until(lambda: (status := self.holding().get(job.attempt)) and status.session)
        self._started.append(process)
        return process

    def release(self, job):
        (self.work / f"{job.id}.go").touch()

    def site_script(self, name, text):
        path = self.work.parent / name
        path.write_text(f"#!/bin/sh\ncd {self.work}\n{text}\n")
        path.chmod(0o755)
        self.scripts = replace(self.scripts, **{name: str(path)})

    def files(self):
        return {path.name: path.read_text() for path in self.work.iterdir() if path.suffix not in (".pid", ".go")}


def limits(**seconds):
    """A prelude that shortens the keeper's patience."""
    lines = [f"patience.{name} = {value}" for name, value in seconds.items()]
    return "\n".join(["from batchbus_agent.keeper.core import patience", *lines]) + "\n"


def on_boot(name):
    return f"from batchbus_agent.keeper import journal; journal.this_boot = lambda: {name!r}\n"
