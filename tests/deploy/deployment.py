"""deploy/compose.yaml, brought up as a project of its own."""

import json
import secrets
import socket
import subprocess
from datetime import datetime

from testcontainers.compose import DockerCompose

from tests.cluster import ROOT, until
from tests.deploy.images import docker, images

PYTHON = "/opt/batchbus/bin/python"
USERS = ("alice", "bob", "carol")
NODE_CPUS = 3
SERVERS = ("nats1", "nats2", "nats3")
SCALE = {"router": 3, "aggregator": 2, "negotiator": 2, "planner": 2, "agent": 4}
_RETIRED = {}  # The logs of containers that have been removed.


class Deployment:
    def __init__(self):
        self.project = f"batchbus-test-{secrets.token_hex(4)}"
        self.web_port = free_port()
        variables = images() | {
            "BATCHBUS_USERS": " ".join(f"{name}:{uid}" for uid, name in enumerate(USERS, 2001)),
            "NODE_RESOURCES": f"ncpus={NODE_CPUS}:mem=8gb",
            "WEB_PORT": self.web_port,
        }
        self._compose = DockerCompose(ROOT, ["deploy/compose.yaml", "tests/deploy/compose.yaml"], wait=False)
        settings = (f"{name}={value}" for name, value in variables.items())
        self._command = ["env", *settings, *self._compose.docker_compose_command(), "--project-name", self.project]
        self._compose.compose_command_property = self._command

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()

    def remove(self):
        if containers := self.containers():
            docker("rm", "--force", "--volumes", *containers)
        self._compose.stop()

    def start(self):
        self._compose.start()
        self.await_replicas(dict.fromkeys(SCALE, 1))

    def scale(self):
        self.compose("up", "--detach", *(f"--scale={service}={count}" for service, count in SCALE.items()))
        self.await_replicas(SCALE)

    def await_replicas(self, wanted):
        def all_there():
            status = json.loads(self.run("batchbus", "status", "--json", check=False) or "{}")
            ready = [item["service"] for item in status.get("replicas", ()) if item["role"] in ("active", "standby")]
            ready += ["agent"] * status.get("nodes", {}).get("usable", 0)
            return all(ready.count(service) >= count for service, count in wanted.items())

        until(all_there, 120)

    def compose(self, *words, input=b"", image=None):
        command = [
            f"BATCHBUS_IMAGE={image}" if image and word.startswith("BATCHBUS_IMAGE=") else word
            for word in self._command
        ]
        result = subprocess.run([*command, *words], cwd=ROOT, input=input, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout

    def admin(self, *words, input=b""):
        return self.compose("run", "--rm", "-T", "admin", *words, input=input)

    def run(self, *words, user="root", input="", check=True):
        """In the login container."""
        home = "/root" if user == "root" else f"/home/{user}"
        return docker("exec", "-i", "-u", user, "-w", home, self.one("login"), *words, input=input, check=check)

    def give_credential(self, user):
        """As credential.json, in their home."""
        issue = f"batchbus credentials issue user {user} >&2 && cat /var/lib/batchbus/credentials/user-{user}.json"
        credential = self.compose("run", "--rm", "-T", "--entrypoint", "sh", "admin", "-c", issue)
        self.run("sh", "-c", "cat >credential.json", user=user, input=credential.decode())

    def apply_site(self, text):
        self.run("batchbus", "site", "apply", "/dev/stdin", input=text)

    def one(self, service):
        return f"{self.project}-{service}-1"

    def containers(self, *services):
        label = f"label=com.docker.compose.project={self.project}"
        names = sorted(docker("ps", "--all", "--filter", label, "--format", "{{.Names}}").split())
        return [name for name in names if not services or service_of(name) in services]

    def logged(self, *services):
        """The containers, with those that have been retired."""
        gone = [name for name in _RETIRED if name.startswith(self.project)]
        return self.containers(*services) + [name for name in gone if not services or service_of(name) in services]

    def streams(self):
        """The server's own account of each."""
        return json.loads(self.compose("run", "--rm", "-T", "--entrypoint", PYTHON, "admin", "/test/streams.py"))

    def leader(self, service="negotiator", saying='"leading"'):
        """The replica that last said so."""
        services = SERVERS if service == "nats" else (service,)
        return max((max(said(name, saying), default=0), name) for name in self.containers(*services))[1]

    def stream_leader(self, stream):
        return self.leader("nats", f"new stream leader for 'BATCHBUS > {stream}'")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def service_of(container):
    return container.split("-")[-2]


def retire(container):
    docker("stop", container)
    _RETIRED[container] = log_of(container)
    docker("rm", container)


def log_of(container):
    if container in _RETIRED:
        return _RETIRED[container]
    command = ["docker", "logs", "--timestamps", container]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def said(container, words):
    """When it logged them."""
    lines = (line for line in log_of(container).splitlines() if words in line)
    return [datetime.fromisoformat(line.partition(" ")[0]).timestamp() for line in lines]
