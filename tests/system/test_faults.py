"""No acknowledged job is lost or run twice, whatever stops."""

import asyncio
import signal
from collections import Counter
from subprocess import PIPE

import psutil
import pytest

from batchbus import JobRequest, Refused
from batchbus.refusal import Code
from tests.cluster import Cluster, alive, until

SERVICES = ("router", "planner", "negotiator", "aggregator", "gate", "agent")
WAITS = "echo $$ >> pid; until [ -e go ]; do sleep 0.02; done; exit 5"


def marking(cluster, name):
    command = ["sh", "-c", f'echo {name} "$PBS_JOBID" >> {cluster.work}/marks']
    return JobRequest(command=command, stdout="/dev/null", stderr="/dev/null")


def marks(cluster):
    return Counter(tuple(line.split()) for line in (cluster.work / "marks").read_text().splitlines())


async def submit_all(cluster, client, count, acknowledged, on_progress=lambda: None):
    """Sixteen at a time, each with a key of its own."""
    names = iter([name for name in map(str, range(count)) if name not in acknowledged])

    async def submitter():
        for name in names:
            acknowledged[name] = await client.submit(marking(cluster, name), key=name)
            on_progress()

    await asyncio.gather(*(submitter() for _ in range(16)), return_exceptions=True)


@pytest.mark.parametrize("killed_at", [300, 700])
async def test_sigkill_of_everything_in_the_middle_of_a_thousand_submissions(own_cluster, killed_at):
    cluster, acknowledged = own_cluster, {}
    async with cluster.client(timeout=0) as client:
        await submit_all(cluster, client, 100, acknowledged)
        await client.wait(acknowledged["0"])
        await submit_all(cluster, client, 1000, acknowledged, lambda: len(acknowledged) == killed_at and cluster.kill())
    assert killed_at <= len(acknowledged) < 1000

    cluster.start()
    async with cluster.client() as client:
        assert all(job.exit_status == 0 for job in await client.wait(*acknowledged.values()))
        # Those that were in flight may or may not have been stored. Their keys settle it.
        await submit_all(cluster, client, 1000, acknowledged)
        assert (await client.wait_all()).succeeded == 1000
    assert marks(cluster) == dict.fromkeys(acknowledged.items(), 1)
    assert set(acknowledged.values()) == {f"{number}.test" for number in range(1, 1001)}


@pytest.mark.parametrize("service", ["planner", "negotiator"])
def test_a_job_is_taken_and_shown_while_a_service_is_stopped_and_runs_once_it_is_back(own_cluster, service):
    own_cluster.stop_service(service)
    job_id = own_cluster.shell("true")
    job = own_cluster.job(job_id)
    assert job["job_state"] == "Q" and f"waits for the {service}, which is down" in job["comment"]
    assert job_id in own_cluster.run("qstat").stdout
    own_cluster.serve(service)
    assert own_cluster.finished(job_id)["Exit_status"] == 0


def test_a_delete_that_cannot_be_applied_yet_says_so_and_is_applied_later(own_cluster):
    job_id = own_cluster.qsub("-h")
    own_cluster.stop_service("planner")
    assert "negotiator is down" in own_cluster.run("qdel", job_id, status=1).stderr
    own_cluster.serve("planner")
    assert own_cluster.finished(job_id)["substate"] == 91


async def test_clients_see_no_error_when_the_server_is_killed_and_every_service_reconnects(own_cluster):
    cluster, acknowledged = own_cluster, {}
    before = [cluster.process(service) for service in SERVICES]
    server = cluster.process("nats-server")
    async with cluster.client() as client:
        await submit_all(cluster, client, 300, acknowledged, lambda: len(acknowledged) == 100 and server.kill())
        assert (await client.wait_all()).succeeded == 300
    assert marks(cluster) == dict.fromkeys(acknowledged.items(), 1) and all(map(alive, before))


async def test_replicas_that_race_give_dense_ids_and_run_each_job_once(own_cluster):
    cluster, acknowledged, again = own_cluster, {}, {}
    for service in ("router", "router", "planner", "negotiator", "aggregator"):
        cluster.serve(service)
    until(lambda: all(any(line["event"] == "serving" for line in cluster.log(f"router-{n}")) for n in (2, 3)))
    async with cluster.client() as client:
        await asyncio.gather(submit_all(cluster, client, 400, acknowledged), submit_all(cluster, client, 400, again))
        assert (await client.wait_all()).succeeded == 400
    assert again == acknowledged and marks(cluster) == dict.fromkeys(acknowledged.items(), 1)
    assert all(
        any(line["event"] == "admitted" for line in cluster.log(name)) for name in ("router", "router-2", "router-3")
    )


async def test_a_paused_negotiator_that_comes_back_yields_to_the_one_that_took_over(own_cluster):
    cluster, acknowledged = own_cluster, {}
    paused = cluster.process("negotiator")
    cluster.serve("negotiator")
    async with cluster.client() as client:
        await submit_all(cluster, client, 100, acknowledged, lambda: len(acknowledged) == 50 and paused.suspend())
        await client.wait_all()
        paused.resume()
        await submit_all(cluster, client, 200, acknowledged)
        assert (await client.wait_all()).succeeded == 200
    assert marks(cluster) == dict.fromkeys(acknowledged.items(), 1)
    until(lambda: any("standing by" in line["event"] for line in cluster.log("negotiator")))


