"""Finished jobs: kept on disk for the site's window, summed, and told to those who watch."""

import gc
import itertools
import tracemalloc

import pytest

from batchbus import JobRequest, Refused, api
from batchbus.model.job import Job, Members, Outcome
from batchbus.state.job_rows import JobTable, _Members, _Row
from batchbus_aggregator.accounting import usage
from batchbus_aggregator.archive import Archive
from batchbus_aggregator.pages import history_page
from batchbus_aggregator.watching import cursor_at, events_after
from tests.pipeline import Pipeline

HOUR = 3600


def test_a_table_of_jobs_has_every_field_of_a_job():
    assert _Row.__struct_fields__ == Job.__struct_fields__
    assert {*_Members.__struct_fields__, "running"} == set(Members.__struct_fields__)
    site = Pipeline()
    site.qsub("-W", f"depend=afterok:{site.qsub('-N', 'first')}")
    jobs = list(site.state.jobs.values())
    assert list(map(repr, JobTable.of(jobs).jobs())) == list(map(repr, jobs))


def test_a_finished_job_keeps_its_details_and_history_until_the_window_has_passed():
    site = Pipeline('history = "2d"')
    number, array = site.qsub("-h", "-v", "A=b", variables={"A": "b"}), site.qsub("-J", "1-2", variables={"C": "d"})
    site.control("release", number)
    site.end(number, status=3)
    site.end(array, 1)
    site.advance(40 * HOUR)
    site.model.archive.expire(site.now - site.state.catalog.history)
    job, member = site.job(number), site.job(f"{array}[1]")
    assert (job.exit_status, job.detail.variables["A"], member.state, member.detail.variables["C"]) == (
        3,
        "b",
        "X",
        "d",
    )
    assert "released by alice" in [item.text for item in site.explain(number).history]
    site.advance(9 * HOUR)
    site.model.archive.expire(site.now - site.state.catalog.history)
    assert [job.id for job in site.page(finished=True).jobs] == [f"{array}[].batchbus"]
    with pytest.raises(Refused, match="history no longer has it"):
        site.explain(number)


def test_finished_and_live_jobs_are_listed_in_order_across_pages():
    site = Pipeline(nodes=["n1:ncpus=3000"])
    for user in ("alice", "bob"):
        site.submit([JobRequest(script="")] * 1500, user)
    site.end_all([job for job in site.state.running.values() if job.id % 7][::-1])
    pages = [site.page(finished=True, full=True)]
    while pages[-1].next:
        pages.append(site.page(finished=True, full=True, after=pages[-1].next))
    assert len(pages) > 1 and [int(job.id.split(".")[0]) for page in pages for job in page.jobs] == [*range(1, 3001)]
    assert {job.owner for job in site.page(finished=True, users=["bob"]).jobs} == {"bob"}


def test_memory_does_not_grow_with_finished_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("batchbus_aggregator.read_model._MOST_CHANGES", 100)
    site, sizes = Pipeline(nodes=["n1:ncpus=500"], archive=Archive(str(tmp_path / "history"))), []
    tracemalloc.start()
    for _ in range(8):
        site.submit([JobRequest(script="")] * 500)
        site.end_all(list(site.state.running.values()))
        site.log.clear()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[2] < 20 * 5 * 500 and site.job(1).state == "F"


async def test_usage_counts_each_run_for_its_part_of_the_period():
    site = Pipeline("[queues.workq]\n[queues.gpu]", ["n1:ncpus=8:mem=64gb:ngpus=2"])
    start = site.now
    twice = site.qsub("-l", "ncpus=2,mem=4gb", "-P", "cfd")
    site.qsub("-q", "gpu", "-l", "ncpus=1,ngpus=2", user="bob")
    site.control("delete", site.qsub("-h"))
    site.advance(HOUR)
    site.control("rerun", twice)
    site.end(twice, status=None, cause="stopped")
    site.advance(2 * HOUR)
    site.end_all([site.state.jobs[twice]], Outcome("exit", 1, cput=HOUR))
    site.advance(HOUR)

    async def figures(**query):
        rows = (await usage(site.model, api.UsageQuery(**query))).rows
        return {
            (*r.of.values(),): (r.jobs, r.failed, r.cpu_hours, r.gpu_hours, r.memory_gb_hours, r.cpu_hours_used)
            for r in rows
        }

    assert await figures(by=["user", "project", "queue"]) == {
        ("alice", "cfd", "workq"): (1, 1, 6, 0, 12, 1),
        ("bob", "", "gpu"): (1, 0, 4, 8, 0, 0),
    }
    assert await figures(by=[], since=start + HOUR / 2, until=start + 2 * HOUR) == {(): (2, 1, 4.5, 3, 6, 0.5)}
    assert await figures(until=start - 1) == {}


@pytest.mark.parametrize("remembered", [100_000, 10])
def test_a_watcher_gets_every_end_once_however_far_behind_it_is(monkeypatch, remembered):
    monkeypatch.setattr("batchbus_aggregator.read_model._MOST_CHANGES", remembered)
    site = Pipeline(nodes=["n1:ncpus=3000"])
    mine = site.submit([JobRequest(script="")] * 1200)
    site.qsub(user="bob")
    site.end_all(list(site.state.running.values()))
    pages = [events_after(site.model, "alice", (0, 0))]
    while pages[-1].events:
        pages.append(events_after(site.model, "alice", pages[-1].next))
    seen = [(int(event.id.split(".")[0]), event.state) for page in pages for event in page.events]
    assert [number for number, state in seen if state == "F"] == mine
    assert remembered == 10 or sorted(seen) == sorted(itertools.product(mine, "QRF"))


def test_a_look_up_does_not_read_the_whole_history():
    site = Pipeline(nodes=["n1:ncpus=3000"])
    for user in ("alice", "bob"):
        site.advance(HOUR)
        last = site.submit([JobRequest(script="")] * (3000 if user == "alice" else 2), user)[-1]
        site.end_all(list(site.state.running.values()))
    steps = []
    site.model.archive._db.set_progress_handler(lambda: steps.append(1), 100)
    assert site.job(last).state == "F" and len(list(site.model.lately_finished(site.now, 9))) == 2
    assert len(history_page(site.model, api.HistoryQuery(since=site.now, until=site.now + 1))["jobs"]) == 2
    assert len(events_after(site.model, "bob", cursor_at(site.model, site.now)).events) == 6
    assert len(steps) < 20


def test_a_job_is_eligible_from_when_its_last_hold_or_dependency_let_go():
    site = Pipeline()
    submitted, first = site.now, site.qsub()
    held, dependent = site.qsub("-h"), site.qsub("-W", f"depend=afterok:{first}")
    site.advance(10)
    site.control("release", held)
    site.advance(10)
    site.end(first)
    site.fail_over()
    assert [site.job(job).detail.eligible - submitted for job in (first, held, dependent)] == [0, 10, 20]
