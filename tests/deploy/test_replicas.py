"""What only a cluster of several servers meets, as far as it can be tested without one."""

import os
import subprocess

import msgspec
import pytest

from batchbus.bus.jetstream import StreamInfo
from tests.cluster import BIN


@pytest.mark.parametrize(
    ("leader", "heard_seconds_ago", "current"),
    [
        ("a", [], True),
        ("a", [0.5, 60], True),
        ("a", [5, 60], False),
        ("a", [0, 0], False),
        ("", [0.5, 0.5, 0.5], False),
        ("a", [0.5, 0.5, 60, 60], True),
        ("a", [0.5, 60, 60, 60], False),
    ],
)
def test_only_a_leader_that_hears_a_majority_is_believed_about_a_stream(leader, heard_seconds_ago, current):
    cluster = {"leader": leader, "replicas": [{"active": int(seconds * 1e9)} for seconds in heard_seconds_ago]}
    moment = "2027-01-01T00:00:00Z"
    state = {"first_seq": 1, "last_seq": 9, "first_ts": moment, "last_ts": moment}
    answer = {"created": moment, "ts": moment, "state": state, "cluster": cluster}
    assert msgspec.convert(answer, StreamInfo).current == current


@pytest.mark.skipif(os.getuid() != 0, reason="it needs root")
def test_root_does_not_write_what_the_servers_of_another_owner_could_not_read(tmp_path):
    def batchbus(*words):
        environment = os.environ | {"BATCHBUS_DIR": str(tmp_path)}
        return subprocess.run([BIN / "batchbus", *words], env=environment, capture_output=True, text=True)

    assert batchbus("init", "--server=127.0.0.1").returncode == 0
    os.chown(tmp_path, 900, 900)
    assert "only the owner" in batchbus("credentials", "issue", "node", "n1", "--offline").stderr
    assert "node-n1" not in (tmp_path / "nats/nats.conf").read_text()
