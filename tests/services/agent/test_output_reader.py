"""Which file the reader takes for a job's output, and where it goes on from."""

import subprocess
import sys
import time
import zlib

import msgspec
import pytest

from batchbus.messages.channel_grant import OutputFile
from batchbus.model.job import Spec
from tests.cluster import ME

LONG_AGO, LATER = 0.0, time.time() + 86400


def read(folder, state, started=LONG_AGO, position=b"", owner=ME, **spec):
    """What it shows, or the code of its refusal."""
    output = OutputFile(owner, "7.test", Spec("job", stdout="out", **spec), str(folder), "o", state, started)
    command = [sys.executable, "-m", "batchbus_agent.channel.output_reader"]
    result = subprocess.run(command, input=msgspec.json.encode(output) + b"\n" + position, capture_output=True)
    return msgspec.json.decode(result.stderr)["code"] if result.returncode else result.stdout.decode()


@pytest.mark.parametrize(
    ("names", "state", "started", "expected"),
    [
        ("out out.running", "running", LONG_AGO, "out.running"),
        ("out", "running", LONG_AGO, "out"),
        ("out out.running", "running", LATER, "pending"),
        ("out out.running", "finished", LONG_AGO, "out"),
        ("out.running", "finished", LONG_AGO, "out.running"),
        ("out", "finished", LATER, "out"),
        ("", "finished", LONG_AGO, "finished"),
        ("out", "failed_to_start", LONG_AGO, "out"),
        ("out", "failed_to_start", LATER, "finished"),
    ],
    ids=lambda value: {LONG_AGO: "fresh", LATER: "stale"}.get(value, value),
)
def test_it_takes_the_jobs_own_file_and_not_another_jobs(tmp_path, names, state, started, expected):
    for name in names.split():
        (tmp_path / name).write_text(name)
    assert read(tmp_path, state, started) == expected


def test_output_that_is_written_in_place_is_read_there(tmp_path):
    for name in ("out", "out.running"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path, "running", keep="d") == "out"


def test_it_goes_on_only_in_a_file_that_has_what_was_shown(tmp_path):
    position = msgspec.json.encode({"offset": 4, "checksum": zlib.crc32(b"one\n")})
    for content, expected in (("one\ntwo\n", "two\n"), ("one\n", ""), ("ONE\ntwo\n", "stale"), ("on", "stale")):
        (tmp_path / "out").write_text(content)
        assert read(tmp_path, "finished", position=position) == expected


def test_nothing_is_read_for_an_owner_that_the_node_does_not_know(tmp_path):
    (tmp_path / "out").write_text("secret")
    assert read(tmp_path, "finished", owner="no-such-user") == "bad_user"
