"""The command lines of Nextflow's pbspro executor, which reads each one's output and errors from a single pipe."""

import subprocess

import pytest

from tests.cluster import Cluster, until

SERVER = "pbs-head-01.cluster.example.org"
EVERY_SERVER = """$( qstat -B | grep -E -v '(^Server|^---)' | awk -v ORS=' ' '{print "@"$1}' )"""
DELETED = 91


@pytest.fixture(scope="module")
def long_named(tmp_path_factory):
    """PBS cuts a server's name to 16 characters in qstat -B, from where Nextflow reads it."""
    site = f'name = "{SERVER}"\ndefault_queue = "workq"\n[queues.workq]\n[queues.other]\n'
    with Cluster(tmp_path_factory.mktemp("nextflow"), site, ["n1:ncpus=4:mem=8gb"]) as cluster:
        yield cluster


@pytest.fixture
def cluster(long_named, tmp_path):
    long_named.work = tmp_path
    yield long_named
    if left := long_named.run("qselect").stdout.split():
        long_named.run("qdel", *left, status=None)
        long_named.run("batchbus", "wait", *left, status=None)


def output_of(cluster, *command, folder=None):
    return subprocess.check_output(command, env=cluster.env, cwd=folder, stderr=subprocess.STDOUT, text=True)


def submit(cluster, task, line, queue="workq", cpus=2, cluster_options=None):
    """All that qsub printed. Nextflow takes that for the job's id, and fails the task if it is more than a line."""
    folder = cluster.work / task
    folder.mkdir()
    directives = [
        *([cluster_options] if cluster_options else []),
        f"-N nf-{task}",
        f"-o {folder}/.command.log",
        "-j oe",
        f"-q {queue}",
        f"-l select=1:ncpus={cpus}:mem=1024mb",
        "-l walltime=00:05:00",
    ]
    lines = ["#!/bin/bash", *(f"#PBS {directive}" for directive in directives), f"cd {folder}", line, ""]
    (folder / ".command.run").write_text("\n".join(lines))
    return output_of(cluster, "qsub", "-N", f"nf-{task}", ".command.run", folder=folder).strip()


def states(cluster, where):
    line = f"set -o pipefail; qstat -f {where} | {{ grep -E '(Job Id:|job_state =)' || true; }}"
    lines = output_of(cluster, "bash", "-c", line).splitlines()
    assert all(line.startswith("Job Id:") for line in lines[::2]), lines
    return {job.split()[-1]: state.split()[-1] for job, state in zip(lines[::2], lines[1::2], strict=True)}


def test_a_task_runs_and_leaves_its_log(cluster):
    job_id = submit(cluster, "product", "echo $((6 * 7)) $NCPUS; echo $PBS_JOBID >&2")
    job = cluster.finished(job_id)
    assert job_id.endswith(f".{SERVER}")
    assert (job["Job_Name"], job["Exit_status"]) == ("nf-product", 0)
    assert (cluster.work / "product/.command.log").read_text().endswith(f"42 2\n{job_id}\n")
    assert states(cluster, "workq") == states(cluster, EVERY_SERVER) == {}


def test_tasks_are_watched_by_queue_or_by_server_and_then_killed(cluster):
    running = submit(cluster, "running", "touch started; sleep 300", cpus=4)
    until((cluster.work / "running/started").exists)
    queued = submit(cluster, "queued", "true")
    held = submit(cluster, "held", "true", queue="other", cluster_options="-h")
    assert output_of(cluster, "bash", "-c", f"echo {EVERY_SERVER}") == f"@{SERVER}\n"
    assert states(cluster, EVERY_SERVER) == {running: "R", queued: "Q", held: "H"}
    assert states(cluster, "workq") == {running: "R", queued: "Q"}
    assert states(cluster, "other") == {held: "H"}
    output_of(cluster, "qdel", running, queued, held)
    assert [cluster.finished(job_id)["substate"] for job_id in (running, queued, held)] == [DELETED] * 3
    assert states(cluster, EVERY_SERVER) == {}


def test_cluster_options_win_over_the_directives_below_them(cluster):
    submit(cluster, "longer", "true", cluster_options="-h -l walltime=02:00:00")
    (job_id,) = states(cluster, "workq")
    assert cluster.job(job_id)["Resource_List"]["walltime"] == "02:00:00"


@pytest.mark.parametrize(
    "task",
    [{"cluster_options": "-h -l walltime=02:00:00"}, {"cluster_options": "-h -m abe"}, {"cpus": 64}],
    ids=["repeated resource", "mail", "larger than any node"],
)
def test_qsub_prints_the_id_alone_for_a_task_that_earns_a_note(cluster, task):
    printed = submit(cluster, "noted", "true", **task)
    assert printed.splitlines() == list(states(cluster, "workq"))
