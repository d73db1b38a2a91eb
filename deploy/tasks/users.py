"""Adds a Unix user to the containers as they run."""

import re

from deploy.tasks import settings
from deploy.tasks.compose import Failed, ask, compose, configuration, containers, on_login, say


def add_user(text: str) -> None:
    """`text` is NAME or NAME:UID."""
    found = re.fullmatch(r"([a-z_][a-z0-9_-]{0,31})(?::([1-9][0-9]{3,8}))?", text)
    if not found:
        raise Failed(
            f'"{text}" cannot be a user; give a name in lower case, like carol, or with a uid, like carol:2003'
        )
    users = configuration()["services"]["gate"]["environment"]["USERS"].split()
    uids = dict(user.split(":") for user in users)
    name = found[1]
    uid = found[2] or uids.get(name) or str(max(map(int, uids.values()), default=2000) + 1)
    if uids.get(name) != uid:
        _check_free(name, uid)
        users.append(f"{name}:{uid}")
    settings.keep("BATCHBUS_USERS", " ".join(users))
    # They would find the new list by themselves in a moment. This way the user is there before any job of theirs.
    for container in containers("agent", "login"):
        if container.running:
            ask("exec", "--env", f"USERS={name}:{uid}", container.id, "/opt/batchbus/deploy/with-users", "true")
    compose("up", "--detach", "--wait", "gate")
    say(f"{name} is a user, with uid {uid}")


def _check_free(name: str, uid: str) -> None:
    accounts = [line.split(":") for line in on_login("getent", "passwd").splitlines()]
    groups = [line.split(":") for line in on_login("getent", "group").splitlines()]
    if any(entry[0] == name for entry in accounts + groups):
        raise Failed(f"there is already a user or a group called {name}")
    if any(entry[2] == uid for entry in accounts):
        raise Failed(f"uid {uid} is taken; give another, as in {name}:{int(uid) + 1}")
