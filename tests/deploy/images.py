"""The deployment's image, built on local stand-ins for the official ones, so that no test needs an image registry."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from batchbus_admin.launcher import debian_package
from batchbus_admin.launcher.server_binary import find_server
from tests.cluster import ROOT

# The default image's Python, and the release of Debian that has it.
PYTHON_VERSION, _SUITE = "3.13", "trixie"
_DEBIAN = ["--variant=minbase", "--include=python3,python3-venv,busybox", _SUITE]
_PYTHON = """FROM {debian}
COPY wheels /wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""
# With busybox first on the path, scripts meet the same commands as in the official Alpine image.
_NATS = """FROM {debian}
RUN busybox --install -s /usr/local/sbin
COPY nats-server /usr/local/bin/
"""


def docker(*words, check=True, **options):
    result = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True, **options)
    assert not (check and result.returncode), f"docker {words}: {result.stdout}{result.stderr}"
    return result.stdout.strip()


def why_not():
    """Empty if containers can be tested here."""
    if os.getuid() != 0 or not shutil.which("debootstrap") or not debian_package.mirror():
        return "the stand-in images need root, Debian and debootstrap"
    if not shutil.which("docker") or not docker("ps", check=False):
        return "no container engine answers"
    return "" if docker("compose", "version", check=False) else "the docker compose plugin is missing"


@cache
def images():
    """The variables that make compose.yaml use them."""
    requirements, server = ROOT / "requirements/image.txt", Path(find_server())

    def fetch_wheels(folder):
        wanted = [f"--python-version={PYTHON_VERSION}", "--only-binary=:all:", "--no-deps", "--require-hashes"]
        download = [sys.executable, "-m", "pip", "download", "-q", "-d", folder / "wheels"]
        subprocess.run([*download, *wanted, "-r", requirements], check=True)

    with ThreadPoolExecutor() as pool:
        debian = pool.submit(_debian).result
        base = pool.submit(_stand_in, "python", _PYTHON, requirements, fetch_wheels, debian)
        nats = _stand_in("nats", _NATS, server, lambda folder: shutil.copy(server, folder / "nats-server"), debian)
    # One name for each checkout, so that a new build takes the place of the last.
    image = _tag("product", str(ROOT).encode())
    last = docker("images", "-q", image)
    docker("build", "-f", ROOT / "deploy/Dockerfile", "--build-arg", f"BASE={base.result()}", "-t", image, ROOT)
    if last and last != docker("images", "-q", image):
        docker("rmi", last, check=False)
    return {"BASE_IMAGE": base.result(), "NATS_IMAGE": nats, "BATCHBUS_IMAGE": image}


def _tag(name, source):
    return f"batchbus-test-{name}:{hashlib.sha256(source).hexdigest()[:12]}"


def _debian():
    if not docker("images", "-q", tag := _tag("debian", repr(_DEBIAN).encode())):
        # In memory, dpkg's syncs cost nothing.
        script = """mount -t tmpfs none "$0" && debootstrap "$@" >&2 && cd "$0" &&
            rm -r var/cache/apt var/lib/apt/lists usr/share/doc usr/share/locale usr/share/man etc/apt/sources.list &&
            tar c --one-file-system . | docker import -c "ENV PATH=$PATH" - "$TAG" """
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        with tempfile.TemporaryDirectory() as folder:
            command = ["unshare", "--mount", "sh", "-c", script, folder, *_DEBIAN, folder, debian_package.mirror()]
            subprocess.run(command, env=os.environ | {"TAG": tag, "PATH": path}, check=True)
    return tag


def _stand_in(name, recipe, source, fill, debian):
    if not docker("images", "-q", tag := _tag(name, repr((_DEBIAN, recipe)).encode() + source.read_bytes())):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder))
            Path(folder, "Dockerfile").write_text(recipe.format(debian=debian()))
            docker("build", "-t", tag, folder)
    return tag
