"""Status, metrics, health, watching and accounting, as an administrator would use them."""

import asyncio
import csv
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from urllib.parse import parse_qs, urlsplit

import pytest
from pbsparse import get_pbs_records
from prometheus_client.parser import text_string_to_metric_families

from batchbus import JobRequest
from tests.cluster import ME, Cluster, until

ODD_NAME = 'a b;c="d" <&\'é'


def get(url, **headers):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            urllib.request.Request(url, None, headers)
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def metrics(cluster):
    url = urlsplit(cluster.run("batchbus", "web").stdout.strip())
    _, text = get(f"http://{url.netloc}/metrics", Authorization=f"Bearer {parse_qs(url.query)['token'][0]}")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return lambda name, **labels: sum(
        s.value for s in samples if s.name == f"batchbus_{name}" and labels.items() <= s.labels.items()
    )


def replicas(cluster, service):
    found = json.loads(cluster.run("batchbus", "status", "--json", status=None).stdout)["replicas"]
    return [replica for replica in found if replica["service"] == service]


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A cluster on which one of each kind of job has ended, and two are live."""
    with Cluster(tmp_path_factory.mktemp("used")) as cluster:
        failed = cluster.shell(
            "sleep 1; exit 3", "-N", ODD_NAME, "-P", "=cmd|x", "-A", "a;b", "-l", "ncpus=2,mem=1gb,walltime=60"
        )
        ids = [failed, cluster.shell("true", "-J", "1-2"), cluster.shell("true", "-W", f"depend=afterok:{failed}")]
        cluster.run("qdel", cluster.qsub("-h"))
        cluster.run("batchbus", "wait", *ids, status=1)
        running = cluster.shell("sleep 100", "-l", "ncpus=4")
        cluster.qsub("-h", "-J", "1-5")
        cluster.run("qrerun", running)
        until(lambda: cluster.job(running)["run_count"] == 2)
        yield cluster


def test_metrics_give_jobs_waits_utilisation_lag_and_commit_latency(used):
    until(lambda: metrics(used)("commit_seconds_count", service="negotiator") > 5)
    value = metrics(used)
    assert [value("jobs", state=state) for state in ("running", "held", "queued")] == [1, 5, 0]
    assert [value("jobs_ended_total", cause=cause) for cause in ("succeeded", "exit", "deleted")] == [2, 1, 1]
    assert (value("wait_seconds_count"), value("utilisation", resource="ncpus"), value("nodes", state="usable")) == (
        5,
        0.5,
        1,
    )
    assert value("replica", role="active") == 5 and value("commit_seconds_sum", service="router") > 0


def test_usage_is_a_table_json_or_csv_that_a_spreadsheet_takes_as_text(used):
    rows = json.loads(used.run("batchbus", "usage", "--json", "--since", "1h").stdout)["rows"]
    assert [(row["user"], row["project"], row["jobs"], row["failed"]) for row in rows] == [
        (ME, "", 3, 0),
        (ME, "=cmd|x", 1, 1),
    ]
    assert 2 <= rows[1]["cpu_hours"] * 3600 < 20
    table = list(csv.DictReader(used.run("batchbus", "usage", "--csv", "--by", "Project").stdout.splitlines()))
    assert [row["project"] for row in table] == ["", "'=cmd|x"]
    assert used.run("batchbus", "usage", "--by", "queue").stdout.splitlines()[-1].split()[:3] == ["workq", "4", "1"]
    old = used.run("batchbus", "usage", "--since", "2001-01-01", "--until", "9999-12-31 08:00")
    assert len(old.stdout.splitlines()) == 4 and "history is kept only from" in old.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--since", "31/01/27"], "is not a time"),
        (["--since", "2999-01-01"], "is empty"),
        (["--until", "40d"], "over before history begins"),
        (["--since", "9999-01-01", "--until", "9999-12-31"], "is empty"),
        (["--by", "node"], "cannot total by"),
    ],
)
def test_a_bad_period_or_grouping_is_named(used, words, message):
    assert message in used.run("batchbus", "usage", *words, status=None).stderr


def test_pbsparse_reads_the_accounting_log(used):
    used.run("batchbus", "usage", "--accounting", "logs")
    files = sorted((used.work / "logs").iterdir())
    assert "".join(path.read_text() for path in files) == used.run("batchbus", "usage", "--pbs").stdout
    records = [record for path in files for record in get_pbs_records(str(path), process=True)]
    kinds = {}
    for record in records:
        kinds[record.short_id] = kinds.get(record.short_id, "") + record.type
    assert kinds == {"1": "QSE", "2[]": "Q", "2[1]": "SE", "2[2]": "SE", "3": "QA", "4": "QD", "5": "QSRS", "6[]": "Q"}
    (end,) = (record for record in records if (record.short_id, record.type) == ("1", "E"))
    assert (end.user, end.jobname, end.account, end.Exit_status) == (ME, "a_b_c=_d__<&_é", "a_b", "3")
    assert [end.Resource_List[name] for name in ("ncpus", "mem", "walltime")] == [2, 1, 60]
    assert end.get_nodes() == ["n1"] and end.resources_used["walltime"] >= 1 and end.waittime >= 0
    assert files[-1].name == time.strftime("%Y%m%d", records[-1].time.timetuple())


def test_the_sites_history_replays_as_a_trace(used):
    trace = used.run("batchbus", "usage", "--swf").stdout
    assert "; MaxProcs: 8" in trace and {len(line.split()) for line in trace.splitlines() if line[0] != ";"} == {18}
    (used.work / "own.swf").write_text(trace)
    assert json.loads(used.run("batchbus", "replay", "own.swf", "--cpus", "8", "--json").stdout)["jobs"] == 3


def test_status_shows_who_is_active_who_is_behind_and_what_is_down(own_cluster):
    cluster = own_cluster
    standby = cluster.serve("negotiator")
    until(lambda: sorted(r["role"] for r in replicas(cluster, "negotiator")) == ["active", "standby"])
    assert "nodes: 1 usable" in cluster.run("batchbus", "status").stdout
    cluster.stop_service("negotiator")
    until(lambda: [(r["pid"], r["role"]) for r in replicas(cluster, "negotiator")] == [(standby.pid, "active")])
    cluster.process("planner").suspend()
    until(lambda: [r["role"] for r in replicas(cluster, "planner")] == ["silent"])
    assert ["planner", "down"] in [
        line.split()[:2] for line in cluster.run("batchbus", "status", status=1).stdout.splitlines()
    ]


def test_a_service_is_healthy_while_it_serves_and_can_reach_the_bus(own_cluster):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own_cluster.serve("router", BATCHBUS_HEALTH=str(port))
    until(lambda: get(f"http://127.0.0.1:{port}/healthz") == (200, "active\n"))
    own_cluster.stop()
    until(lambda: get(f"http://127.0.0.1:{port}/healthz") == (503, "the bus is not reachable\n"))


async def test_watchers_miss_no_end_while_the_cluster_is_killed_and_started_again(own_cluster):
    cluster = own_cluster
    command = ["batchbus", "watch", "--json", "--after", "0,0"]
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE, text=True) as process:
        try:
            async with cluster.client(timeout=1) as client:
                waits = JobRequest(command=["sh", "-c", f"until [ -e {cluster.work}/go ]; do sleep 0.02; done; exit 4"])
                job_id = await client.submit(waits, workdir=str(cluster.work))
                events = client.watch()
                assert [(await anext(events)).state for _ in range(2)] == ["Q", "R"]
                end = asyncio.ensure_future(anext(events))
                until((cluster.work / "STDIN.o1.running").exists)
                assert [json.loads(process.stdout.readline())["state"] for _ in range(2)] == ["Q", "R"]
                await asyncio.to_thread(cluster.kill)
                (cluster.work / "go").touch()
                await asyncio.to_thread(cluster.start)
                assert ((await end).id, (await end).state, (await end).exit_status) == (job_id, "F", 4)
            assert json.loads(process.stdout.readline())["state"] == "F"
        finally:
            process.terminate()


def test_a_bare_qstat_is_always_what_the_jobs_own_rows_say(own_cluster):
    cluster = own_cluster

    def states():
        table = cluster.run("qstat").stdout
        assert table == cluster.run("qstat", "workq").stdout
        return "".join(line.split()[4] for line in table.splitlines()[2:])

    assert states() == ""
    held = cluster.run(
        "batchbus", "submit", "--jsonl", "-", input='{"script": "", "hold": true}\n' * 1200
    ).stdout.split()
    assert states() == "H" * 1200
    cluster.run("qdel", *held[:-1])
    cluster.run("qalter", "-N", "renamed", held[-1])
    cluster.qsub("-l", "ncpus=99", "-a", time.strftime("%Y%m%d%H%M.%S", time.localtime(time.time() + 5)))
    assert states() == "HW"
    cluster.stop_service("planner")
    cluster.qsub()
    until(lambda: " W " not in cluster.run("qstat").stdout)
    assert states() == "HQQ"
