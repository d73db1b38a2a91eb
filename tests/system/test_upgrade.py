"""From this format on, a cluster is upgraded one process at a time, under load."""

import asyncio

import pytest

from batchbus import JobRequest
from batchbus.messages.formats import FORMAT
from batchbus_admin.launcher.server_binary import find_server
from tests.cluster import Cluster, alive, until
from tests.next_release import NEXT_FORMAT, install_next
from tests.released import install_release, why_not

CORE = ("negotiator", "aggregator", "planner", "router")


@pytest.mark.timeout(300)
async def test_a_rolling_upgrade_loses_nothing_and_the_format_rises_once_all_can_read_it(tmp_path):
    newer, done = install_next(tmp_path / "next"), asyncio.Event()

    def upgrade(cluster):
        for service in CORE:
            cluster.serve(service, **newer)
            cluster.stop_service(service)
        until(lambda: cluster.alerts("upgrade") == [f"Not yet upgraded to read format {NEXT_FORMAT}: node n1."])
        assert cluster.status()["format"] == FORMAT
        cluster.stop_service("agent")
        credential = str(cluster.folder / "credentials/node-n1.json")
        cluster.serve("agent", BATCHBUS_NODE=cluster.nodes[0], BATCHBUS_CREDENTIAL=credential, **newer)
        until(lambda: cluster.status()["format"] == NEXT_FORMAT, 90)

    async def load(client):
        count = 0
        while not done.is_set():
            job = JobRequest(command=["/bin/sh", "-c", f"echo {count} >>ran"], directory=str(cluster.work))
            await client.wait(await client.submit(job))
            await asyncio.sleep(0.1)
            count += 1
        return count

    with Cluster(tmp_path) as cluster:
        long = cluster.shell("touch began; until [ -e go ]; do sleep 0.1; done; exit 7")
        until((cluster.work / "began").exists)
        async with cluster.client() as client:
            loading = asyncio.create_task(load(client))
            await asyncio.to_thread(upgrade, cluster)
            done.set()
            count = await loading
        assert (cluster.work / "ran").read_text().split() == list(map(str, range(count)))
        (cluster.work / "go").touch()
        assert (cluster.finished(long)["Exit_status"], cluster.alerts("upgrade")) == (7, [])
        refused = cluster.run("timeout", "60", "batchbus", "serve", "planner", status=1).stderr
        assert f"has format {NEXT_FORMAT}, and this batchbus reads up to format {FORMAT}: upgrade it" in refused


@pytest.mark.skipif(bool(why_not()), reason=why_not())
def test_the_step_from_0_1_0_stops_the_services_and_no_job(tmp_path):
    released = install_release(tmp_path / "released")
    nodes = ("n1:ncpus=4:ngpus=2", "n2:ncpus=4:ngpus=2")
    waits = "touch $PBS_JOBID; until [ -e go ]; do sleep 0.05; done; echo $PBS_JOBID >>ran"
    with Cluster(tmp_path, nodes=nodes, **released, BATCHBUS_NATS_SERVER=find_server()) as cluster:
        single = cluster.shell(f"{waits}; exit 7", "-l", "select=ngpus=1:host=n1")
        wide = cluster.shell(f"{waits}; exit 8", "-l", "select=host=n1+ngpus=1:host=n2")
        doomed = cluster.shell(waits)
        never_ran = cluster.shell("true", "-h")
        let_go = cluster.shell("true", "-h", "-W", f"depend=afterany:{never_ran}")
        cluster.run("qdel", never_ran)
        until(lambda: all((cluster.work / job).exists() for job in (single, wide, doomed)))
        old_keepers = cluster.keepers()
        cluster.stop()
        del cluster.env["PYTHONPATH"]
        cluster.start()
        assert cluster.status()["format"] == FORMAT
        for name in ("n1", "n2"):
            gpu = cluster.shell(f"echo $CUDA_VISIBLE_DEVICES >{name}", "-l", f"select=ngpus=1:host={name}")
            assert cluster.finished(gpu)["Exit_status"] == 0 and (cluster.work / name).read_text() == "1\n"
        cluster.run("qrls", let_go)
        cluster.run("qdel", doomed)
        assert [cluster.finished(job)["Exit_status"] for job in (let_go, doomed)] == [0, 271]
        (cluster.work / "go").touch()
        assert [cluster.finished(job)["Exit_status"] for job in (single, wide)] == [7, 8]
        assert sorted((cluster.work / "ran").read_text().split()) == [single, wide]
        until(lambda: not any(map(alive, old_keepers)))
