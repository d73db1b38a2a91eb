"""A rolling upgrade, to a stand-in for the next release: this code, able to read one more format."""

import json
import tempfile
from functools import cache, partial
from pathlib import Path

from tests.deploy.deployment import PYTHON, SCALE, retire
from tests.deploy.faults import crash
from tests.deploy.images import docker, images
from tests.next_release import BECOME_NEXT, NEXT_FORMAT

_INSTALL = [PYTHON, "-c", BECOME_NEXT]


@cache
def _next_image():
    image = f"{images()['BATCHBUS_IMAGE']}-next"
    with tempfile.TemporaryDirectory() as folder:
        recipe = f"FROM {images()['BATCHBUS_IMAGE']}\nUSER root\nRUN {json.dumps(_INSTALL)}\nUSER 900:900\n"
        Path(folder, "Dockerfile").write_text(recipe)
        docker("build", "-t", image, folder)
    return image


def steps(deployment, services):
    """Each upgrades one container of these services."""
    _next_image()
    return [
        partial(_upgrade_node if service == "agent" else _replace, deployment, service, container)
        for service in services
        for container in deployment.containers(service)
    ]


def is_done(deployment):
    return json.loads(deployment.run("batchbus", "status", "--json", check=False) or "{}").get("format") == NEXT_FORMAT


def _replace(deployment, service, container):
    retire(container)
    options = "--detach", "--no-deps", "--no-recreate", f"--scale={service}={SCALE[service]}"
    deployment.compose("up", *options, service, image=_next_image())


def _upgrade_node(deployment, service, container):
    """In place, as its jobs would end with the container."""
    docker("exec", container, *_INSTALL)
    with crash(container):
        pass
