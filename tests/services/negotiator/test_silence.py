"""A node that stops answering, and results that nobody knows."""

import pytest
from msgspec.structs import replace

from batchbus import api
from batchbus.messages import events
from batchbus.messages.node_protocol import AttemptStatus
from batchbus.model.job import Outcome
from batchbus_aggregator.accounting import usage
from batchbus_aggregator.archive import Archive
from batchbus_negotiator.dispatch import attempt_of
from tests.pipeline import Pipeline

N1, N2, N3 = NODES = ["n1:ncpus=2", "n2:ncpus=2", "n3:ncpus=2"]
PAIR = "select=2:ncpus=2"


def fall_silent(site, *nodes, then=10):
    site.advance(20, silent=nodes)
    site.advance(then, silent=nodes)


def test_room_that_a_silent_nodes_job_holds_is_not_planned_on_and_the_node_is_named():
    site = Pipeline('policy = "easy"', NODES)
    site.join("n4:ncpus=2")
    stranded = site.qsub("-l", "select=2:ncpus=2,walltime=1000")
    wide = site.qsub("-l", "select=3:ncpus=2,walltime=1000")
    long = site.qsub("-l", "select=2:ncpus=2,walltime=5000")
    assert (site.running, site.state.top_job.job) == ([stranded], wide)
    fall_silent(site, "n1")
    assert (site.running, site.state.top_job) == ([stranded, long], None)
    assert site.job(wide).comment.endswith("it waits on job 1.batchbus, whose node n1 is not answering")
    assert site.explain(wide).estimated_start is None and "node n1" in site.explain(wide).estimate


def test_a_quota_or_a_dependency_that_a_silent_node_holds_up_names_it():
    site = Pipeline('[[quotas]]\nname = "one"\nper = "user"\nrunning = { jobs = 1 }', NODES)
    first = site.qsub()
    waiting = site.qsub(), site.qsub("-W", f"depend=afterok:{first}", user="bob")
    fall_silent(site, "n1")
    assert all("node n1 is not answering" in site.job(number).comment for number in waiting)
    assert site.job(waiting[0]).reason == "Stranded"


def test_the_other_nodes_are_freed_once_they_have_run_nothing_for_five_minutes():
    site = Pipeline(nodes=NODES)
    job = site.state.jobs[site.qsub("-l", "select=3:ncpus=2")]
    small = site.qsub("-l", "ncpus=2")

    def after(seconds):
        site.now += seconds
        for node, idle in ((N2, 10), (N3, 1000)):
            site.join(node, holding=[AttemptStatus(attempt_of(job), job.run.version, idle=idle)])
        site.round(check_silence=True)

    after(20)
    after(290)
    assert job.run.live_nodes == ["n1", "n2", "n3"]
    after(10)
    assert (job.run.live_nodes, site.where(small), site.job(job.id).state) == (["n1", "n2"], ["n3"], "R")
    site.join(N1)
    site.end(job.id)
    assert site.job(job.id).exit_status == 0


@pytest.mark.parametrize("fail_over", [False, True])
@pytest.mark.parametrize("status", [0, 3])
async def test_after_its_walltime_a_job_ends_unknown_until_its_node_tells(status, fail_over):
    site = Pipeline(nodes=NODES)
    job = site.state.jobs[number := site.qsub("-l", f"{PAIR},walltime=100")]
    kinds = ("afterok", "afternotok", "afterany")
    ok, notok, anyway = (site.qsub("-W", f"depend={kind}:{number}") for kind in kinds)
    fall_silent(site, "n1", then=85)
    assert site.job(number).state == "R"
    site.advance(10, silent=["n1"])
    site.advance(1, silent=["n1"])
    view = site.job(number)
    assert (view.state, view.cause, view.detail.setback.node, site.running) == ("F", "unknown", "n1", [anyway])
    assert [site.job(other).reason for other in (ok, notok)] == ["DependsOnUnknown"] * 2
    site.end(anyway)
    if fail_over:
        site.fail_over()
    site.join(N1, results=[(attempt_of(job), Outcome("exit", status, walltime=50, cput=3600))])
    site.roll_call()
    assert (site.job(number).cause, site.job(number).exit_status, site.state.awaiting) == ("exit", status, {})
    assert site.running == [notok if status else ok] and site.job(ok if status else notok).cause == "dependency"
    assert [view.id for view in site.page(finished=True).jobs].count("1.batchbus") == 1
    site.advance(1)
    (row,) = (await usage(site.model, api.UsageQuery())).rows
    assert (row.jobs, row.failed, row.cpu_hours_used) == (3, bool(status), 1)
    copy = Archive()
    copy.flush(data for _, data in site.model.archive.pages(0, 1 << 62, 1 << 30))
    assert copy.find(number).job.outcome.exit_status == status


