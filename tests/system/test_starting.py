"""batchbus up: what it says when it cannot start, where it listens, and what it needs of its libraries."""

import inspect
import json
import os
import shlex
import socket
import subprocess
import sys

import nats.aio.client
import nats.aio.transport
import nats.protocol.parser
import psutil
import pytest

from batchbus.bus import nats_version
from tests.cluster import Cluster
from tests.meddling import Meddling


@pytest.mark.parametrize(
    ("process", "target", "named"),
    [
        ("planner", "batchbus_planner.service:Planner.__init__", "planner keeps failing: crashed"),
        ("gate", "batchbus.service.runtime:run_service", "gate keeps failing"),
        (
            "keeper",
            "batchbus_agent.keeper.core.machine:Machine.__init__",
            "agent-n1 keeps failing: its keeper does not start",
        ),
    ],
)
def test_a_child_that_keeps_dying_is_named_with_its_cause(tmp_path, process, target, named):
    cluster = Cluster(tmp_path, **Meddling(tmp_path, **{process: [(target, "True")]}).env)
    assert f"{named}: ZeroDivisionError: planted; see " in cluster.fails_to_start("--node", "n1").splitlines()[-1]


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = Cluster(tmp_path).fails_to_start("--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert "nats-server keeps failing" in said and "address already in use" in said


def test_it_says_what_it_waits_for_and_why(small_disk):
    cluster = Cluster(small_disk)
    (small_disk / "filler").write_bytes(bytes(120 << 20))
    with subprocess.Popen(
        ["batchbus", "up"], env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as up:
        try:
            assert "still waiting for the NATS server (waiting for room on the disk" in up.stderr.readline()
            (small_disk / "filler").unlink()
            assert up.stdout.readline().startswith("ready")
        finally:
            up.terminate()


def test_localhost_opens_no_other_interface(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Cluster(tmp_path, options=["--listen", f"localhost:{port}"]) as cluster:
        listening = [
            c.laddr for c in cluster.process("nats-server").net_connections() if c.status == psutil.CONN_LISTEN
        ]
    assert [tuple(address) for address in listening] == [("127.0.0.1", port)]


@pytest.mark.parametrize(
    ("name", "hosts", "address"),
    [
        ("head", "127.0.1.1 head", "0.0.0.0"),
        ("head", "10.9.8.7 head", "10.9.8.7"),
        ("alias", "127.0.0.9 alias", "127.0.0.9"),
        ("translated", "10.9.8.1 translated", "0.0.0.0"),
    ],
)
def test_a_name_opens_its_own_interface_unless_other_hosts_could_not_then_connect(tmp_path, name, hosts, address):
    if os.getuid() != 0:
        pytest.skip("only root can make a host of its own")
    (tmp_path / "hosts").write_text(hosts + "\n")
    program = "from batchbus_admin.access.home import Home; from batchbus_admin.launcher.nats import lay_out_here; "
    program += f"(home := Home()).create(); lay_out_here(home, {name!r}, '')"
    script = (
        f"hostname head; mount --bind {tmp_path}/hosts /etc/hosts; ip address add 10.9.8.7 dev lo; ip link set lo up"
    )
    cluster = Cluster(tmp_path)
    said = cluster.run(
        "unshare", "-mnu", "sh", "-ec", f"{script}; {shlex.join([sys.executable, '-c', program])}"
    ).stderr
    assert json.loads((cluster.folder / "nats/nats.conf").read_text())["host"] == address
    assert ("listening on every interface" in said) == (address == "0.0.0.0")


def test_a_shared_cluster_stays_shared_until_it_is_told_otherwise(people):
    with people.cluster() as cluster:
        for options, status in (((), 0), (("--private",), 1), ((), 1)):
            cluster.stop()
            cluster.options = options
            people.alice.run(cluster.start(again=True), "qstat", status=status)


def test_a_service_refuses_a_server_that_is_too_old(cluster):
    program = "import batchbus.bus.nats_version as v, batchbus_cli.main as m; v.OLDEST = '99.0.0'; m.main()"
    assert "upgrade it to 99.0.0" in cluster.run(sys.executable, "-c", program, "serve", "router", status=1).stderr
    versions = ("2.10.27", "2.14.3", "nats-server: v2.14.4", "2.15.0-RC.1", "3.0.0", "")
    assert list(map(nats_version.is_recent, versions)) == [False, False, True, True, True, False]


def test_the_private_parts_of_nats_py_that_we_replace_or_use_are_there():
    client = nats.aio.client.Client()
    source = inspect.getsource(nats.aio.client)
    for method in ("_process_headers", "_build_message", "_attempt_reconnect", "_process_op_err"):
        assert callable(getattr(client, method)) and f"self.{method}(" in source
    assert hasattr(client, "_server_info") and hasattr(client, "_transport") and "_transport.writelines(" in source
    assert hasattr(nats.aio.transport.TcpTransport(), "_io_writer")
    parser = inspect.getsource(nats.protocol.parser.Parser)
    assert " MSG_RE.match(" in parser and " HMSG_RE.match(" in parser


def test_a_setting_of_the_wrong_type_is_named(cluster):
    said = cluster.run("batchbus", "serve", "aggregator", status=1, env={"BATCHBUS_SNAPSHOT_EVENTS": "often"}).stderr
    assert "BATCHBUS_SNAPSHOT_EVENTS cannot be" in said and "often" in said
