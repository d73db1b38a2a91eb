"""The files that the keeper makes for an attempt, and the last things that are done to the user's own."""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchbus_agent.keeper.journal import Record
from batchbus_agent.keeper.subprocesses import Subprocesses
from batchbus_agent.keeper.users import CannotStart, User, find_user

# Each job has its own, as scripts write to their node file.
NODE_FILE, SCRIPT_FILE = ".nodes", ".SC"
# For other users' jobs: they cannot enter the keeper's own spool.
_SHARED_SPOOL = "/var/spool/batchbus"
_REMOVE = 'rm -rf -- "$1" || { chmod -R u+rwx -- "$1"; rm -rf -- "$1"; }'
_LAST_WORDS_SECONDS = 30
_FEW = 30


class Files:
    def __init__(self, spool: str, tmpdir: str, subprocesses: Subprocesses) -> None:
        self._own = os.path.join(spool, "jobs")
        self._tmp = tmpdir
        self._subprocesses = subprocesses
        self.untidy: list[Record] = []  # Of attempts that are over.
        os.makedirs(self._own, 0o700, exist_ok=True)

    def name(self, record: Record) -> None:
        name = f"{record.attempt.job}.{secrets.token_hex(6)}"
        folder = self._own if record.uid == os.getuid() else _SHARED_SPOOL
        record.tmpdir, record.files = f"{self._tmp}/batchbus.{name}", f"{folder}/{name}"

    def write(self, record: Record, user: User, node_file: bytes, script: bytes | None) -> None:
        os.mkdir(record.tmpdir, 0o700)
        if not user.is_keepers:
            os.chown(record.tmpdir, user.uid, user.gid, follow_symlinks=False)
            if not os.path.isdir(_SHARED_SPOOL):
                os.makedirs(_SHARED_SPOOL, 0o711, exist_ok=True)
        for suffix, content, mode in ((NODE_FILE, node_file, 0o644), (SCRIPT_FILE, script, 0o700)):
            if content is not None:
                with open(
                    os.open(record.files + suffix, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb", 4096
                ) as file:
                    file.write(content)
                    if not user.is_keepers:
                        os.fchown(file.fileno(), user.uid, user.gid)

    def last_words(self, record: Record, stdout: bytes, stderr: bytes, remove: str, then: Callable[[], None]) -> None:
        """Adds to the job's output, or removes the streams that `remove` has the letters of."""

        def work() -> None:
            for letter, path, text in (("o", record.stdout, stdout), ("e", record.stderr, stderr)):
                with suppress(OSError):
                    if letter in remove and os.path.isfile(path):
                        os.unlink(path)
                    elif text:
                        os.write(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY), text)

        if (stdout or stderr or remove) and (user := _owner(record)):
            self._subprocesses.start(work, lambda _: then(), user=user, seconds=_LAST_WORDS_SECONDS)
        else:
            then()

    def tick(self) -> None:
        """Tidies up. Removing a folder waits for the disk, so many are left to a child."""
        records, self.untidy = self.untidy, []

        def remove_all() -> None:
            for record in records:
                for suffix in (NODE_FILE, SCRIPT_FILE):
                    with suppress(OSError):
                        os.unlink(record.files + suffix)
                _remove_if_empty(record.tmpdir)

        def see_to_the_rest(_: object = None) -> None:
            for record in records:
                if os.access(record.tmpdir, os.F_OK, follow_symlinks=False):
                    self._empty(record)

        if len(records) > _FEW:
            self._subprocesses.start(remove_all, see_to_the_rest)
        else:
            remove_all()
            see_to_the_rest()

    def _empty(self, record: Record) -> None:
        """It may hold a million files, and other jobs must not wait for that."""
        if user := _owner(record):
            empty = partial(os.execve, "/bin/sh", ["sh", "-c", _REMOVE, "sh", record.tmpdir], {"PATH": os.defpath})
            self._subprocesses.start(empty, lambda _: _remove_if_empty(record.tmpdir), user=user)


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def _owner(record: Record) -> User | None:
    with suppress(CannotStart):
        return find_user(record.user)
    return None
