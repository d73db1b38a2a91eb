"""What status, /healthz, the metrics and the page say while parts of a cluster are dead."""

import json
import socket
import subprocess
import urllib.request
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from batchbus_admin.launcher.server_binary import find_server
from tests.cluster import Cluster, until
from tests.system.test_operations import get, metrics

HOSTS = ("127.0.0.11", "127.0.0.12", "127.0.0.13")
SERVICES = ("router", "planner", "negotiator", "aggregator", "gate")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def three(tmp_path):
    """Three NATS servers on loopback, and one of each service."""
    cluster, port = Cluster(tmp_path), 20000 + free_port() % 10000
    cluster.run("batchbus", "init", *(f"--server={host}:{port}" for host in HOSTS))
    with ExitStack() as stack:

        def start(command, log, **env):
            with open(cluster.folder / "logs" / log, "ab") as file:
                process = stack.enter_context(subprocess.Popen(command, env=cluster.env | env, stderr=file))
            stack.callback(process.kill)
            return process

        cluster.servers, cluster.health = [], {service: free_port() for service in SERVICES}
        for number, host in enumerate(HOSTS, 1):
            config = json.loads((cluster.folder / "nats/nats.conf").read_text())
            config |= {"host": host, "server_name": f"s{number}", "store_dir": str(tmp_path / host)}
            config["cluster"]["host"] = host
            (path := cluster.folder / f"nats/{host}.conf").write_text(json.dumps(config))
            cluster.servers.append(start(["env", "-C", path.parent, find_server(), "-c", path], f"{host}.log"))
        for service, health in cluster.health.items():
            start(["batchbus", "serve", service], f"{service}.log", BATCHBUS_HEALTH=str(health))
        until(lambda: health_of(cluster) == {200}, 120)
        yield cluster


def health_of(cluster):
    return {get(f"http://127.0.0.1:{port}/healthz")[0] for port in cluster.health.values()}


def first_beat(url):
    parts = urlsplit(url)
    request = urllib.request.Request(
        f"http://{parts.netloc}/live", None, {"Authorization": f"Bearer {parts.query[6:]}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as stream:
        assert stream.readline() == b"event: beat\n"
        return json.loads(stream.readline().removeprefix(b"data: "))


def test_one_dead_server_is_a_warning_and_two_make_every_service_unhealthy(three):
    cluster, url = three, three.run("batchbus", "web").stdout.strip()
    until(lambda: not cluster.status()["health"]["alerts"], 60)
    assert "DECIDED 3/3" in cluster.run("batchbus", "status").stdout

    cluster.servers[0].kill()
    until(lambda: [a["critical"] for a in cluster.status()["health"]["alerts"]] == [False, False], 90)
    said = cluster.run("batchbus", "status").stdout
    assert "1 of 3 NATS servers does not answer: s1." in said and "DECIDED (2 of 3)" in said
    value = metrics(cluster)
    assert (value("nats_servers", state="down"), value("stream_replicas", stream="DECIDED", state="missing")) == (1, 1)
    assert [alert["kind"] for alert in first_beat(url)["alerts"]] == ["nats", "stream"]
    until(lambda: health_of(cluster) == {200})

    cluster.servers[1].kill()
    until(lambda: health_of(cluster) == {503}, 60)
    until(lambda: "CRITICAL: 2 of 3 NATS servers do not answer" in cluster.run("batchbus", "status", status=1).stdout)
    until(lambda: metrics(cluster)("lag_seconds", service="negotiator") > 3)
    assert metrics(cluster)("alerts", severity="critical") and first_beat(url)["trouble"]
    until(lambda: not metrics(cluster)("replica_healthy"))


def test_a_dead_node_and_a_missing_replica_are_shown_until_they_are_back(own_cluster):
    cluster = own_cluster
    assert not cluster.alerts("replica") and not cluster.alerts("node")
    assert metrics(cluster)("store_free_bytes") > 0
    standby = cluster.serve("negotiator")
    until(lambda: len(cluster.status()["replicas"]) == 6)
    standby.kill()
    cluster.stop_service("agent")
    until(lambda: f"(pid {standby.pid}) is missing" in "".join(cluster.alerts("replica")))
    assert "warning: 1 node is down: n1." in cluster.run("batchbus", "status").stdout
    cluster.serve("negotiator"), cluster.serve("agent", BATCHBUS_NODE="n1")
    until(lambda: not cluster.alerts("replica") and not cluster.alerts("node"))
