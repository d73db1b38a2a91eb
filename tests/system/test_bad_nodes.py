"""Jobs on several real nodes, of which some are broken or silent."""

import json
import os

import pytest

from tests.cluster import Cluster, until

TWO = ("n1:ncpus=2:ngpus=2", "n2:ncpus=2:ngpus=2")
WAITS = "touch began; until [ -e go ]; do sleep 0.05; done"


def node(cluster, name):
    return json.loads(cluster.run("pbsnodes", "-F", "json", name).stdout)["nodes"][name]


async def test_every_node_of_a_job_runs_its_prologue_and_epilogue_and_sets_its_gpus_aside(tmp_path):
    for name in ("prologue", "epilogue"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} $1 $CUDA_VISIBLE_DEVICES >>{tmp_path}/told\n")
        (tmp_path / name).chmod(0o755)
    site = f'name = "test"\n[nodes]\nprologue = "{tmp_path}/prologue"\nepilogue = "{tmp_path}/epilogue"'
    with Cluster(tmp_path, site, TWO) as cluster:
        wide = cluster.shell(f"cp {tmp_path}/told before; {WAITS}", "-l", "select=2:ngpus=1,place=scatter")
        until((cluster.work / "began").exists)
        assert (cluster.work / "before").read_text() == "prologue 1.test 0\n" * 2
        for name in ("n1", "n2"):
            cluster.finished(cluster.shell(f"echo $CUDA_VISIBLE_DEVICES >{name}", "-l", f"select=ngpus=1:host={name}"))
            assert (cluster.work / name).read_text() == "1\n"
        (cluster.work / "go").touch()
        assert cluster.finished(wide)["Exit_status"] == 0
        assert (tmp_path / "told").read_text().count("epilogue 1.test 0\n") == 2
        async with cluster.client() as client:
            parts = (await client.job(wide)).detail.parts
        assert sorted((part.node, part.phase) for part in parts) == [("n1", "ended"), ("n2", "ended")]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can hide a folder from one agent")
def test_a_node_with_a_mount_missing_costs_no_job_goes_offline_and_comes_back(tmp_path):
    (data := tmp_path / "mnt/data").mkdir(parents=True)
    with Cluster(tmp_path, nodes=["good:ncpus=2"]) as cluster:
        cluster.run("batchbus", "credentials", "issue", "node", "bad")
        hidden = f"mount -t tmpfs none {data.parent} && exec batchbus serve agent"
        credential = str(cluster.folder / "credentials/node-bad.json")
        command = ["unshare", "--mount", "sh", "-c", hidden]
        agent = cluster.spawn("agent", command, BATCHBUS_NODE="bad:ncpus=8", BATCHBUS_CREDENTIAL=credential)
        until(lambda: cluster.status()["nodes"]["usable"] == 2)
        job = {"command": ["/bin/sh", "-c", "echo $PBS_JOBID >>ran"], "directory": str(data), "rerunnable": False}
        cluster.run("batchbus", "submit", "--jsonl", "-", input=f"{json.dumps(job)}\n" * 100)
        cluster.run("batchbus", "wait", "--all")
        ran = (data / "ran").read_text().split()
        assert len(ran) == len(set(ran)) == 100
        assert node(cluster, "bad")["state"] == "offline" and str(data) in node(cluster, "bad")["comment"]
        cluster.run("nsenter", f"--mount=/proc/{agent.pid}/ns/mnt", "umount", "--lazy", data.parent)
        there = cluster.qsub("-l", "select=host=bad", "-d", data, "--", "/bin/true")
        assert cluster.finished(there)["Exit_status"] == 0
        assert node(cluster, "bad")["state"] == "free"


def test_a_job_with_a_missing_folder_fails_on_each_node_once_and_takes_none_offline(tmp_path):
    with Cluster(tmp_path, nodes=TWO) as cluster:
        (folder := cluster.work / "soon-gone").mkdir()
        jobs = [cluster.qsub("-h", "-d", folder, "-o", "/dev/null", "-j", "oe", "--", "/bin/true") for _ in range(6)]
        folder.rmdir()
        cluster.run("qrls", *jobs)
        for job in map(cluster.finished, jobs):
            assert (job["Exit_status"], job["run_count"]) == (-1, 2) and "soon-gone" in job["comment"]
        assert cluster.run("pbsnodes", "-l").stdout == ""


def test_a_silent_nodes_job_ends_unknown_and_gets_its_result_when_the_node_is_back(tmp_path):
    with Cluster(tmp_path, nodes=["n1:ncpus=1"]) as cluster:
        job = cluster.shell(f"{WAITS}; echo done", "-l", "walltime=10", "-o", "out")
        after = cluster.shell("true", "-W", f"depend=afterok:{job}")
        until((cluster.work / "began").exists)
        cluster.stop_service("agent")
        (cluster.work / "go").touch()
        assert "result unknown: node n1 stopped answering" in cluster.finished(job)["comment"]
        assert cluster.job(after)["job_state"] == "H" and "qrls lets it run" in cluster.job(after)["comment"]
        cluster.serve("agent", BATCHBUS_NODE="n1:ncpus=1")
        assert (cluster.finished(after)["Exit_status"], cluster.job(job)["Exit_status"]) == (0, 0)
        assert (cluster.work / "out").read_text() == "done\n"


def test_a_job_in_state_e_has_an_exit_status_and_force_keeps_its_slot_until_it_is_gone(tmp_path):
    with Cluster(tmp_path, nodes=["n1:ncpus=1"]) as cluster:
        stubborn = cluster.shell(f"trap '' TERM; echo $$ >pid; {WAITS}")
        following = cluster.shell("! kill -0 $(cat pid)")
        until((cluster.work / "began").exists)
        cluster.run("qdel", stubborn)
        assert (cluster.job(stubborn)["job_state"], cluster.job(stubborn)["Exit_status"]) == ("E", 271)
        cluster.run("qdel", "-W", "force", stubborn)
        assert cluster.finished(following)["Exit_status"] == 0
