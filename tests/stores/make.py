"""Makes the sample store of the present format: python -m tests.stores.make

Run it once for each new format, and never replace the samples of a format that has been released.
"""

import asyncio
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from batchbus import api
from batchbus.bus.jetstream import stream_info
from batchbus.messages import subjects
from batchbus.messages.formats import FORMAT
from tests.benchmarks.simulated import simulated_cluster
from tests.cluster import EXAMPLE_SITE, connected

SITE = 'history = "36500d"\n' + EXAMPLE_SITE.replace('["root"]', '["alice"]')
YEAR_2100 = 4102444800


async def contents(client):
    """What must be the same whenever the store is opened."""
    jobs = [job async for job in client.jobs(api.JobQuery(finished=True, members=True, full=True))]
    fields = ("resources", "holds", "attempts", "depend", "command", "variables", "submitted")
    return {
        "jobs": [
            [
                job.id,
                job.name,
                job.owner,
                job.queue,
                job.state,
                job.exit_status,
                *(getattr(job.detail, f) for f in fields),
            ]
            for job in jobs
        ],
        "events": [len((await client.explain(job.id)).history) for job in jobs[:8]],
        "reservations": [
            [item.id, item.start, item.end, item.owner] for item in await client.reservations(finished=True)
        ],
        "site": (await client.request("site", {}, api.SiteView)).source,
    }


async def fill(client, later):
    async def submit(**job):
        message = {"jobs": [{"command": ["work"]} | job], "workdir": "/home/alice", "host": "login1"}
        return (await client.request("submit", message, api.Accepted)).ids[0]

    done = await submit(command=None, script="#PBS -q uv\n#PBS -v A=b\necho hello\n", array="1-3")
    await client.wait(done)
    held = await submit(hold=True, depend=f"afterok:{done}")
    await client.alter(held, api.Options(name="renamed"))
    await client.delete(await submit(hold=True))
    stage = api.StageRequest(duration=3600, resources={"ncpus": 2})
    booked = await client.reserve(api.Reserve(stages=[stage], arrival=YEAR_2100, host="login1"))
    if later:
        await client.unreserve(booked.id)
        await submit(name="long", array="1-3")
    return submit


async def make(cluster):
    async with cluster.client("alice") as client, connected(cluster.credential("backup")) as bus:
        submit = await fill(client, later=False)
        # So that some of it is in snapshots and HISTORY, and some in the streams.
        while (await stream_info(bus, subjects.DECIDED)).state.first_seq < 15:
            await client.wait(await submit())
            await asyncio.sleep(0.2)
        await fill(client, later=True)
        return await contents(client)


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    (target := Path(__file__).with_name(f"format-{FORMAT}")).mkdir()
    with tempfile.TemporaryDirectory() as folder:
        with simulated_cluster(folder, 2, SITE, users=["alice"], BATCHBUS_SNAPSHOT_EVENTS="1") as cluster:
            (target / "contents.json").write_text(json.dumps(asyncio.run(make(cluster))) + "\n")
            cluster.run("batchbus", "backup", "sample.backup")
        shutil.copyfile(cluster.work / "sample.backup", target / "sample.backup")
        with tarfile.open(target / "store.tar.gz", "w:gz") as archive:
            archive.add(cluster.folder / "store", "store", filter=anonymous)
