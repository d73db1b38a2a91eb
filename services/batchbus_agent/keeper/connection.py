"""The keeper's loop and its sockets. Neither reading nor writing ever waits.

It is not asyncio's: the keeper forks, passes descriptors and execs, and each job costs it several turns of the loop.
"""

import array
import os
import selectors
import socket
from collections.abc import Callable

_READ_BYTES = 128 << 10


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, file: socket.socket, on_ready: Callable[[], None]) -> None:
        self._selector.register(file, selectors.EVENT_READ, on_ready)

    def watch_writing(self, file: socket.socket, writing: bool) -> None:
        events = selectors.EVENT_READ | selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.modify(file, events, self._selector.get_key(file).data)

    def forget(self, file: socket.socket) -> None:
        self._selector.unregister(file)

    def wait(self, seconds: float) -> list[Callable[[], None]]:
        return [key.data for key, _ in self._selector.select(seconds)]


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def take_frames(buffer: bytearray) -> list[bytes]:
    """Those that are whole."""
    frames, start = [], 0
    while len(buffer) >= start + 4:
        end = start + 4 + int.from_bytes(buffer[start : start + 4])
        if end > len(buffer):
            break
        frames.append(bytes(buffer[start + 4 : end]))
        start = end
    del buffer[:start]
    return frames


class Connection:
    """`on_ready` is to call `receive`, which also goes on with what could not be sent."""

    def __init__(self, loop: Loop, peer: socket.socket, on_ready: Callable[[], None]) -> None:
        self.ended = False  # The other side will send no more.
        self._loop = loop
        self._socket = peer
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._descriptors: list[int] = []
        self._writing = False
        peer.setblocking(False)
        loop.watch(peer, on_ready)

    def queue(self, data: bytes, descriptor: int | None = None) -> None:
        """The descriptor arrives no later than the data, and ours is closed."""
        self._outgoing += frame(data)
        if descriptor is not None:
            self._descriptors.append(descriptor)

    def send(self, data: bytes) -> None:
        self.queue(data)
        self.flush()

    def flush(self) -> None:
        if self.ended or not self._outgoing:
            return
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", self._descriptors))]
        try:
            del self._outgoing[: self._socket.sendmsg([self._outgoing], rights if self._descriptors else [])]
            self._close_descriptors()
        except (BrokenPipeError, ConnectionResetError):
            self._outgoing.clear()  # What it sent before it went is still to be read.
        except OSError:
            pass  # There is no room for now.
        if self._writing != bool(self._outgoing):
            self._writing = bool(self._outgoing)
            self._loop.watch_writing(self._socket, self._writing)

    def receive(self) -> list[bytes]:
        self.flush()
        while not self.ended:
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._incoming += data
            if not data:
                self._end()
            if len(data) < _READ_BYTES:
                break
        return take_frames(self._incoming)

    def finish_sending(self) -> None:
        """What is still queued is dropped."""
        self._outgoing.clear()
        if not self.ended:
            self._writing = False
            self._loop.watch_writing(self._socket, False)
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._end()
        self._close_descriptors()
        self._socket.close()

    def _end(self) -> None:
        if not self.ended:
            self.ended = True
            self._loop.forget(self._socket)

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
