"""Unpacks Debian's nats-server from the system's own mirror, with no root and no change to the system."""

import platform
import subprocess
from pathlib import Path

# The stable suites' packages are too old. This one runs on Debian 12 and later, whose keys also sign it.
SUITE = "testing"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_TIMEOUT = 300


def is_debian() -> bool:
    try:
        return platform.freedesktop_os_release().get("ID") == "debian" and _KEYRING.exists()
    except OSError:
        return False


def mirror() -> str | None:
    if not is_debian():
        return None
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)")
    suites = (platform.freedesktop_os_release().get("VERSION_CODENAME"), "stable", "oldstable", SUITE)
    lines = (line.split() for line in listed.splitlines())
    return next((line[2] for line in lines if len(line) == 3 and line[0] in suites and line[1] == "main"), None)


def unpack(folder: Path) -> Path:
    """Returns the program, somewhere in `folder`. apt checks the suite's signature. Any failure is an OSError."""
    address = mirror()
    if address is None:
        raise OSError("apt's sources name no Debian mirror")
    for part in ("lists/partial", "cache/archives/partial", "parts"):
        (folder / part).mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {address} {SUITE} main\n")
    # The system's hooks, which run after an update, would need root.
    (folder / "apt.conf").write_text("#clear APT::Update;\n#clear Acquire::IndexTargets::deb::DEP-11;\n")
    private = {
        "State::lists": "lists",
        "Cache": "cache",
        "Etc::sourcelist": "sources.list",
        "Etc::sourceparts": "parts",
    }
    apt = ["apt-get", "-oAcquire::Languages=none", *(f"-oDir::{key}={folder / part}" for key, part in private.items())]
    _run(*apt, f"-c={folder}/apt.conf", "update")
    # By its suite, or apt would choose an older one that is installed or pinned.
    _run(*apt, "download", f"nats-server/{SUITE}", folder=folder)
    for package in folder.glob("*.deb"):
        _run("dpkg-deb", "--extract", str(package), f"{folder}/root")
    binary = next(folder.glob("root/usr/*bin/nats-server"), None)
    if binary is None:
        raise OSError("the package has no nats-server in it")
    return binary


def _run(*command: str, folder: Path | None = None) -> str:
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=_TIMEOUT).stdout
    except subprocess.CalledProcessError as error:
        raise OSError(error.stderr.strip()[-300:]) from None
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} did not finish in {_TIMEOUT} s") from None
