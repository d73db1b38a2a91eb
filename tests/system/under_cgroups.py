"""Jobs under cgroup v2. test_cgroups.py runs these inside a kernel of its own, as root."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from batchbus_agent.declaration import declare
from tests.cluster import Cluster, alive, until

TOP = Path("/sys/fs/cgroup")


def enter(name, **files):
    (TOP / "cgroup.subtree_control").write_text("+cpu +memory")
    (TOP / name).mkdir()
    for file, text in files.items():
        (TOP / name / file.replace("_", ".")).write_text(text)
    (TOP / name / "cgroup.procs").write_text("0")
    return TOP / name


def enforcement(cluster):
    return json.loads(cluster.run("pbsnodes", "-F", "json", "n1").stdout)["nodes"]["n1"]["enforcement"]


def test_a_node_declares_no_more_than_its_container_may_use():
    enter("container", memory_max="700M", cpu_max="50000 100000")
    assert [declare("n")[1][name] for name in ("ncpus", "mem")] == ["1", f"{700 << 10}kb"]


@pytest.fixture(scope="module")
def delegated(tmp_path_factory):
    group = enter("delegated")
    os.setxattr(group, "trusted.delegate", b"1")
    with Cluster(tmp_path_factory.mktemp("delegated"), options=["--multi-user"]) as cluster:
        yield cluster, group


def as_nobody(cluster, line, **resources):
    job = {"command": ["/bin/sh", "-c", line], "directory": "/", "resources": resources}
    job |= {"stdout": "/dev/null", "stderr": "/dev/null"}
    program = "import sys; from batchbus_cli.gate import Gate; import os, json; os.setuid(65534); "
    program += "print(Gate().change('submit', {'jobs': [json.loads(sys.argv[1])]})['ids'][0])"
    gate = {"BATCHBUS_DIR": "/run/batchbus"}
    return cluster.run(
        sys.executable, "-c", f"import batchbus.units; {program}", json.dumps(job), env=gate
    ).stdout.strip()


def test_the_kernel_holds_a_job_to_its_memory(delegated):
    cluster, _ = delegated
    assert enforcement(cluster) == "cgroup v2"
    line = "dd if=/dev/zero of=/dev/null count=1 bs=60M; sleep 1"
    over, within = (cluster.finished(as_nobody(cluster, line, mem=size)) for size in ("30mb", "90mb"))
    assert (over["Exit_status"], within["Exit_status"]) == (-27, 0) and "mem reached limit 30mb" in over["comment"]


def test_a_job_has_its_cpus_and_even_an_untraceable_daemon_ends_with_it(delegated):
    cluster, group = delegated
    other = as_nobody(cluster, "sleep 1000")
    daemon = "setsid prlimit --locks=unlimited sh -c 'sleep 1000 & echo $! > /run/pid'"
    job_id = as_nobody(cluster, f"{daemon}; until [ -e /run/go ]; do sleep 0.2; done", ncpus=3)
    process = psutil.Process(int(until(lambda: Path("/run/pid").exists() and Path("/run/pid").read_text())))
    own = TOP / Path(f"/proc/{process.pid}/cgroup").read_text().strip().removeprefix("0::/")
    assert own.parent == group and process.uids().real == 65534
    assert [(own / name).read_text() for name in ("cpu.max", "memory.max")] == ["300000 100000\n", "max\n"]
    Path("/run/go").touch()
    assert cluster.finished(job_id)["Exit_status"] == 0 and not alive(process) and not own.exists()
    cluster.run("qdel", other)
    assert cluster.finished(other)["Exit_status"] == 271


def test_cpu_time_counts_orphans_that_have_ended(delegated):
    cluster, _ = delegated
    line = "while :; do (timeout 0.2 sh -c 'while :; do :; done' &); sleep 0.25; done"
    assert cluster.finished(as_nobody(cluster, line, cput=1))["Exit_status"] == -28
