"""What the keeper makes for a part and removes after it: TMPDIR, the script, the node file and the cgroup."""

import errno
import os
import secrets
import subprocess
from contextlib import suppress

from batchbus_agent.cgroups import Cgroups
from batchbus_agent.keeper.core.instructions import Prepare, Tidy
from batchbus_agent.keeper.core.record import Owner
from batchbus_agent.keeper.subprocesses import cannot_fork
from batchbus_agent.keeper.tracking import SITE_ID, tracked_as

# Each job has its own, as scripts write to their node file.
NODE_FILE, SCRIPT_FILE = ".nodes", ".SC"
# For other users' jobs: they cannot enter the keeper's own spool.
_SHARED_SPOOL = "/var/spool/batchbus"
_PROBE_ID = 0  # No job has it.
_NO_GROUP = 65534
_REMOVE = 'rm -rf -- "$1" || { chmod -R u+rwx -- "$1"; rm -rf -- "$1"; }'


class NodeTrouble(Exception):
    """No job could start here now."""


class Files:
    """Its methods run in a worker that has the keeper's rights."""

    def __init__(self, spool: str, tmpdir: str, cgroups: Cgroups | None) -> None:
        self.cgroups = cgroups
        self._own = os.path.join(spool, "jobs")
        self._tmp = tmpdir

    def start_of_paths(self, name: str, uid: int) -> str:
        return f"{self._own if uid == os.getuid() else _SHARED_SPOOL}/{name}"

    def tmpdir_of(self, name: str) -> str:
        return f"{self._tmp}/batchbus.{name}"

    def is_ours(self, files: str) -> bool:
        return os.path.dirname(files) in (self._own, _SHARED_SPOOL)

    def make(self, task: Prepare, owner: Owner) -> None:
        files = self.start_of_paths(task.name, owner.uid)
        try:
            self._make_tmpdir(self.tmpdir_of(task.name), owner)
            self._write(files + NODE_FILE, task.node_file, 0o644, owner)
            if task.script is not None:
                self._write(files + SCRIPT_FILE, task.script, 0o700, owner)
            self._make_cgroup(task.tracking_id, task.cpus, task.mem)
        except NodeTrouble:
            self.remove(Tidy(None, "", files, task.tracking_id))
            raise

    def remove(self, task: Tidy) -> None:
        for suffix in (NODE_FILE, SCRIPT_FILE) if task.files else ():
            with suppress(OSError):
                os.unlink(task.files + suffix)
        if self.cgroups:
            self.cgroups.remove(task.tracking_id)
        if task.tmpdir:
            with suppress(OSError):
                _remove_tmpdir(task.tmpdir)

    def probe(self, uid: int) -> None:
        name = f"probe.{secrets.token_hex(6)}"
        tmpdir = self.tmpdir_of(name)
        paths = [f"{tmpdir}/{name}", self.start_of_paths(name, uid)]
        try:
            self._make_tmpdir(tmpdir, None)
            for path in paths:
                self._write(path, b"probe", 0o600, None)
            self._make_cgroup(_PROBE_ID, 1, 0)
        finally:
            if self.cgroups:
                self.cgroups.remove(_PROBE_ID)
            for path in paths:
                with suppress(OSError):
                    os.unlink(path)
            with suppress(OSError):
                os.rmdir(tmpdir)
        try:
            subprocess.run(["/bin/sh", "-c", ":"])
        except OSError as error:
            raise NodeTrouble(cannot_fork(error)) from None

    def _make_tmpdir(self, path: str, owner: Owner | None) -> None:
        try:
            # Some file systems make a folder though they have no room for a byte in it.
            room = os.statvfs(self._tmp)
            if room.f_blocks and not room.f_bavail:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.mkdir(path, 0o700)
            if owner and owner.uid != os.getuid():
                os.chown(path, owner.uid, owner.gid, follow_symlinks=False)
        except OSError as error:
            raise NodeTrouble(f"the keeper cannot make a TMPDIR in {self._tmp}: {error.strerror}") from None

    def _write(self, path: str, content: bytes, mode: int, owner: Owner | None) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            try:
                descriptor = os.open(path, flags, mode)
            except FileNotFoundError:
                self._make_spool(os.path.dirname(path))
                descriptor = os.open(path, flags, mode)
            try:
                while content:
                    content = content[os.write(descriptor, content) :]
                if owner and owner.uid != os.getuid():
                    os.fchown(descriptor, owner.uid, owner.gid)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise NodeTrouble(f"the keeper cannot write in {os.path.dirname(path)}: {error.strerror}") from None

    def _make_cgroup(self, tracking_id: int, cpus: int, mem: int) -> None:
        if self.cgroups:
            try:
                self.cgroups.create(tracking_id, cpus, mem)
            except OSError as error:
                raise NodeTrouble(f"the keeper cannot make a cgroup in {self.cgroups.root}: {error.strerror}") from None

    def _make_spool(self, folder: str) -> None:
        for path in (os.path.dirname(folder), folder):
            with suppress(FileExistsError):
                os.mkdir(path, 0o700 if folder == self._own else 0o711)


def _remove_tmpdir(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        # As its owner, who can change what is in it under our hands.
        facts = os.lstat(path)
        command, environment = ["/bin/sh", "-c", _REMOVE, "sh", path], {"PATH": os.defpath}
        with tracked_as(SITE_ID):
            if facts.st_uid == os.getuid():
                subprocess.run(command, env=environment)
            else:
                subprocess.run(command, env=environment, user=facts.st_uid, group=_NO_GROUP, extra_groups=[])
        os.rmdir(path)
