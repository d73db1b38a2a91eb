"""One true reason for each wait, and an estimate that comes true."""

import pytest

from batchbus.feasibility.pending_reasons import clock
from tests.pipeline import Pipeline

SITE = """
[resources]
lic = { type = "long", consumable = true, available = 1 }
[queues.workq]
[queues.capped]
[queues.stopped]
started = false
[[quotas]]
name = "cap"
queues = ["capped"]
running = { ncpus = 3 }
"""


@pytest.fixture
def site():
    """Job 1 runs for 1000 s on two cpus of n1. n2 is idle and smaller, and n3 is down."""
    site = Pipeline(SITE, ["n1:ncpus=8", "n2:ncpus=2", "n3:ncpus=2:ngpus=1"])
    site.advance(60, silent=["n3"])
    site.qsub("-q", "capped", "-l", "select=1:ncpus=2:host=n1,walltime=1000,lic=1")
    return site


@pytest.mark.parametrize(
    ("words", "reason", "starts_in"),
    [
        (
            "-q capped -l ncpus=2",
            'quota "cap" limits user alice to ncpus=3 running: 2 in use, and this job needs 2',
            1000,
        ),
        ("-q capped -l ncpus=4", 'Can Never Run: quota "cap"', None),
        ("-l ncpus=8", "ncpus (it needs 8 on a node, and 2 nodes have at most 6 free, which is 2 short)", 1000),
        ("-l select=5:ncpus=2", "room for 4 of its 5 chunks", 1000),
        ("-l select=2,place=scatter:excl", "Not enough free nodes available (room for 1 of its 2 chunks)", 1000),
        ("-l ncpus=9", "Can Never Run: Insufficient amount of resource: ncpus", None),
        ("-l lic=1", "lic (it needs 1, and 0 of 1 are free)", 1000),
        ("-l ngpus=1", "it needs nodes that are down or offline: n3", None),
        ("-W requirements=Cpus>99", "no node meets its requirements: Cpus>99", None),
        ("-W depend=afterok:1", "Job held by its dependency afterok:1.batchbus", 1000),
        ("-W depend=afternotok:1", "Job held by its dependency afternotok:1.batchbus", None),
        ("-h", "Job held by its owner or a manager", None),
        ("-q stopped", "queue stopped is stopped", None),
    ],
)
def test_each_wait_has_its_reason_and_its_estimate(site, words, reason, starts_in):
    job = site.qsub(*words.split())
    explanation = site.explain(job)
    assert reason in explanation.job.comment and explanation.job.comment == site.job(job).comment
    assert explanation.estimated_start == (starts_in and site.now + starts_in)
    assert explanation.estimate.startswith("Estimated start" if starts_in else "Its start cannot be estimated")


def test_a_start_time(site):
    explanation = site.explain(site.qsub(start_after=int(site.now) + 77))
    assert clock(site.now + 77) in explanation.job.comment and explanation.estimated_start == site.now + 77


def test_the_limit_of_an_array(site):
    array = site.qsub("-J", "1-9%2", "-l", "walltime=10")
    explanation = site.explain(f"{array}[7]")
    assert "its limit of 2 members" in explanation.job.comment and explanation.estimated_start == site.now + 30


def test_a_backfill_hold(site):
    wide, narrow = site.qsub("-l", "select=10,walltime=50"), site.qsub("-l", "walltime=2000")
    explanation = site.explain(narrow)
    assert (
        f"it would delay job {wide}.batchbus, which is next and is planned for {clock(site.now + 1000)}"
        in explanation.job.comment
    )
    assert explanation.estimated_start == site.now + 1050


def test_a_service_that_is_down(site):
    job = site.qsub("-l", "ncpus=8")
    site.model.services["negotiator"] = False
    assert "waits for the negotiator" in site.explain(job).job.comment


def test_no_nodes():
    site = Pipeline(nodes=())
    assert "no node has joined" in site.explain(site.qsub()).job.comment


def test_no_time_is_made_up_behind_a_job_with_no_walltime():
    site = Pipeline(nodes=["n1:ncpus=1"])
    site.qsub()
    explanation = site.explain(site.qsub())
    assert explanation.estimated_start is None and "jobs that have no walltime" in explanation.estimate


@pytest.mark.parametrize("policy", ["fcfs", "easy", "default"])
def test_every_estimate_comes_true_if_jobs_use_all_their_time(policy):
    site = Pipeline(f'policy = "{policy}"', ["n1:ncpus=4", "n2:ncpus=4"])
    jobs = [site.qsub("-l", f"select={n * 5 % 8 + 1},walltime={n * 37 % 90 + 10}", user=f"u{n % 3}") for n in range(25)]
    estimates = {job: site.explain(job).estimated_start for job in jobs if job not in site.running}
    while site.running:
        site.now = min(job.run.end for job in site.state.running.values())
        site.end_everywhere([job for job in site.state.running.values() if job.run.end <= site.now])
    assert len(estimates) > 20 and {job: site.job(job).detail.started for job in estimates} == estimates


def test_an_ended_job_has_its_history_and_its_cause(site):
    job = site.qsub("-h")
    for step in (
        lambda: site.qalter(job, "-l", "walltime=60"),
        lambda: site.control("release", job, "root"),
        lambda: site.control("rerun", job),
        lambda: site.end(job, cause="stopped"),
        lambda: site.end(job, status=-29, cause="walltime"),
    ):
        site.now += 1
        step()
    assert [happening.text.partition(" on n")[0] for happening in site.explain(job).history] == [
        "submitted by alice from login1",
        "altered by alice: walltime=60",
        "released by root",
        "started",
        "told to stop and run again by alice",
        "queued again",
        "started",
        "exceeded resource walltime (00:01:00)",
    ]


def test_an_unrelated_job_with_no_walltime_is_not_blamed(site):
    site.qsub()
    assert "once all other jobs had ended" in site.explain(site.qsub("-l", "ngpus=1")).estimate


def test_altering_the_job_with_the_backfill_hold_does_not_lose_the_reason_of_those_behind_it(site):
    wide, narrow = site.qsub("-l", "select=10,walltime=50"), site.qsub("-l", "walltime=2000")
    site.qalter(wide, "-N", "renamed")
    assert f"it would delay job {wide}" in site.job(narrow).comment


def test_selectors_that_no_node_meets_together_are_named_together(site):
    assert "no node has arch=linux:host=n9" in site.job(site.qsub("-l", "select=1:arch=linux:host=n9")).comment
