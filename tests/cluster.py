"""A real cluster for tests and benchmarks: `batchbus up` in a folder of its own, on loopback."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from batchbus import Client
from batchbus.bus.connection import Bus
from batchbus.messages.credential import Credential

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/cases"
EXAMPLE_SITE = (ROOT / "deploy/site.toml").read_text()
ME = pwd.getpwuid(os.getuid()).pw_name
BIN = Path(sys.executable).parent


def until(condition, seconds=30):
    """For what sends no event, such as a file that appears."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@asynccontextmanager
async def connected(credential):
    bus = Bus(credential, quiet=True)
    await bus.connect()
    try:
        yield bus
    finally:
        await bus.close()


class Cluster:
    def __init__(self, folder, site='name = "test"', nodes=("n1:ncpus=8:mem=64gb",), programs=BIN, options=(), **env):
        self.folder = Path(folder, "cluster")
        self.work = Path(folder, "work")
        self.work.mkdir(parents=True, exist_ok=True)
        self.site = Path(folder, "site.toml")
        self.site.write_text(site)
        self.nodes = nodes
        self.options = options
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PBS_")}
        self.env |= {"BATCHBUS_DIR": str(self.folder), "PATH": f"{programs}:{os.environ['PATH']}"} | env
        self.launcher = None
        self._extras = []

    def __enter__(self):
        # A keeper that a test kills leaves its jobs' folders behind. Jobs put sockets there, so the path is short.
        self.env["BATCHBUS_TMPDIR"] = tmp = tempfile.mkdtemp(
            prefix="bb-", dir=os.environ.get("BATCHBUS_TMPDIR", "/var/tmp")
        )
        os.chmod(tmp, 0o755)
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for process in self._extras:
            process.kill()
            process.wait()
        leftovers = self.keepers()
        with suppress(psutil.Error):
            leftovers += [child for keeper in leftovers for child in keeper.children(recursive=True)]
        self.stop()
        for process in leftovers:
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.env["BATCHBUS_TMPDIR"], ignore_errors=True)

    def start(self, again=False):
        options = ["--site", self.site, *(f"--node={node}" for node in self.nodes)]
        command = ["batchbus", "up", *self.options, *([] if again else options)]
        self.launcher = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, text=True)
        self.ready_line = self.launcher.stdout.readline()
        assert self.ready_line.startswith("ready")
        return self

    def stop(self):
        if self.launcher.poll() is None:
            for child in self.children():
                with suppress(psutil.Error):
                    child.resume()
            self.launcher.terminate()
        self.launcher.stdout.close()
        return self.launcher.wait()

    def kill(self):
        """SIGKILL for the launcher, every service and the NATS server, with no chance to tidy up."""
        children = self.children()
        self.launcher.send_signal(signal.SIGSTOP)
        for child in children:
            child.kill()
        self.launcher.kill()
        self.launcher.communicate()
        until(lambda: not any(map(alive, children)))

    def children(self):
        return psutil.Process(self.launcher.pid).children()

    def process(self, service):
        def find():
            for child in self.children():
                with suppress(psutil.Error):
                    words = child.cmdline()
                    if words and service in (words[-1], Path(words[0]).name):
                        return child
            return None

        return until(find)

    def keepers(self):
        pids = [
            line["pid"]
            for path in self.folder.glob("nodes/*/keeper.log")
            for line in _lines(path)
            if line["event"] == "keeping"
        ]
        found = []
        for pid in pids:
            with suppress(psutil.Error):
                if str(self.folder) in " ".join((process := psutil.Process(pid)).cmdline()):
                    found.append(process)
        return found

    def stop_service(self, service):
        process = self.process(service)
        process.terminate()
        until(lambda: not alive(process))

    def serve(self, service, **env):
        return self.spawn(service, ["batchbus", "serve", service], **env)

    def spawn(self, service, command, **env):
        log = self.folder / "logs" / f"{service}-{len(self._extras) + 2}.log"
        with open(log, "ab") as file:
            self._extras.append(subprocess.Popen(command, env=self.env | env, stderr=file))
        until(lambda: "connected" in log.read_text())
        return self._extras[-1]

    def log(self, service):
        return _lines(self.folder / "logs" / f"{service}.log")

    def run(self, *command, status=0, input="", env=None):
        result = subprocess.run(
            command, env=self.env | (env or {}), cwd=self.work, input=input, capture_output=True, text=True
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert status is None or result.returncode == status, (result.returncode, result.stderr)
        return result

    def qsub(self, *words, script=""):
        return self.run("qsub", *words, input=script).stdout.strip()

    def shell(self, line, *options):
        """Submits a line for sh, which starts sooner than a script's login shell."""
        return self.qsub(*options, "-d", ".", "--", "/bin/sh", "-c", line)

    def job(self, job_id):
        (job,) = json.loads(self.run("qstat", "-x", "-f", "-F", "json", job_id).stdout)["Jobs"].values()
        return job

    def finished(self, job_id):
        self.run("batchbus", "wait", job_id, status=None)
        return self.job(job_id)

    def status(self):
        return json.loads(self.run("batchbus", "status", "--json", status=None).stdout)

    def alerts(self, kind):
        return [alert["message"] for alert in self.status()["health"]["alerts"] if alert["kind"] == kind]

    def fails_to_start(self, *options):
        """What `batchbus up` says as it gives up."""
        result = self.run("timeout", "120", "batchbus", "up", *options, status=1)
        assert "ready" not in result.stdout
        return result.stderr

    def credential(self, name):
        return Credential.read(self.folder / "credentials" / f"{name}.json")

    def client(self, user=ME, **options):
        path = self.folder / "credentials" / f"user-{user}.json"
        if not path.exists():
            self.run("batchbus", "credentials", "issue", "user", user)
        return Client(path, **options)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1] if line.startswith("{")]
