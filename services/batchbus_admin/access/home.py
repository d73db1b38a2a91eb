"""The cluster's folder, as the place that its secrets are made and kept in."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from batchbus import paths
from batchbus.messages.credential import Credential, Kind
from batchbus.refusal import Code, Refused
from batchbus_admin.access.certificate import new_authority, new_certificate
from batchbus_admin.access.rights import addresses
from batchbus_admin.access.servers import Layout, server_config
from batchbus_admin.private_files import write_private

CORE: tuple[Kind, ...] = ("router", "planner", "negotiator", "aggregator")
_FOR_SERVERS = [Path(__file__).with_name(name) for name in ("run-nats.sh", "server.conf")]


def credential_name(kind: Kind, name: str, label: str = "") -> str:
    return kind + f"-{name}" * bool(name) + f"+{label}" * bool(label)


class Home:
    def __init__(self) -> None:
        self.path = Path(paths.cluster_folder())
        self.nats = self.path / "nats"  # All that a NATS server needs, to be copied to its host.
        self._layout = self.path / "cluster.json"

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        facts = self.path.stat()
        if facts.st_uid != os.getuid() or facts.st_mode & 0o002:
            cause = f"{self.path} belongs to another user, or all can write in it, so it cannot hold secrets"
            raise Refused(Code.NOT_ALLOWED, cause, "set BATCHBUS_DIR to a folder of your own")
        for part in ("credentials", "tls", "nats", "logs", "nodes"):
            (self.path / part).mkdir(0o700, exist_ok=True)

    def take_launcher_lock(self) -> bool:
        return paths.take_lock(str(self.path / "launcher.lock"))

    def layout(self) -> Layout | None:
        return msgspec.json.decode(self._layout.read_bytes(), type=Layout) if self._layout.exists() else None

    def credentials(self) -> dict[str, Credential]:
        try:
            if self.layout() is None:
                raise Refused(Code.UNAVAILABLE, f"there is no cluster in {self.path}", "set BATCHBUS_DIR")
            files = sorted(path for path in (self.path / "credentials").iterdir() if path.suffix == ".json")
        except PermissionError:
            raise Refused(Code.NOT_ALLOWED, f"only the owner of {self.path} can manage its credentials") from None
        # A copy under another name is not a credential of its own, and must not keep a revoked one alive.
        return {path.stem: item for path in files if (item := Credential.read(path)).user == path.stem}

    def lay_out(self, layout: Layout) -> None:
        """Makes what is missing, and keeps every secret that there is."""
        tls, old = self.path / "tls", self.layout()
        # Other users may pass through a shared cluster's folder to its gate, and nowhere else.
        self.path.chmod(0o700 if layout.owner else 0o711)
        if not (tls / "ca.pem").exists():
            certificate, key = new_authority()
            write_private(tls / "ca-key.pem", key)
            write_private(tls / "ca.pem", certificate)
        if old is None or old.hosts != layout.hosts:
            certificate, key = new_certificate(layout.hosts, (tls / "ca-key.pem").read_text())
            write_private(self.nats / "key.pem", key)
            write_private(self.nats / "certificate.pem", certificate)
            write_private(self.nats / "ca.pem", (tls / "ca.pem").read_text())
        for file in _FOR_SERVERS:
            write_private(self.nats / file.name, file.read_text())
        write_private(self._layout, msgspec.json.encode(layout).decode())
        with self.changing() as credentials:
            for name, credential in credentials.items():
                credentials[name] = replace(credential, servers=layout.urls, owner=layout.owner)
            for kind in (*CORE, "admin", "backup", "gate"):
                credentials.setdefault(kind, self.new_credential(kind, managers=kind == "gate"))

    def new_credential(self, kind: Kind, name: str = "", label: str = "", managers: bool = False) -> Credential:
        layout, own_name = self.layout(), credential_name(kind, name, label)
        assert layout
        inbox, requests = addresses(kind, name, own_name, managers)
        ca, password = (self.path / "tls/ca.pem").read_text(), secrets.token_hex(24)
        return Credential(
            layout.urls, own_name, password, inbox, ca, kind, name, requests, managers, layout.owner, int(time.time())
        )

    @contextmanager
    def changing(self) -> Iterator[dict[str, Credential]]:
        """Stores the credentials as they are left, and the servers' configuration with them."""
        self.credentials()
        # What root wrote here, the servers of another owner could not read.
        if self.path.stat().st_uid != os.getuid():
            raise Refused(Code.NOT_ALLOWED, f"only the owner of {self.path} can manage its credentials")
        with open(self.path / "credentials/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = self.credentials()
            yield (after := dict(before))
            for name in before.keys() - after.keys():
                os.unlink(paths.credential_file(name))
            for name, credential in after.items():
                if credential != before.get(name):
                    write_private(Path(paths.credential_file(name)), as_text(credential))
            layout = self.layout()
            assert layout
            write_private(self.nats / "nats.conf", server_config(layout, after.values()))


def as_text(credential: Credential) -> str:
    return msgspec.json.format(msgspec.json.encode(credential)).decode() + "\n"
