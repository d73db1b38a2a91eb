"""Finds a nats-server that can sync before it acknowledges, or unpacks Debian's."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from batchbus.refusal import Code, Refused
from batchbus_cli.output import note

_OLDEST = (2, 10)
_DEBIAN_SUITE = "trixie"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_INSTALL = "install one with: go install github.com/nats-io/nats-server/v2@latest (or see nats.io/download)"


def find_server() -> str:
    if chosen := os.environ.get("BATCHBUS_NATS_SERVER"):
        if not _is_recent(chosen):
            raise Refused(Code.UNAVAILABLE, f"BATCHBUS_NATS_SERVER={chosen} is not nats-server 2.10 or newer", _INSTALL)
        return os.path.abspath(shutil.which(chosen) or chosen)
    own = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "batchbus", "nats-server")
    for place in (*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin", "/sbin", str(own.parent)):
        if (found := shutil.which("nats-server", path=place)) and _is_recent(found):
            return found
    try:
        _unpack_from_debian(own)
    except (OSError, subprocess.CalledProcessError, StopIteration) as error:
        why = error.stderr.strip()[-300:] if isinstance(error, subprocess.CalledProcessError) else str(error)
        cause = f"there is no nats-server 2.10 or newer, and Debian's could not be fetched ({why})"
        raise Refused(Code.UNAVAILABLE, cause, _INSTALL) from None
    return str(own)


def _is_recent(path: str) -> bool:
    try:
        version = re.search(r"v(\d+)\.(\d+)", _run(path, "--version"))
    except (OSError, subprocess.CalledProcessError):
        return False
    return version is not None and (int(version[1]), int(version[2])) >= _OLDEST


def _run(*command: str, folder: str | None = None) -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def _unpack_from_debian(target: Path) -> None:
    """From the system's own mirror, checked against its signature, with no root and no change to the system."""
    note(f"no nats-server 2.10 or newer is installed; unpacking the system's package into {target}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        for part in ("lists/partial", "cache/archives/partial", "parts"):
            Path(folder, part).mkdir(parents=True)
        private = {"State::lists": "lists", "Cache": "cache"}
        # Debian 12's own package is too old, and Debian 13's runs there.
        if mirror := debian_mirror():
            Path(folder, "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {_DEBIAN_SUITE} main\n")
            private |= {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "parts"}
        apt = [
            "apt-get",
            "-oAcquire::Languages=none",
            *(f"-oDir::{key}={folder}/{part}" for key, part in private.items()),
        ]
        # The system's hooks, which run after an update, would need root.
        Path(folder, "apt.conf").write_text("#clear APT::Update;\n#clear Acquire::IndexTargets::deb::DEP-11;\n")
        _run(*apt, f"-c={folder}/apt.conf", "update")
        _run(*apt, "download", "nats-server", folder=folder)
        _run("dpkg-deb", "--extract", str(next(Path(folder).glob("*.deb"))), f"{folder}/root")
        binary = next(Path(folder).glob("root/usr/*bin/nats-server"))
        if not _is_recent(str(binary)):
            raise OSError("the system's package is older than that")
        binary.replace(target)


def debian_mirror() -> str | None:
    release = platform.freedesktop_os_release()
    if release.get("ID") != "debian" or not _KEYRING.exists():
        return None
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)")
    suites = (release.get("VERSION_CODENAME"), "stable", "oldstable")
    lines = (line.split() for line in listed.splitlines())
    return next((line[2] for line in lines if len(line) == 3 and line[0] in suites and line[1] == "main"), None)
