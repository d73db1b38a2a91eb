"""Compose's first step: makes the cluster's secrets, and puts each in the volume of the one service that needs it."""

import os
import pwd
from pathlib import Path

from batchbus_admin.access.home import CORE, Home, as_text
from batchbus_admin.access.servers import Layout
from batchbus_admin.private_files import write_private

_VOLUMES = Path("/volumes")
# The monitoring port has no password, so only the server's own container may reach it.
_SERVER_CONFIG = 'include server.conf\nhttp: "127.0.0.1:8222"\n'


def main() -> None:
    home, owner = Home(), pwd.getpwnam("batchbus")
    # A new volume is root's.
    for volume in (home.path, home.nats, *_VOLUMES.iterdir()):
        os.chown(volume, owner.pw_uid, owner.pw_gid)
        volume.chmod(0o755 if volume.name == "socket" else 0o700)
    os.setgid(owner.pw_gid)
    os.setuid(owner.pw_uid)

    home.create()
    home.lay_out(Layout(["nats1", "nats2", "nats3"], 4222))
    write_private(home.nats / "compose.conf", _SERVER_CONFIG)
    write_private(_VOLUMES / "users/list", " ".join(os.environ["USERS"].split()) + "\n")
    names = [f"n{number}" for number in range(1, int(os.environ["MOST_NODES"]) + 1)]
    with home.changing() as known:
        for new in (home.new_credential("node", name) for name in names):
            known.setdefault(new.user, new)
    for service in (*CORE, "gate"):
        write_private(_VOLUMES / service / "credential.json", as_text(known[service]))
    for name in names:
        (folder := _VOLUMES / "nodes" / name).mkdir(exist_ok=True)
        write_private(folder / "credential.json", as_text(known[f"node-{name}"]))


if __name__ == "__main__":
    main()
