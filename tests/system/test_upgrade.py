"""From this format on, a cluster is upgraded one process at a time, under load."""

import asyncio

import pytest

from batchbus import JobRequest
from batchbus.messages.formats import FORMAT
from tests.cluster import Cluster, until
from tests.next_release import NEXT_FORMAT, install_next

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
