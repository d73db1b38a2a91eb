"""Jobs in a message, with each distinct request, script and environment written once."""

from msgspec import Struct

from batchbus.model.job import Spec
from batchbus.model.request import Request


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A job. The numbers are positions in its bundle's lists."""

    spec: Spec
    request: int
    script: int | None
    environment: int


class Bundle(Struct, frozen=True):
    entries: list[Entry] = []
    requests: list[Request] = []
    blobs: list[bytes] = []


class Packer:
    def __init__(self) -> None:
        self.bundle = Bundle()
        self._requests: dict[int, int] = {}
        self._blobs: dict[bytes, int] = {}

    def add(self, spec: Spec, request: Request, script: bytes | None, environment: bytes) -> None:
        position = self._requests.setdefault(id(request), len(self._requests))
        if position == len(self.bundle.requests):
            self.bundle.requests.append(request)
        entry = Entry(spec, position, None if script is None else self._blob(script), self._blob(environment))
        self.bundle.entries.append(entry)

    def _blob(self, data: bytes) -> int:
        position = self._blobs.setdefault(data, len(self._blobs))
        if position == len(self.bundle.blobs):
            self.bundle.blobs.append(data)
        return position
