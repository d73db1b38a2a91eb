"""Takes a backup into a private file, and puts one in place of the stores."""

import os
import tempfile
import time
from pathlib import Path

from deploy.tasks.compose import CORE, SERVERS, Failed, compose, say

_RUN = ("run", "--rm", "--no-deps", "-T")
# The history goes too, as it is a copy of what the stores had.
_SET_ASIDE = """for volume in /volumes/store? /volumes/history; do
  mkdir "$volume/$0"
  find "$volume" -mindepth 1 -maxdepth 1 ! -name 'replaced-*' -exec mv -t "$volume/$0" {} +
done"""


def dated(name: str) -> str:
    return f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"


def back_up(path: Path) -> None:
    """The file is for its owner alone from its first byte, and replaces an earlier one only once it is whole."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise Failed(f"cannot write {path}: it must be a plain file, in a folder that exists")
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            compose(*_RUN, "admin", "backup", "-", stdout=file)
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    say(f"the backup is in {path}")


def restore(path: Path) -> None:
    """Leaves only the NATS servers started. Homes, secrets and nodes are not touched, and the old stores are kept."""
    check = ("--entrypoint", "/opt/batchbus/bin/python", "admin", "/opt/batchbus/deploy/check_backup.py")
    with open(path, "rb") as file:
        try:
            compose(*_RUN, *check, stdin=file)
        except Failed:
            raise Failed(f"{path} cannot be restored, so nothing was changed") from None
    compose("stop", *CORE, *SERVERS)
    folder = dated("replaced")
    compose(*_RUN, "--entrypoint", "sh", "init", "-ec", _SET_ASIDE, folder)
    say(f"what the stores and the history held is now in the folder {folder} of their volumes")
    compose("up", "--detach", "--wait", *SERVERS)
    with open(path, "rb") as file:
        compose(*_RUN, "admin", "restore", "-", stdin=file)
