"""One run of Slurm, tuned by its high-throughput guide, in a network namespace. Prints its figures as JSON."""

import json
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.benchmarks.figures import seconds
from tests.cluster import until

JOBS, WAITING = 400, 10_000
CONFIG = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.2)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
MpiDefault=none
SchedulerType=sched/builtin
PriorityType=priority/basic
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/pgid
TaskPlugin=task/none
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
MinJobAge=5
MaxJobCount=100000
MaxArraySize=10000
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName={host} NodeAddr=127.0.0.2 CPUs=64
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def submit(count, *options):
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda _: run("sbatch", "-o", "/dev/null", *options), range(count)))


def rate(count, *options):
    def all_through():
        submit(count, *options)
        while run("squeue", "-h", "-o", "%i"):
            time.sleep(0.1)

    return JOBS / seconds(all_through)


def figures(folder):
    (script := folder / "job.sh").write_text("#!/bin/sh\ntrue\n")
    found = {
        "array": rate(1, f"--array=1-{JOBS}", "--wrap", "exec /bin/true"),
        "commands": rate(JOBS, "--wrap", "exec /bin/true"),
        "scripts": rate(JOBS, script),
        "start": 1000 * median(seconds(lambda: run("srun", "/bin/true")) for _ in range(20)),
        "submits": 1000 / seconds(lambda: submit(1000, "--hold", script)),
    }
    submit(WAITING - 1000, "--hold", script)
    return found | {"listing": 1000 * median(seconds(lambda: run("squeue")) for _ in range(5))}


with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
    folder = Path(name)
    folder.chmod(0o755)
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    (folder / "munge.key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
    munged = ["munged", "--foreground", "--force", "--num-threads=10", f"--socket={folder}/munge.sock", *files]
    for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
        daemon = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        stack.callback(daemon.kill)
        until((folder / "munge.sock").exists)
    until(lambda: "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True).stdout)
    print(json.dumps(figures(folder)))
