"""Builds the image, and starts or upgrades everything but the nodes that are already there."""

import os
from collections.abc import Sequence
from contextlib import suppress

from deploy.tasks import nodes
from deploy.tasks.backups import back_up, dated
from deploy.tasks.compose import (
    CORE,
    DEPLOY,
    SERVERS,
    Failed,
    ask,
    compose,
    configuration,
    containers,
    docker,
    image_id,
    image_name,
    say,
)


def build() -> None:
    """Without Compose's own build, which needs BuildKit."""
    base = configuration()["services"]["init"]["build"]["args"]["BASE"]
    docker("build", "--file", "Dockerfile", "--build-arg", f"BASE={base}", "--tag", image_name(), "..")


def stop_outdated_services() -> None:
    """Releases may differ in what they store, so no old core service runs beside a new one."""
    image, present = image_id(), containers(*CORE, *SERVERS)
    old = [container for container in present if container.service in CORE and container.image != image]
    if not old:
        return
    if any(container.running for container in old):
        _back_up_with(old[0].image)
    # The servers too, as they read only at a start the script that runs them.
    compose("stop", *CORE, *SERVERS)


def _back_up_with(image: str) -> None:
    """The old release is the one that is sure to get on with the old servers."""
    name = image_name()
    os.environ["BATCHBUS_IMAGE"] = image
    try:
        back_up(DEPLOY / f"{dated('before-upgrade')}.backup")
    except Failed:
        fix = f"to go on without one, first run: docker compose stop {' '.join(CORE)}"
        raise Failed(f"no backup could be taken, so nothing was upgraded; {fix}") from None
    finally:
        os.environ["BATCHBUS_IMAGE"] = name


def start(options: Sequence[str] = ()) -> None:
    running_servers = {server.id for server in containers(*SERVERS) if server.running}
    compose("up", "--detach", *SERVERS)
    # init has run again, and may have changed their configuration. docker kill would turn off their restart policy.
    for server in containers(*SERVERS):
        if server.id in running_servers:
            ask("exec", server.id, "sh", "-c", "kill -HUP 1")
    others = [service for service in configuration()["services"] if service not in ("init", "agent")]
    compose("up", "--detach", "--wait", *options, *others)
    guard_homes()
    nodes.start_missing()


def guard_homes() -> None:
    """Docker deletes no volume that a container has, and Compose leaves this one alone. It is never started."""
    if not containers("login"):
        return
    project = configuration()
    name, volume = f"{project['name']}-keeps-home", project["volumes"]["home"]["name"]
    with suppress(Failed):
        ask("rm", name)
    ask("create", "--name", name, "--volume", f"{volume}:/home", image_name(), "true")


def note_outdated_nodes() -> None:
    if count := len(nodes.outdated()):
        say(f"{count} of the nodes keep their old image or settings; make upgrade replaces each once its jobs end")