async def test_a_key_gives_its_first_answer_after_a_restart_and_cannot_name_two_requests(own_cluster):
    async with own_cluster.client() as client:
        first = await client.submit(marking(own_cluster, "a"), key="k")
        own_cluster.process("router").kill()
        assert await client.submit(marking(own_cluster, "a"), key="k") == first
        with pytest.raises(Refused) as refusal:
            await client.submit(marking(own_cluster, "b"), key="k")
    assert refusal.value.code == Code.KEY_REUSED


def test_running_jobs_their_limits_and_their_results_outlive_the_cluster(own_cluster):
    cluster = own_cluster
    patient, hasty = cluster.shell(WAITS), cluster.shell("echo $$ >> pid; sleep 100", "-l", "walltime=3")
    until(lambda: (cluster.work / "pid").exists() and len((cluster.work / "pid").read_text().split()) == 2)
    processes = [psutil.Process(int(pid)) for pid in (cluster.work / "pid").read_text().split()] + cluster.keepers()
    assert cluster.stop() == 0
    (cluster.work / "go").touch()
    until(lambda: not any(map(alive, processes)))
    cluster.start()
    assert [(job["Exit_status"], job["run_count"]) for job in map(cluster.finished, (patient, hasty))] == [
        (5, 1),
        (-29, 1),
    ]


def test_a_job_whose_keeper_is_killed_goes_on_and_is_not_run_again(own_cluster):
    cluster = own_cluster
    job_id = cluster.shell(WAITS)
    until(lambda: any(line.get("event") == "started" for line in cluster.log("../nodes/n1/keeper")))
    cluster.keepers()[0].kill()
    assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0
    assert cluster.job(job_id)["job_state"] == "R"
    (cluster.work / "go").touch()
    assert "exit status is not known" in cluster.finished(job_id)["comment"]
    assert len((cluster.work / "pid").read_text().split()) == 1


def test_every_service_logs_json_and_stops_cleanly_on_sigterm(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.finished(job_id := cluster.shell("true"))
        processes = cluster.children() + cluster.keepers()
        cluster.launcher.send_signal(signal.SIGTERM)
        assert cluster.launcher.wait() == 0
        until(lambda: not any(map(alive, processes)))
    for service in (*SERVICES[:-1], "agent-n1", "../nodes/n1/keeper"):
        lines = cluster.log(service)
        assert len(lines) == (cluster.folder / f"logs/{service}.log").read_text().count("\n")
        assert lines[-1]["event"] == "stopped" and "error" not in {line["level"] for line in lines}
        about_jobs = [line for line in lines if line["event"] in ("admitted", "normalised", "started", "ended")]
        assert {line["job"] for line in about_jobs} == (
            set() if service in ("aggregator", "gate", "agent-n1") else {job_id}
        )


async def test_a_key_covers_every_verb(cluster):
    async with cluster.client() as client:
        job_id = await client.submit(JobRequest(script="", hold=True))
        for key, name in (("a", "one"), ("b", "two"), ("a", "one")):
            await client.request("alter", {"id": job_id, "key": key, "changes": {"name": name}}, dict)
        assert (await client.job(job_id)).name == "two"
        await client.request("hold", {"ids": [job_id], "key": "c"}, dict)
        with pytest.raises(Refused, match="used for another request"):
            await client.request("delete", {"ids": [job_id], "key": "c"}, dict)
        await client.delete(job_id)


def test_a_second_run_with_no_options_has_the_first_ones_site_and_nodes(own_cluster):
    job_id = own_cluster.shell(WAITS)
    own_cluster.stop()
    (own_cluster.work / "go").touch()
    own_cluster.start(again=True)
    assert own_cluster.finished(job_id)["exec_host"] == "n1/0"


async def test_waits_outlast_an_outage_that_other_requests_give_up_on(own_cluster):
    cluster, impatient = own_cluster, {"BATCHBUS_TIMEOUT": "0.2"}
    options = {"env": cluster.env | impatient, "cwd": cluster.work, "stdout": PIPE, "stderr": PIPE}
    blocked = await asyncio.create_subprocess_exec(
        "qsub", "-W", "block=true", "-d", ".", "--", "sh", "-c", WAITS, **options
    )
    try:
        job_id = (await blocked.stdout.readline()).decode().strip()
        until((cluster.work / "pid").exists)
        async with cluster.client(timeout=0.2) as client:
            waiting = asyncio.create_task(client.wait(job_id))
            await asyncio.to_thread(cluster.stop)
            assert (await blocked.stderr.readline()).endswith(b"; still trying\n")
            with pytest.raises(Refused):
                await client.job(job_id)
            assert "no cluster answers" in cluster.run("batchbus", "wait", job_id, status=1, env=impatient).stderr
            (cluster.work / "go").touch()
            await asyncio.to_thread(cluster.start)
            assert [job.exit_status for job in await waiting] == [5]
        assert await blocked.wait() == 5
    finally:
        if blocked.returncode is None:
            blocked.kill()
