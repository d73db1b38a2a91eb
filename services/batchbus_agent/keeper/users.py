"""The Unix users that jobs run as."""

import functools
import grp
import os
import pwd
import time

from msgspec import Struct

from batchbus_agent.keeper.core.record import Owner


class CannotStart(Exception):
    """On this node. The fault may be the job's or the node's."""


class User(Struct, frozen=True):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str

    def group(self, name: str) -> int:
        """A group that the user may work in."""
        try:
            gid = grp.getgrnam(name).gr_gid if name else self.gid
        except (KeyError, ValueError):
            raise CannotStart(f"this node has no group {name}") from None
        if gid not in self.groups and self.uid != 0:
            raise CannotStart(f"its owner {self.name} is not in the group {name}")
        return gid

    def become(self) -> None:
        """For good."""
        become(self.uid, self.gid, self.groups)


def become(uid: int, gid: int, groups: tuple[int, ...]) -> None:
    if os.getuid() == 0:
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)


def find_owner(name: str, group: str = "") -> Owner:
    return _find_owner(name, group, int(time.monotonic()))


@functools.lru_cache(256)
def _find_owner(name: str, group: str, _second: int) -> Owner:
    user = find_user(name)
    gid = user.group(group)
    return Owner(name, user.uid, gid, _group_name(gid), user.groups, user.home, user.shell)


def find_user(name: str) -> User:
    # A look-up may go to a directory server, so each is kept for up to a second.
    return _find_user(name, int(time.monotonic()))


@functools.lru_cache(256)
def _find_user(name: str, _second: int) -> User:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise CannotStart(f"this node has no user {name}") from None
    if os.getuid() not in (0, entry.pw_uid):
        raise CannotStart(f"this node's agent is not root, and cannot run a job of {name}")
    # The router decides whether root may run jobs, and knows it only by that name.
    if entry.pw_uid == 0 and name != "root":
        raise CannotStart(f"{name} is another name for root on this node")
    groups = os.getgrouplist(name, entry.pw_gid) if os.getuid() == 0 else [os.getgid(), *os.getgroups()]
    return User(name, entry.pw_uid, groups[0], tuple(groups), entry.pw_dir, entry.pw_shell or "/bin/sh")


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
