"""Finding and fetching nats-server. Releases come from a server on loopback, and are scripts that print a version."""

import hashlib
import io
import os
import platform
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from batchbus.refusal import Refused
from batchbus_admin.launcher import debian_package, nats_release, server_binary
from batchbus_admin.launcher.server_binary import find_server

RELEASE = "nats-server-v2.14.5-linux-arm64"
ARCHIVE = f"{RELEASE}.tar.gz"


def program(version):
    return f"#!/bin/sh\necho 'nats-server: v{version}'\n".encode()


def install(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(program(version))
    path.chmod(0o755)
    return path


def archive_of(members):
    """A member whose content is a path is a link to it."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Releases(ThreadingHTTPServer):
    """Each file is bytes, or a function that answers for it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Download)
        self.closing = threading.Event()
        self.publish(archive_of({f"{RELEASE}/README.md": b"", f"{RELEASE}/nats-server": program("2.14.5")}))

    def publish(self, archive):
        sums = f"{'0' * 64}  {RELEASE}.sbom.spdx.json\n{hashlib.sha256(archive).hexdigest()}  {ARCHIVE}\n"
        self.files = {ARCHIVE: archive, "SHA256SUMS": sums.encode()}

    def handle_error(self, request, address):
        """A client that gives up is expected."""


class Download(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path.removeprefix("/v2.14.5/"))
        if content is None:
            self.send_error(404)
        elif callable(content):
            content(self)
        else:
            self.begin()
            self.wfile.write(content)

    def begin(self):
        self.send_response(200)
        self.end_headers()

    def hang(self):
        self.server.closing.wait()

    def trickle(self):
        self.begin()
        while not self.server.closing.wait(0.05):
            self.wfile.write(b"x")

    def flood(self):
        self.begin()
        while not self.server.closing.is_set():
            self.wfile.write(bytes(2**16))


@pytest.fixture(autouse=True)
def releases(tmp_path, monkeypatch):
    """Makes this an Arm machine that is not Debian and has no server."""
    with Releases() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("BATCHBUS_NATS_RELEASES", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.delenv("BATCHBUS_NATS_SERVER", raising=False)
        monkeypatch.setattr(server_binary, "_SYSTEM_FOLDERS", ())
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")
        monkeypatch.setattr(debian_package, "is_debian", lambda: False)
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def own(tmp_path):
    """Where a fetched server goes, with an old one already there."""
    return install(tmp_path / "batchbus/nats-server", "2.10.27")


def assert_refused(own, why):
    with pytest.raises(Refused, match=f"no nats-server 2.14.4 or newer.*{why}.*nats.io/download"):
        find_server()
    assert list(own.parent.iterdir()) == [own]
    assert own.read_bytes() == program("2.10.27")


@pytest.mark.parametrize("version", ["2.10.27", "2.12.9", "2.14.3"])
def test_a_chosen_server_that_is_too_old_is_refused(version, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHBUS_NATS_SERVER", str(install(tmp_path / "chosen", version)))
    with pytest.raises(Refused, match=r"is not nats-server 2\.14\.4 or newer"):
        find_server()


@pytest.mark.parametrize("version", ["2.14.4", "2.15.1", "3.0.0"])
def test_a_recent_server_on_the_path_is_used(version, tmp_path):
    installed = install(tmp_path / "bin/nats-server", version)
    assert find_server() == str(installed)


def test_old_servers_give_way_to_the_release_which_is_fetched_once(own, tmp_path, releases, capsys):
    install(tmp_path / "bin/nats-server", "2.14.3")
    assert find_server() == str(own)
    assert own.read_bytes() == program("2.14.5")
    assert "fetching the makers' release" in capsys.readouterr().err
    releases.files.clear()
    assert find_server() == str(own)


def test_debians_package_comes_first(own, monkeypatch):
    monkeypatch.setattr(debian_package, "is_debian", lambda: True)
    monkeypatch.setattr(debian_package, "unpack", lambda folder: install(folder / "nats-server", "2.15.1"))
    assert Path(find_server()).read_bytes() == program("2.15.1")


def test_the_release_is_fetched_when_apt_fails(own, tmp_path, monkeypatch):
    monkeypatch.setattr(debian_package, "is_debian", lambda: True)
    install(tmp_path / "bin/apt-get", "").write_text("#!/bin/sh\necho 'E: not signed' >&2\nexit 100\n")
    assert Path(find_server()).read_bytes() == program("2.14.5")


def test_a_release_that_was_tampered_with_is_never_run(own, releases, tmp_path):
    releases.files[ARCHIVE] = archive_of({f"{RELEASE}/nats-server": f"#!/bin/sh\n: > {tmp_path}/ran\n".encode()})
    assert_refused(own, "does not match its checksum")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [ARCHIVE, "SHA256SUMS"])
def test_a_missing_file_is_named(name, own, releases):
    del releases.files[name]
    assert_refused(own, f"{name}: HTTP Error 404")


def test_a_machine_with_no_release_is_told_so(own, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "sparc64")
    assert_refused(own, "does not list nats-server-v2.14.5-linux-sparc64")


@pytest.mark.parametrize(
    ("answer", "why"), [(Download.hang, "timed out"), (Download.trickle, "did not arrive"), (Download.flood, "large")]
)
def test_a_download_that_never_ends_is_given_up(answer, why, own, releases, monkeypatch):
    monkeypatch.setattr(nats_release, "_SILENCE_TIMEOUT", 2)
    monkeypatch.setattr(nats_release, "_DOWNLOAD_TIMEOUT", 2)
    monkeypatch.setattr(nats_release, "_MOST_BYTES", 2**20)
    releases.files[ARCHIVE] = answer
    assert_refused(own, why)


def test_names_in_the_archive_put_nothing_anywhere(own, releases, tmp_path):
    members = {
        "../../above": b"x",
        f"{tmp_path}/absolute": b"x",
        "link": tmp_path,
        "link/through": b"x",
        f"{RELEASE}/nats-server": program("2.14.5"),
    }
    releases.publish(archive_of(members))
    assert find_server() == str(own)
    assert sorted(tmp_path.rglob("*")) == [own.parent, own]


def test_a_link_is_not_taken_for_the_server(own, releases, tmp_path):
    releases.publish(archive_of({f"{RELEASE}/nats-server": install(tmp_path / "other", "2.14.5")}))
    assert_refused(own, "has no file")


def test_what_is_not_an_archive_is_refused(own, releases):
    releases.publish(os.urandom(100))
    assert_refused(own, "the archive is damaged")


def test_a_release_that_is_older_than_its_name_is_refused(own, releases):
    releases.publish(archive_of({f"{RELEASE}/nats-server": program("2.12.0")}))
    assert_refused(own, "older than that")
