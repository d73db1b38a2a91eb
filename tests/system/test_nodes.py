"""Nodes: the site's scripts, health, removal and reboots."""

import json
import os
import socket

import psutil
import pytest

from tests.cluster import ME, Cluster, alive, until

TWO = ("n1:ncpus=4:ngpus=1", "n2:ncpus=2")
WAITS = "echo $$ >> pid; until [ -e go ]; do sleep 0.02; done"
# Both nodes are one machine here, and a script tells them apart by the GPU.
ON_N1 = '[ -n "${CUDA_VISIBLE_DEVICES+set}" ]'


def script(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)
    return f'{name} = "{folder / name}"\n'


def node(cluster, name):
    return json.loads(cluster.run("pbsnodes", "-F", "json", name).stdout)["nodes"][name]


def pids(cluster, count):
    path = cluster.work / "pid"
    until(lambda: path.exists() and len(path.read_text().split()) == count)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


def test_the_prologue_and_epilogue_run_as_root_around_the_job_with_pbs_arguments(people):
    folder, alice = people.public_folder(), people.alice
    site = script(folder, "prologue", f'echo "before $(id -u) $*"; sleep 100 & echo $! > {folder}/pid; sleep 2')
    site += script(folder, "epilogue", 'echo "after $(id -u) $# $1 $2 $7 ${10} $(pgrep -c -u "$2")"')
    with people.cluster(f'name = "test"\n[nodes]\n{site}') as cluster:
        job_id = alice.shell(
            cluster, "echo job; sleep 100 & exit 3", "-N", "$(x) y", "-o", "around", "-l", "walltime=1"
        )
        assert cluster.finished(job_id)["Exit_status"] == 3
        before, job, after = (alice.home / "around").read_text().splitlines()
        assert (
            before.startswith(f"before 0 {job_id} {alice.name} {alice.name} $(x) y ") and "walltime=00:00:01" in before
        )
        assert job == "job" and after.startswith(f"after 0 10 {job_id} {alice.name} cput=") and after.endswith(" 3 0")
        assert alive(psutil.Process(int((folder / "pid").read_text())))


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        ("echo scratch is full; exit 1", "prologue failed with status 1: scratch is full"),
        ("sleep 100", "took over 1 s"),
    ],
    ids=["fails", "hangs"],
)
def test_a_failing_prologue_takes_its_node_offline_and_the_job_goes_elsewhere(tmp_path, failing, reason):
    site = "[nodes]\ntimeout = 1\n" + script(tmp_path, "prologue", f"if {ON_N1}; then {failing}; fi")
    with Cluster(tmp_path, site, TWO) as cluster:
        cluster.run("batchbus", "node", "offline", "n2", "--reason", "resting")
        (cluster.work / "out").write_text("from an earlier job\n")
        job_id = cluster.shell("echo ran", "-r", "n", "-o", "out")
        until(lambda: node(cluster, "n1")["state"] == "offline")
        assert reason in node(cluster, "n1")["comment"] and node(cluster, "n2")["comment"] == "resting"
        cluster.run("batchbus", "node", "online", "n2")
        assert cluster.finished(job_id)["exec_host"] == "n2/0" and (cluster.work / "out").read_text() == "ran\n"
        assert reason in cluster.run("batchbus", "explain", job_id).stdout


def test_a_failing_epilogue_takes_its_node_offline_and_the_job_keeps_its_result(tmp_path):
    with Cluster(tmp_path, "[nodes]\n" + script(tmp_path, "epilogue", "echo a GPU is stuck >&2; exit 2")) as cluster:
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0
        assert (
            "n1                   offline the epilogue failed with status 2: a GPU"
            in cluster.run("pbsnodes", "-l").stdout
        )


@pytest.mark.skipif(os.getuid() != 0, reason="only root's keeper minds who owns a script")
def test_a_script_that_others_can_change_or_that_is_missing_is_a_fault_of_the_node(tmp_path):
    site = "[nodes]\nhealth_interval = 1\n" + script(tmp_path, "health_check", f"touch {tmp_path}/ran")
    (tmp_path / "health_check").chmod(0o777)
    with Cluster(tmp_path, site) as cluster:
        until(lambda: "users other than root can change" in node(cluster, "n1").get("comment", ""))
        (tmp_path / "health_check").unlink()
        until(lambda: "No such file" in node(cluster, "n1")["comment"])
    assert not (tmp_path / "ran").exists()


