"""Runs docker and docker compose, and says what containers the deployment has."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

DEPLOY = Path(__file__).resolve().parent.parent
SERVERS = ("nats1", "nats2", "nats3")
CORE = ("router", "planner", "negotiator", "aggregator")


class Failed(Exception):
    """The task cannot go on, for this reason."""


@dataclass(frozen=True)
class Container:
    id: str
    service: str
    running: bool
    image: str
    config_hash: str
    environment: dict[str, str]


def say(text: str) -> None:
    print(f"batchbus: {text}", file=sys.stderr, flush=True)


def docker(*words: str, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None) -> None:
    if subprocess.run(["docker", *words], cwd=DEPLOY, stdin=stdin or subprocess.DEVNULL, stdout=stdout).returncode:
        raise Failed(f"this failed: docker {' '.join(words)}")


def compose(*words: str, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None) -> None:
    docker("compose", *words, stdin=stdin, stdout=stdout)


def ask(*words: str) -> str:
    """What a docker command prints."""
    result = subprocess.run(["docker", *words], cwd=DEPLOY, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise Failed(f"this failed: docker {' '.join(words)}: {result.stderr.strip()}")
    return result.stdout.strip()


def on_login(*words: str) -> str:
    """As root, who is a manager."""
    return ask("compose", "exec", "-T", "login", *words)


def configuration() -> Any:
    """compose.yaml, with its variables filled in."""
    return json.loads(ask("compose", "config", "--format", "json"))


def containers(*services: str) -> list[Container]:
    """Stopped ones too, but not those of docker compose run."""
    ids = ask("compose", "ps", "--all", "--quiet", *services).split()
    found = []
    for facts in json.loads(ask("inspect", *ids)) if ids else ():
        labels = facts["Config"]["Labels"]
        if labels["com.docker.compose.oneoff"] == "False":
            service, config_hash = labels["com.docker.compose.service"], labels["com.docker.compose.config-hash"]
            environment = {name: value for name, _, value in (text.partition("=") for text in facts["Config"]["Env"])}
            running = facts["State"]["Running"]
            found.append(Container(facts["Id"], service, running, facts["Image"], config_hash, environment))
    return found


def image_name() -> str:
    return str(configuration()["services"]["agent"]["image"])


def image_id() -> str:
    return ask("image", "inspect", "--format", "{{.Id}}", image_name())
