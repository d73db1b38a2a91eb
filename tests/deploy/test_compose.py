"""One deployment serves all of these, in order, as it takes long to start."""

import json
import re
import urllib.request

import pytest

from batchbus_admin.access.home import CORE
from tests.cluster import until
from tests.deploy import soak
from tests.deploy.deployment import SCALE, SERVERS, Deployment, said, service_of
from tests.deploy.faults import crash, kill, pause, split
from tests.deploy.images import docker, images

pytestmark = [pytest.mark.containers, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def deployment():
    with Deployment() as deployment:
        deployment.start()
        deployment.scale()
        yield deployment


def as_bob(deployment, script):
    return deployment.run("sh", "-ec", script, user="bob")


def test_every_router_aggregator_and_agent_takes_work(deployment):
    # With a cpu for each job on all nodes together, and none ending before all have begun.
    job = "hostname >> hosts; until [ $(wc -l < hosts) -ge 12 ]; do sleep 0.1; done"
    as_bob(deployment, f"for n in $(seq 12); do qsub -j oe -- /bin/sh -c '{job}'; done; batchbus wait --all")
    hosts = docker("inspect", "--format", "{{.Config.Hostname}}", *deployment.containers("agent")).split()
    assert set(as_bob(deployment, "cat hosts").split()) == set(hosts) and len(hosts) == SCALE["agent"]

    def all_have_admitted():
        as_bob(deployment, "qsub -j oe -- /bin/true")
        return all(said(router, '"admitted"') for router in deployment.containers("router"))

    until(all_have_admitted)
    # They log no request, so each must answer alone.
    for aggregator in deployment.containers("aggregator"):
        docker("stop", aggregator)
        assert "Exit_status = 0" in as_bob(deployment, "qstat -xf 1")
        docker("start", aggregator)


def test_every_stream_and_the_bucket_have_three_replicas(deployment):
    streams = deployment.streams()
    assert set(streams) == {"ADMITTED", "PLANNED", "DECIDED", "SNAPSHOTS", "HISTORY", "KV_CATALOG"}
    for cluster in (stream["cluster"] for stream in streams.values()):
        assert {cluster["leader"], *(replica["name"] for replica in cluster["replicas"])} == set(SERVERS)


def test_only_agents_and_the_login_host_run_as_root_and_all_are_healthy(deployment):
    running = [name for name in deployment.containers() if service_of(name) != "init"]
    for name in running:
        processes = [line.split() for line in docker("top", name, "-eo", "pid,uid,comm").splitlines()[1:]]
        uids = {uid for _, uid, command in processes if re.match("batchbus|python|nats|sleep", command)}
        assert ("0" in uids) == (service_of(name) in ("agent", "login")) and uids, name
    until(lambda: set(docker("inspect", "--format", "{{.State.Health.Status}}", *running).split()) == {"healthy"}, 60)


def test_a_service_has_only_its_own_secret_and_the_image_has_none(deployment):
    search = (
        "grep -rlsE -e '\"password\": \"[0-9a-f]{48}' -e '^-----BEGIN PRIVATE KEY' /opt /etc /var /secret /run /home; :"
    )
    assert docker("run", "--rm", "--network=none", "-u0", images()["BATCHBUS_IMAGE"], "sh", "-c", search) == ""
    router = deployment.one("router")
    assert docker("exec", router, "sh", "-c", search) == "/secret/credential.json"
    for service in CORE:
        shown = docker("exec", deployment.one(service), "sh", "-c", "stat -c %a /secret/*; grep '\"user\"' /secret/*")
        assert shown.split() == ["600", '"user":', f'"{service}",']
    assert docker("exec", "-u", "bob", deployment.one("agent"), "sh", "-c", "cat /nodes/*/*.json", check=False) == ""


def test_a_credential_is_revoked_at_all_three_servers_while_they_run(deployment):
    # It fails if any server still admits the credential.
    assert deployment.admin("credentials", "revoke", "node-n16") == b"node-n16 is revoked\n"


def test_the_web_page_is_on_loopback_alone_and_outlives_an_aggregator(deployment):
    assert docker("port", deployment.one("web")) == f"8080/tcp -> 127.0.0.1:{deployment.web_port}"
    address, _, token = json.loads(deployment.run("batchbus", "web", "--json"))["url"].partition("?token=")
    assert address == f"http://127.0.0.1:{deployment.web_port}/"
    request = urllib.request.Request(f"{address}metrics", headers={"Authorization": f"Bearer {token}"})
    with kill(deployment.one("aggregator")), urllib.request.urlopen(request, timeout=30) as page:
        assert b"batchbus_nodes" in page.read()


def test_a_job_outlives_its_agent_and_runs_again_after_its_container(deployment):
    job = as_bob(deployment, "qsub -j oe -- /bin/sh -c 'hostname >> tries; until [ -e go ]; do sleep 0.1; done'")
    host = until(lambda: as_bob(deployment, "cat tries || :"))
    agent = docker("inspect", "--format", "{{.Name}}", host).lstrip("/")
    with crash(agent):
        until(lambda: len(said(agent, '"serving"')) == 2)
    assert as_bob(deployment, "cat tries") == host and "until" in docker("top", agent)
    with kill(agent):
        pass
    assert len(as_bob(deployment, f"touch go; batchbus wait {job}; cat tries").split()) == 2


def test_a_paused_negotiator_is_replaced_and_appends_nothing_when_it_is_back(deployment):
    leader = deployment.leader()
    with pause(leader):
        as_bob(deployment, "batchbus wait $(qsub -j oe -- /bin/true)")
        end = deployment.streams()["DECIDED"]["state"]["last_seq"]
    until(lambda: said(leader, "standing by"))
    assert deployment.streams()["DECIDED"]["state"]["last_seq"] == end and deployment.leader() != leader


def assert_commands_work(deployment):
    assert "job_state = F" in as_bob(deployment, "job=$(qsub -h -- /bin/true); qstat $job; qdel $job; qstat -xf $job")


@pytest.mark.parametrize("service", ["router", "aggregator", "planner", "negotiator", "nats"])
def test_commands_see_no_error_through_the_loss_of_one(deployment, service):
    leaders = {"nats": lambda: deployment.stream_leader("DECIDED"), "negotiator": deployment.leader}
    with kill(leaders.get(service, lambda: deployment.one(service))()):
        assert_commands_work(deployment)
    deployment.await_replicas(SCALE)


def test_a_gate_leaves_a_server_that_has_lost_the_others(deployment):
    until(lambda: all(r["current"] for s in deployment.streams().values() for r in s["cluster"]["replicas"]), 60)
    connections = docker("exec", deployment.one("gate"), "busybox", "netstat", "-tn")
    address = re.search(r"(\S+):4222 +ESTABLISHED", connections)[1]
    shape = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
    (server,) = (name for name in deployment.containers(*SERVERS) if docker("inspect", "-f", shape, name) == address)
    with split(server):
        assert_commands_work(deployment)


def test_a_server_is_unhealthy_for_as_long_as_it_has_no_majority(deployment):
    first, second, last = deployment.containers(*SERVERS)

    def health():
        return docker("inspect", "--format", "{{.State.Health.Status}}", last)

    until(lambda: health() == "healthy", 90)
    with kill(first), kill(second):
        until(lambda: health() == "unhealthy", 90)
    until(lambda: health() == "healthy", 90)
    deployment.await_replicas(SCALE)
    assert_commands_work(deployment)


def test_jobs_cannot_reach_a_servers_monitoring_port(deployment):
    listening = docker("exec", deployment.one("nats1"), "netstat", "-ltn")
    assert re.findall(r"(\S+):8222 ", listening) == ["127.0.0.1"]


def test_nothing_is_lost_repeated_or_overbooked_through_faults(deployment):
    # This seed deals every kind of fault, and one to every service, in so few.
    record, strikes = soak.run(deployment, seed=1371, count=16)
    print(*soak.summary(deployment, record, strikes), sep="\n")
    assert record.violations() + soak.breakdowns(deployment) == []
    # Or else the limits were never put to the test.
    reached = {name.split()[0] for name, (used, most) in record.peaks().items() if used == most}
    assert reached == {"node", "quota", "reservation"}


def test_a_backup_comes_up_in_a_new_deployment(deployment):
    job = as_bob(deployment, "qsub -h -N kept -- /bin/true")
    backup = deployment.admin("backup", "-")
    deployment.remove()
    deployment.compose("up", "--detach", *SERVERS)
    deployment.admin("restore", "-", input=backup)
    deployment.start()
    deployment.run("batchbus", "release", "--cause", "restore")
    assert "kept" in as_bob(deployment, f"qrls {job}; batchbus wait {job}; qstat -x {job}")
    assert "Exit_status = 0" in as_bob(deployment, "qstat -xf 1")