def test_a_sick_node_takes_no_job_until_its_health_check_passes_again(tmp_path):
    (tmp_path / "sick").write_text("/home is not mounted\n")
    site = "[nodes]\nhealth_interval = 1\n" + script(tmp_path, "health_check", f"sleep 1; ! cat {tmp_path}/sick")
    with Cluster(tmp_path, site) as cluster:
        job_id = cluster.shell("touch ran")
        until(lambda: node(cluster, "n1")["state"] == "offline" and cluster.job(job_id)["job_state"] == "Q")
        assert "/home is not mounted" in node(cluster, "n1")["comment"] and not (cluster.work / "ran").exists()
        (tmp_path / "sick").unlink()
        assert cluster.finished(job_id)["Exit_status"] == 0 and node(cluster, "n1")["state"] == "free"


def test_a_job_that_is_deleted_during_its_prologue_never_runs(tmp_path):
    site = script(tmp_path, "prologue", f"cd {tmp_path}/work; {WAITS}") + script(
        tmp_path, "epilogue", f"touch {tmp_path}/undone"
    )
    with Cluster(tmp_path, f"[nodes]\n{site}") as cluster:
        job_id = cluster.shell("touch ran")
        pids(cluster, 1)
        cluster.run("qdel", job_id)
        until(lambda: '"stop":true' in (cluster.folder / "nodes/n1/journal").read_text())
        (cluster.work / "go").touch()
        assert f"by {ME}" in cluster.finished(job_id)["comment"]
    assert (tmp_path / "undone").exists() and not (cluster.work / "ran").exists()


def test_removing_a_dead_node_frees_its_jobs(tmp_path):
    with Cluster(tmp_path, nodes=["n1:ncpus=2"]) as cluster:
        again, once = cluster.shell(WAITS), cluster.shell(WAITS, "-r", "n")
        processes = pids(cluster, 2)
        assert "is answering" in cluster.run("batchbus", "node", "remove", "n1", status=1).stderr
        cluster.stop_service("agent")
        for process in (*cluster.keepers(), *processes):
            process.kill()
        assert [cluster.job(job)["job_state"] for job in (again, once)] == ["R", "R"]
        cluster.run("batchbus", "node", "remove", "n1")
        assert f"node n1 was removed by {ME}, and it is not rerunnable" in cluster.finished(once)["comment"]
        assert "n1" not in cluster.run("pbsnodes", "-a").stdout
        (cluster.work / "go").touch()
        cluster.serve("agent", BATCHBUS_NODE="n1:ncpus=2")
        job = cluster.finished(again)
        assert (job["Exit_status"], job["run_count"]) == (0, 2)


def test_a_node_declares_what_the_machine_has(tmp_path):
    with Cluster(tmp_path, nodes=()) as cluster:
        found = node(cluster, socket.gethostname().partition(".")[0])
    assert 1 <= found["resources_available"]["ncpus"] <= len(os.sched_getaffinity(0))
    assert 0 < int(found["resources_available"]["mem"].removesuffix("kb")) <= psutil.virtual_memory().total // 1024
    assert found["enforcement"] in ("cgroup v2", "watching usage")


def test_a_job_on_several_nodes_holds_them_all_and_runs_on_the_first(tmp_path):
    with Cluster(tmp_path, nodes=("n1:ncpus=2", "n2:ncpus=2")) as cluster:
        wide = cluster.shell(f'cat "$PBS_NODEFILE"; {WAITS}', "-l", "select=2:ncpus=2", "-o", "out")
        pids(cluster, 1)
        assert sorted((cluster.work / "out.running").read_text().split()) == ["n1", "n2"]
        behind = cluster.shell("true")
        assert cluster.job(behind)["job_state"] == "Q"
        (cluster.work / "go").touch()
        cluster.run("batchbus", "wait", wide, behind)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can show an agent another boot id")
def test_after_a_reboot_a_job_is_queued_again_only_so_often_and_only_if_it_is_rerunnable(own_cluster, tmp_path):
    cluster = own_cluster
    again, once = cluster.shell(WAITS), cluster.shell(WAITS, "-r", "n")
    agent, boot_id = cluster.process("agent"), tmp_path / "boot_id"
    reboot = f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id && exec batchbus serve agent"
    for boot, count in enumerate((2, 1, 1, 1, 1)):
        processes = pids(cluster, count)
        agent.terminate()
        until(lambda agent=agent: not alive(agent))
        for process in (*cluster.keepers(), *processes):
            process.kill()
        (cluster.work / "pid").unlink()
        boot_id.write_text(f"boot-{boot}")
        command = ["unshare", "--mount", "sh", "-c", reboot]
        agent = psutil.Process(cluster.spawn("agent", command, BATCHBUS_NODE=cluster.nodes[0]).pid)
    assert "node n1 restarted, and it is not rerunnable" in cluster.finished(once)["comment"]
    assert "node n1 restarted, and it has been tried 5 times" in cluster.finished(again)["comment"]
