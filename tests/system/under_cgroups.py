"""Jobs under cgroup v2. test_cgroups.py runs these inside a kernel of its own, as root."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from batchbus.model.life_cycle import Phase
from batchbus_agent.declaration import declare
from tests.cluster import Cluster, alive, until
from tests.services.agent.keepers import WAITS, Keeper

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


def test_every_part_has_its_own_group_and_a_shutdown_interrupts_a_job_with_a_trap(tmp_path):
    group = enter("shutdown")
    keeper = Keeper(tmp_path).start(BATCHBUS_CGROUP=str(group))
    try:
        other = keeper.launch(keeper.job(nodes=("n2", "n1"), needs={"ncpus": 2}, terms={"mem": 64 << 20}))
        keeper.announced(other, Phase.RUNNING)
        (own,) = group.glob("batchbus-job.*")
        assert [(own / name).read_text() for name in ("cpu.max", "memory.max")] == ["200000 100000\n", f"{64 << 20}\n"]
        job = keeper.launch(keeper.job(f"trap 'exit 0' TERM; {WAITS}"))
        for process in (keeper.running(job), keeper.process):
            process.terminate()
        assert [keeper.result(each).cause for each in (job, other)] == ["interrupted"] * 2
        until(lambda: not list(group.glob("batchbus-job.*")))
    finally:
        keeper.close()


def test_a_keeper_with_no_journal_finds_a_job_by_its_group(tmp_path):
    group = enter("adoption")
    keeper = Keeper(tmp_path).start(BATCHBUS_CGROUP=str(group))
    try:
        job = keeper.launch(keeper.job("echo $$ > 1.test.pid; exec prlimit --locks=unlimited env -i sleep 1000"))
        process = keeper.running(job)
        keeper.kill()
        shutil.rmtree(keeper.spool)
        keeper.spool.mkdir()
        keeper.start(BATCHBUS_CGROUP=str(group)).launch(job.but(adopt=True))
        keeper.running(job)
        keeper.change(job, stop=True)
        assert keeper.result(job).cause == "stopped" and not alive(process)
        until(lambda: not list(group.glob("batchbus-job.*")))
    finally:
        keeper.close()
