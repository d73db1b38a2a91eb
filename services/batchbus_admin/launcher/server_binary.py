"""Finds a nats-server that can be trusted with jobs, or fetches one into the user's own folder."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from batchbus.bus import nats_version
from batchbus.refusal import Code, Refused
from batchbus_admin.console import note
from batchbus_admin.launcher import debian_package, nats_release

_WANTED = f"nats-server {nats_version.OLDEST} or newer"
_INSTALL = "install one from nats.io/download, on PATH or as BATCHBUS_NATS_SERVER"
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")
_VERSION_TIMEOUT = 30


def find_server() -> str:
    if chosen := os.environ.get("BATCHBUS_NATS_SERVER"):
        if not _is_recent(chosen):
            raise Refused(Code.UNAVAILABLE, f"BATCHBUS_NATS_SERVER={chosen} is not {_WANTED}", _INSTALL)
        return os.path.abspath(shutil.which(chosen) or chosen)
    own = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "batchbus", "nats-server")
    for place in (*os.get_exec_path(), *_SYSTEM_FOLDERS, str(own.parent)):
        found = shutil.which("nats-server", path=place)
        if found and _is_recent(found):
            return found
    _fetch(own)
    return str(own)


def _is_recent(path: str) -> bool:
    try:
        answer = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", check=True, timeout=_VERSION_TIMEOUT
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return nats_version.is_recent(answer.stdout)


def _fetch(target: Path) -> None:
    """Tries each source in turn. What is at `target` is replaced only by a whole server that has been seen to run."""
    sources = {f"the makers' release from {nats_release.address()}": nats_release.download}
    if debian_package.is_debian():
        sources = {f"Debian's {debian_package.SUITE} package": debian_package.unpack, **sources}
    failures = []
    for name, fetch in sources.items():
        note(f"no {_WANTED} is installed; fetching {name} into {target}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                binary = fetch(Path(folder))
                if not _is_recent(str(binary)):
                    raise OSError("it is older than that, or does not run here")
                binary.replace(target)
        except OSError as error:
            failures.append(f"{name} could not be used ({error})")
        else:
            return
    raise Refused(Code.UNAVAILABLE, f"there is no {_WANTED}, and {', and '.join(failures)}", _INSTALL)
