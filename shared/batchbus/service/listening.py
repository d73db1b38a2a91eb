"""Listens on a Unix socket, at a path of any length."""

import os
import socket
from contextlib import suppress


def listen_at(path: str, mode: int) -> socket.socket:
    """The file takes the place of any that is there, and stays when the socket is closed.

    From Python 3.13, asyncio looks at the name that a socket was bound to, and deletes that file at the end. So the
    name must keep its meaning, which is why the folder is never closed, and the file is given another.
    """
    folder, name = os.path.split(path)
    draft = f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{name}.new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(draft)
    listener.listen()
    os.chmod(draft, mode)
    os.rename(draft, path)
    return listener
