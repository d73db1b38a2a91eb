"""Faults planted in each service of a real cluster, and clocks that jump in them."""

import asyncio
import json
import time

import pytest

from batchbus import JobRequest
from batchbus.bus.event_log import Batch, Stream
from batchbus.bus.snapshots import list_snapshots
from batchbus.messages import subjects
from tests.cluster import Cluster, connected, until
from tests.meddling import Meddling
from tests.system.test_operations import metrics
from tests.system.test_storage import OFTEN, QUIET, churn, extent, on_bus

DAY = 86400
CORE = ("router", "planner", "negotiator", "aggregator")


def test_a_fault_in_any_service_costs_one_command_or_job_and_is_logged_counted_and_shown(tmp_path):
    meddling = Meddling(
        tmp_path,
        router=[("batchbus_router.admission:Admission._spec", "args[1].name == 'router'")],
        planner=[("batchbus_planner.proposer:proposal_for", "True")],
        negotiator=[
            ("batchbus.feasibility.backfill:Outlook.fit", "args[1].spec.name == 'pass'"),
            ("batchbus_negotiator.commands:_control", "args[1].action == 'signal'"),
        ],
        aggregator=[("batchbus.state.image:StateImage.of", "True")],
    )
    with Cluster(tmp_path, **meddling.env, **OFTEN) as cluster:
        cluster.serve("negotiator")
        processes = [cluster.process(service).pid for service in CORE]
        running = cluster.shell("sleep 100")
        for command in (["qsub", "-N", "router"], ["pbs_rsub", "-R", "203601010000", "-D", "60"], ["qsig", running]):
            assert "fault in batchbus (ZeroDivisionError: planted)" in cluster.run(*command, status=1).stderr
        held = cluster.shell("exit 4", "-N", "pass")
        assert cluster.job(held)["Hold_Types"] == "s" and "planted" in cluster.job(held)["comment"]
        ids = cluster.run("batchbus", "submit", "--jsonl", "-", input=f"{json.dumps(QUIET)}\n" * 200).stdout.split()
        cluster.run("batchbus", "wait", *ids)
        until(lambda: len(cluster.alerts("fault")) == 5)
        assert f"job {held.partition('.')[0]} is held" in cluster.run("batchbus", "status").stdout
        counted = metrics(cluster)
        for service, part in zip(
            (*CORE, "negotiator"), ("request", "command", "pass", "snapshot", "command"), strict=True
        ):
            assert counted("faults_total", service=service, part=part) == 1
            assert any(line.get("part") == part and "Traceback" in line["exception"] for line in cluster.log(service))
        meddling.mend()
        assert "released 1 of 1" in cluster.run("batchbus", "release", "--cause", "fault").stdout
        cluster.run("qdel", running)
        assert [cluster.finished(job)["Exit_status"] for job in (held, running)] == [4, 271]
        assert [cluster.process(service).pid for service in CORE] == processes
        assert not any(line["event"] == "started" for line in cluster.log("negotiator-2"))


async def test_half_a_batch_from_a_router_that_died_breaks_no_read_or_command(own_cluster, monkeypatch):
    job = own_cluster.qsub("-h")
    async with connected(own_cluster.credential("router")) as bus:
        monkeypatch.setattr(type(bus), "max_payload", 64)
        stream = Stream(
            bus,
            subjects.ADMITTED,
            str,
            lambda _: None,
            await asyncio.to_thread(lambda: extent(own_cluster, subjects.ADMITTED).last_seq),
        )
        store = stream._store

        async def die_after_one(frame, sequence):
            await store(frame, sequence)
            raise SystemError

        monkeypatch.setattr(stream, "_store", die_after_one)
        with pytest.raises(SystemError):
            await stream.append(Batch(0, ["x" * 200]))
    assert own_cluster.job(job)["job_state"] == "H"
    assert not any(replica["faults"] for replica in own_cluster.status()["replicas"])
    own_cluster.run("qalter", "-N", "other", job)
    assert own_cluster.job(job)["Job_Name"] == "other"


@pytest.mark.parametrize("from_the_start", [False, True])
def test_clocks_that_are_far_ahead_for_a_while_destroy_nothing_and_are_reported(tmp_path, from_the_start):
    meddling = Meddling(tmp_path)

    async def submit(key):
        async with cluster.client() as client:
            return await client.submit(JobRequest(script="", hold=True), key=key, workdir="/")

    with Cluster(tmp_path, **meddling.env, **OFTEN) as cluster:
        cluster.finished(old := cluster.shell("exit 3"))
        churn(cluster)
        cluster.run("pbs_rsub", "-R", time.strftime("%Y%m%d%H%M", time.localtime(time.time() + 7200)), "-D", "600")
        reserved, keyed = cluster.shell("true", "-q", "R1"), asyncio.run(submit("once"))
        if from_the_start:
            cluster.stop()
        for service, seconds in (("aggregator", 40 * DAY), ("negotiator", DAY), ("router", 1000)):
            meddling.move_clock(seconds, service)
        if from_the_start:
            cluster.start()
        asyncio.run(submit("another"))
        assert asyncio.run(submit("once")) == keyed
        churn(cluster, extent(cluster, subjects.DECIDED).last_seq)
        (skew,) = until(lambda: [alert for alert in cluster.alerts("clock") if "router" in alert])
        assert "is 3,456,000 s ahead" in skew and "is 86,400 s ahead" in skew
        meddling.move_clock(0, *CORE)
        until(lambda: not cluster.alerts("clock"))
        assert (cluster.job(old)["Exit_status"], cluster.job(reserved)["job_state"]) == (3, "Q")
        assert extent(cluster, subjects.HISTORY).first_seq == 1 and on_bus(cluster, list_snapshots)
        assert from_the_start or "node down" not in {line["event"] for line in cluster.log("negotiator")}
        last = json.loads(cluster.run("batchbus", "explain", "--json", cluster.qsub("-h")).stdout)
        assert last["history"][0]["time"] < time.time()


def test_usage_has_the_days_that_have_left_history_and_the_log_catches_up_after_an_outage(tmp_path):
    meddling = Meddling(tmp_path)
    cluster = Cluster(tmp_path, **meddling.env, **OFTEN)
    meddling.move_clock(-40 * DAY, *CORE)
    with cluster:
        cluster.finished(cluster.shell("exit 3"))
        churn(cluster)
        cluster.stop()
        meddling.move_clock(0, *CORE)
        cluster.start()
        cluster.run("batchbus", "usage", "--accounting", "log")
        day = time.localtime(time.time() - 40 * DAY)
        assert ";E;1.test;" in (cluster.work / "log" / time.strftime("%Y%m%d", day)).read_text()
        before = json.loads(cluster.run("batchbus", "usage", "--json", "--since", "45d").stdout)["rows"]
        (tmp_path / "short.toml").write_text('name = "test"\nhistory = 1')
        cluster.run("batchbus", "site", "apply", tmp_path / "short.toml")
        until(lambda: "history no longer has it" in cluster.run("qstat", "-x", "1", status=None).stderr)
        cluster.run("batchbus", "backup", "copy.backup")
    with_backup = Cluster(tmp_path / "elsewhere", 'name = "test"\nhistory = 1')
    with_backup.run("batchbus", "restore", cluster.work / "copy.backup")
    with with_backup:
        after = with_backup.run("batchbus", "usage", "--json", "--since", time.strftime("%F", day))
    assert json.loads(after.stdout)["rows"] == before and before[0]["failed"] == 1 and not after.stderr
