"""A start that fails costs the node if it is the node's fault, and the job if it is the job's."""

import pytest

from batchbus import JobRequest
from batchbus.messages import events
from batchbus.model.job import Outcome
from batchbus_aggregator.views import node_view
from tests.pipeline import Pipeline

NO_FOLDER = Outcome("start_failed", detail="No such file or directory: /data")


def cluster(count):
    return Pipeline(nodes=[f"n{number}:ncpus=2" for number in range(1, count + 1)])


def fail_starts(site, fails):
    """At once, as real failures come, until no running job is of that kind."""
    while failing := [job for job in site.state.running.values() if fails(job)]:
        site.end_all(failing, NO_FOLDER)


def work_off(site, fails, seconds=1):
    while site.state.running:
        fail_starts(site, fails)
        site.advance(seconds)
        site.end_all([job for job in site.state.running.values() if not fails(job)])


def on(*nodes):
    return lambda job: job.run.first_node in nodes


def causes(site):
    return {view.cause for view in site.page(finished=True).jobs}


@pytest.mark.parametrize("array", [False, True])
@pytest.mark.parametrize("bad", [1, 7])
def test_nodes_that_fail_every_start_cost_no_job_and_go_offline(bad, array):
    site, broken = cluster(bad + 1), [f"n{number}" for number in range(1, bad + 1)]
    if array:
        site.qsub("-r", "n", "-J", "1-60")
    else:
        site.submit([JobRequest(script="", rerunnable=False)] * 60)
    work_off(site, on(*broken))
    assert not site.state.jobs and {view.exit_status for view in site.page(finished=True).jobs} == {0}
    view = node_view(site.model, site.state.nodes["n1"])
    assert view.state == "offline" and view.comment.endswith("No such file or directory: /data")
    assert site.state.nodes[f"n{bad + 1}"].usable


def test_a_node_that_stays_broken_for_a_day_of_trials_costs_no_job():
    site = cluster(2)
    site.submit([JobRequest(script="")] * 100)
    work_off(site, on("n1"), seconds=1800)
    assert causes(site) == {"exit"} and not site.state.jobs


def paused_node():
    site = cluster(2)
    site.submit([JobRequest(script="")] * 40)
    while site.state.nodes["n1"].usable:
        fail_starts(site, on("n1"))
        site.end_all(list(site.state.running.values()))
        fail_starts(site, on("n1"))
    return site, site.state.nodes["n1"]


def test_a_paused_node_tries_again_by_itself_and_comes_back():
    site, node = paused_node()
    site.advance(1)
    site.advance(31)
    assert node.failing.on_trial and len(node.jobs) == 2
    fail_starts(site, on("n1"))
    site.fail_over()
    site.advance(1)
    site.advance(40)
    assert (node.usable, node.failing.pause) == (False, 60)
    site.advance(21)
    site.end_all(list(node.jobs.values()))
    assert node.failing is None and len(node.jobs) == 2
    assert not any(job.avoid for job in site.state.jobs.values() if job.waits)


def test_a_manager_can_put_a_paused_node_back_at_once():
    site, node = paused_node()
    site.round([events.MarkNodes(site.origin("root"), ["n1"], False)])
    assert node.failing is None and len(node.jobs) == 2


@pytest.mark.parametrize(("nodes", "tries"), [(1, 1), (2, 2), (9, 5)])
def test_jobs_that_are_themselves_at_fault_fail_and_take_no_node_offline(nodes, tries):
    site = cluster(nodes)
    numbers = site.submit([JobRequest(script="", name="bad")] * 30 + [JobRequest(script="")] * 5)
    work_off(site, lambda job: job.spec.name == "bad")
    assert [site.job(number).cause for number in numbers] == ["not_started"] * 30 + ["exit"] * 5
    assert max(site.job(number).detail.attempts for number in numbers) == tries
    assert "No such file or directory: /data" in site.job(1).comment
    assert not any(isinstance(event, events.StartsJudged) for _, event in site.log)


def test_a_job_that_surely_is_at_fault_is_not_tried_again():
    site = cluster(2)
    site.end_all([site.state.jobs[site.qsub()]], Outcome("not_started", -1, "embedded null byte"))
    assert (site.job(1).cause, site.job(1).detail.attempts) == ("not_started", 1)


def test_a_job_that_waits_for_another_node_says_why_and_holds_up_nobody():
    site = cluster(2)
    site.qsub("-l", "select=1:ncpus=2:host=n2")
    number = site.qsub()
    fail_starts(site, on("n1"))
    view = site.job(number)
    assert view.reason == "AfterFailedStart"
    assert view.comment.endswith("it is to try another node, as on node n1 No such file or directory: /data")
    assert site.where(site.qsub()) == ["n1"]


def test_a_job_is_not_kept_off_the_only_node_that_is_left():
    site = cluster(2)
    site.advance(20, silent=["n2"])
    number = site.qsub()
    fail_starts(site, on("n1"))
    assert "needs nodes that are down or offline: n2" in site.job(number).comment
    site.round([events.MarkNodes(site.origin("root"), ["n2"], remove=True)])
    assert site.where(number) == ["n1"]


def test_a_node_that_turns_jobs_away_for_a_while_costs_none_even_if_it_is_the_only_one():
    site = cluster(1)
    job = site.state.jobs[site.qsub("-r", "n")]
    for _ in range(10):
        site.end_all([job], Outcome("turned_away", detail="its spool is full"))
    site.end(job.id)
    assert site.job(job.id).exit_status == 0


@pytest.mark.parametrize("array", [(), ("-J", "1-2")])
def test_a_job_with_no_other_node_waits_for_a_broken_mount_but_not_for_ever(array):
    site, stale = cluster(1), Outcome("start_failed", detail="Stale file handle: /data", passing=True)
    number = site.qsub(*array)
    site.end_all(list(site.state.running.values()), stale)
    assert site.running == [] and site.page().jobs[0].reason == "RetryLater"
    site.advance(5)
    began = site.now
    while number in site.state.jobs:
        site.end_all(list(site.state.running.values()), stale)
        site.advance(5)
    assert 3500 < site.now - began < 3700


def test_one_member_that_cannot_start_keeps_no_other_off_any_node():
    site = cluster(3)
    number = site.qsub("-J", "1-30")
    work_off(site, lambda job: job.index == 4)
    assert site.job(f"{number}[]").comment.endswith("1 of 30 members failed")