@pytest.mark.parametrize(
    ("comes_back", "cause"), [("rebooted", "lost"), ("removed", "unknown"), ("no spool", "unknown")]
)
def test_a_node_that_cannot_tell_is_awaited_no_longer(comes_back, cause):
    site = Pipeline(nodes=NODES)
    number = site.qsub("-l", "walltime=5")
    fall_silent(site, "n1")
    if comes_back == "removed":
        site.round([events.MarkNodes(site.origin("root"), ["n1"], remove=True)])
    else:
        site.join(N1, "journal boot2" if comes_back == "rebooted" else "another boot", holding=[])
    assert (site.job(number).cause, site.state.awaiting, site.running) == (cause, {}, [])


def test_an_array_is_unknown_until_its_members_are_known():
    site = Pipeline(nodes=NODES)
    number = site.qsub("-J", "1-3", "-l", "walltime=5")
    after = site.qsub("-W", f"depend=afterok:{number}[]")
    away = [site.state.running[number, index] for index in (1, 2, 3)]
    site.end_all([job for job in away if job.run.first_node != "n1"])
    away = [job for job in away if job.run.first_node == "n1"]
    fall_silent(site, "n1")
    assert (site.job(f"{number}[]").cause, site.job(after).state) == ("unknown", "H")
    site.fail_over()
    site.join(N1, results=[(attempt_of(job), Outcome("exit", 0)) for job in away])
    assert (site.job(f"{number}[]").exit_status, site.running, site.state.awaiting) == (0, [after], {})


def test_the_owner_decides_about_a_job_that_depends_on_an_unknown_result():
    site = Pipeline()
    first, other = site.qsub(), site.qsub()
    after = site.qsub("-W", f"depend=afterok:{first}:{other}")
    site.end(first, status=None, cause="unknown")
    assert "whose result is unknown: qrls lets it run" in site.job(after).comment
    site.control("release", after)
    assert site.job(after).state == "H"
    site.end(other)
    assert site.running == [after]


@pytest.mark.parametrize(("status", "cause"), [(0, "unknown"), (3, "exit")])
def test_a_script_that_ends_while_a_second_node_is_silent_is_no_success_yet(status, cause):
    site = Pipeline(nodes=NODES)
    job = site.state.jobs[number := site.qsub("-l", PAIR)]
    fall_silent(site, "n2")
    site.end(number, status=status)
    assert (site.job(number).state, site.job(number).exit_status) == ("E", status or -4)
    assert site.state.nodes["n1"].jobs == {} and job.key in site.state.nodes["n2"].jobs
    site.advance(300, silent=["n2"])
    assert site.job(number).cause == cause
    site.join(N2, holding=[AttemptStatus(attempt_of(job), 0)])
    assert site.orders[-1][1].terms[0][1].stop
    site.tell("n2", job, Outcome("stopped"))
    assert (site.job(number).cause, site.job(number).exit_status) == ("exit", status)


def test_a_job_whose_node_falls_silent_before_its_script_may_start_goes_elsewhere():
    site = Pipeline(nodes=NODES)
    site.slow = {"n2"}
    number = site.qsub("-r", "n", "-l", PAIR)
    fall_silent(site, "n2")
    assert (sorted(site.where(number)), site.job(number).detail.phase) == (["n1", "n3"], "running")


def test_a_site_may_have_jobs_queued_again_after_a_stated_silence():
    site = Pipeline('[nodes]\nrequeue_after = "10:00"', NODES[:2])
    site.round([events.MarkNodes(site.origin("root"), ["n2"], True)])
    again, once = site.qsub("-l", "walltime=100"), site.qsub("-r", "n", "-l", "walltime=100")
    site.round([events.MarkNodes(site.origin("root"), ["n2"], False)])
    fall_silent(site, "n1", then=590)
    assert (site.where(again), site.job(once).cause) == (["n1"], "unknown")
    site.advance(10, silent=["n1"])
    assert (site.where(again), site.job(again).detail.setback.cause) == (["n2"], "silent")


def test_a_clock_that_may_be_wrong_ends_no_silent_nodes_job(monkeypatch):
    site = Pipeline(nodes=NODES)
    number = site.qsub("-l", "walltime=1000")
    fall_silent(site, "n1")
    certain = site.now
    instant = Pipeline.instant.fget
    monkeypatch.setattr(Pipeline, "instant", property(lambda self: replace(instant(self), certain=certain)))
    site.step_clock(86400)
    assert site.job(number).state == "R"
