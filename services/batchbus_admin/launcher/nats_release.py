"""Downloads the makers' release of nats-server, and checks it against their checksums."""

import hashlib
import io
import os
import platform
import tarfile
import time
import zlib
from pathlib import Path

VERSION = "v2.14.5"
_RELEASES = "https://github.com/nats-io/nats-server/releases/download"
# The kernel's names for machines, where Go's differ.
_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "armv6l": "arm6",
    "armv7l": "arm7",
    "i686": "386",
    "loongarch64": "loong64",
}
_SILENCE_TIMEOUT = 30.0
_DOWNLOAD_TIMEOUT = 600.0
_MOST_BYTES = 200 * 2**20


def address() -> str:
    return f"{(os.environ.get('BATCHBUS_NATS_RELEASES') or _RELEASES).rstrip('/')}/{VERSION}"


def download(folder: Path) -> Path:
    """Returns the program, in `folder`. Any failure is an OSError."""
    machine = platform.machine()
    release = f"nats-server-{VERSION}-linux-{_ARCHITECTURES.get(machine, machine)}"
    name = f"{release}.tar.gz"
    checksum = _checksum_of(name)
    archive = _get(name)
    if hashlib.sha256(archive).hexdigest() != checksum:
        raise OSError(f"{name} does not match its checksum in SHA256SUMS")
    binary = folder / "nats-server"
    binary.write_bytes(_read_member(archive, f"{release}/nats-server"))
    binary.chmod(0o755)
    return binary


def _checksum_of(name: str) -> str:
    for line in _get("SHA256SUMS").decode(errors="replace").splitlines():
        words = line.split()
        if words[1:] == [name]:
            return words[0]
    raise OSError(f"SHA256SUMS does not list {name}")


def _get(name: str) -> bytes:
    # These are slow to import, and hardly ever needed.
    from http.client import HTTPException
    from urllib.request import urlopen

    deadline = time.monotonic() + _DOWNLOAD_TIMEOUT
    content = bytearray()
    try:
        with urlopen(f"{address()}/{name}", timeout=_SILENCE_TIMEOUT) as response:
            while part := response.read1(2**16):
                content += part
                if len(content) > _MOST_BYTES:
                    raise OSError("it is too large")
                if time.monotonic() > deadline:
                    raise OSError(f"it did not arrive in {_DOWNLOAD_TIMEOUT:g} s")
    except (OSError, HTTPException, ValueError) as error:
        raise OSError(f"{name}: {error}") from None
    return bytes(content)


def _read_member(archive: bytes, name: str) -> bytes:
    """Reads one plain file. Nothing is extracted, so no name or link in the archive decides where anything goes."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as members:
            for member in members:
                if member.name == name and member.isfile() and member.size <= _MOST_BYTES:
                    content = members.extractfile(member)
                    assert content is not None
                    return content.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise OSError(f"the archive is damaged: {error}") from None
    raise OSError(f"the archive has no file {name}")
