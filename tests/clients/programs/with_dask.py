"""What a user of dask-jobqueue writes."""

import json
import os
import subprocess
import sys

from dask_jobqueue import PBSCluster
from distributed import Client

# Dask serves HTTP even with its dashboard off, and on every interface unless it is given an address.
LOOPBACK = {
    "scheduler_options": {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
}


def pbs_cluster(memory):
    return PBSCluster(
        cores=1,
        memory=memory,
        queue="workq",
        account="physics",
        walltime="00:05:00",
        log_directory=os.path.abspath("logs"),
        local_directory=os.path.abspath("scratch"),
        job_script_prologue=[f"export DASK_CONFIG={os.environ['DASK_CONFIG']}"],
        **LOOPBACK,
    )


def job_id():
    return os.environ["PBS_JOBID"]


def sum_of_squares(count):
    return sum(number * number for number in range(count)), job_id()


def jobs_in(states):
    command = ["qselect", "-N", "dask-worker", "-s", states]
    return subprocess.check_output(command, text=True).split()


def compute():
    with pbs_cluster("1GB") as cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        return client.submit(sum_of_squares, 100).result()


def scale_down_and_close(memory):
    with pbs_cluster(memory) as cluster, Client(cluster) as client:
        cluster.scale(jobs=4)
        cluster.sync(settled, cluster)
        cluster.wait_for_workers(2)
        running, queued = sorted(client.run(job_id).values()), jobs_in("Q")
        # Otherwise they would start in the room that the first deleted worker leaves.
        subprocess.run(["qhold", *queued], check=True)
        cluster.scale(jobs=3)
        cluster.sync(settled, cluster)
        return {"running": running, "queued": queued, "after_scaling": jobs_in("HR")}


async def settled(cluster):
    """scale() returns before its qsub and qdel commands have run."""
    await cluster


def lose_a_worker():
    with pbs_cluster("1GB") as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        future = client.submit(sum_of_squares, 100)
        _, lost = future.result()
        subprocess.run(["qdel", lost], check=True)
        subprocess.run(["batchbus", "wait", lost], capture_output=True)
        return {"lost": lost, "result": client.submit(sum_of_squares, 10).result()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
