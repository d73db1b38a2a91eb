"""One run of HyperQueue, from its makers' package. Prints its figures as JSON."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

JOBS = 8000


def rate(client, mark):
    """Until the last task leaves its mark, as the client's wait looks only once a second."""
    began, job = time.time(), Job()
    for _ in range(JOBS - 1):
        job.program(["/bin/true"], stdout=None, stderr=None)
    job.program(["/bin/touch", str(mark)], stdout=None, stderr=None, priority=-1)
    assert client.wait_for_jobs([client.submit(job)])
    ended = mark.stat().st_mtime
    assert time.time() - ended < 1.5, "the mark was not left by the last task"
    return JOBS / (ended - began)


if len(sys.argv) > 1:
    with LocalCluster(sys.argv[1], WorkerConfig(cores=64)):
        print("ready", flush=True)
        threading.Event().wait()
with tempfile.TemporaryDirectory() as folder:
    server = subprocess.Popen([sys.executable, "-m", __spec__.name, folder], stdout=subprocess.PIPE)
    try:
        assert b"ready\n" in server.stdout
        print(json.dumps({"commands": rate(Client(folder), Path(folder, "mark"))}))
    finally:
        server.kill()  # It ignores SIGTERM.
        server.wait()
