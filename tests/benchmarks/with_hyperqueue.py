"""One run of HyperQueue, from its makers' package. Prints its figures as JSON."""

import json
import subprocess
import sys
import tempfile
import threading

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

from tests.benchmarks.figures import seconds

JOBS = 8000


def rate(client):
    def run():
        job = Job()
        for _ in range(JOBS):
            job.program(["/bin/true"], stdout=None, stderr=None)
        assert client.wait_for_jobs([client.submit(job)])

    return JOBS / seconds(run)


if len(sys.argv) > 1:
    with LocalCluster(sys.argv[1], WorkerConfig(cores=64)):
        print("ready", flush=True)
        threading.Event().wait()
with tempfile.TemporaryDirectory() as folder:
    server = subprocess.Popen([sys.executable, "-m", __spec__.name, folder], stdout=subprocess.PIPE)
    try:
        assert b"ready\n" in server.stdout
        print(json.dumps({"commands": rate(Client(folder))}))
    finally:
        server.kill()  # It ignores SIGTERM.
        server.wait()
