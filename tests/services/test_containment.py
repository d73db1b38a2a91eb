"""Inputs that once stopped the cluster, and faults planted in each core."""

import gc
import tracemalloc

import pytest

from batchbus import JobRequest, Refused
from batchbus.clock import Instant
from batchbus.feasibility.backfill import Outlook
from batchbus.messages import events
from batchbus.model.job import Job, Outcome
from batchbus.refusal import Code
from batchbus.scheduling.reservation_clock import ReservationClock
from batchbus.scheduling.scheduler import Scheduler
from batchbus.state.cluster import State
from batchbus.state.quota_usage import Account
from batchbus_aggregator import read_model, views
from batchbus_negotiator import commands, completion, dispatch, reconcile
from batchbus_planner import planning, proposer, repair_monitor
from tests.pipeline import Pipeline


@pytest.fixture
def plant(monkeypatch):
    def plant(owner, name, condition=lambda *_: True):
        real = getattr(owner, name)

        def planted(*args, **kwargs):
            if condition(*args):
                raise ZeroDivisionError("planted")
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, planted)

    return plant


@pytest.fixture
def site():
    return Pipeline(contain=True)


def poisoned(*args):
    return any(isinstance(arg, Job) and arg.spec.name == "poison" for arg in args)


def parts(site):
    return {part for part, _ in site.faults}


def test_a_whole_node_in_a_reservation_is_priced_as_that_node():
    site = Pipeline('[[quotas]]\nname = "q"\nrunning = { ncpus = 16 }', ["small:ncpus=8", "large:ncpus=32"])
    site.reserve(("select=1:ncpus=32", 1000), arrival=0)
    job = site.qsub("-q", "R1", "-l", "place=excl", user="root")
    assert site.job(job).comment.startswith('Can Never Run: quota "q"') and "needs 32" in site.job(job).comment
    site.control("delete", job, "root")
    assert site.job(job).state == "F"


def test_members_that_are_queued_again_among_deleted_ones_each_run():
    site = Pipeline(nodes=["n1:ncpus=3"])
    array = site.qsub("-J", "1-3000")
    site.control("hold", array)
    site.control("rerun", f"{array}[1]")
    site.end(array, 1, cause="stopped")
    site.control("delete", f"{array}[500-3000]")
    site.control("rerun", f"{array}[2]")
    site.end(array, 2, cause="stopped")
    site.control("release", array)
    ran = []
    while site.running:
        ran += [index for _, index in site.running]
        site.end_all(list(site.state.running.values()))
    assert sorted(ran) == list(range(1, 500))


def test_sums_beyond_64_bits_are_stored():
    site = Pipeline(nodes=[f"n{n}:ncpus=8" for n in range(6)])
    site.qsub("-J", "1-6", "-l", "vmem=4096pb,walltime=10")
    assert site.reserve(stages=[{"resources": {"vmem": "4096pb"}, "duration": 60, "count": 6}], arrival=100).granted
    site.fail_over()
    assert site.state.shares.users["alice"].used["vmem"] == 6 << 62


def test_a_command_that_raises_half_way_is_refused_and_leaves_nothing_done(site, plant):
    jobs = [site.qsub("-h"), site.qsub("-h", "-N", "poison")]
    plant(commands, "job_to_change", lambda state, number, _: number == jobs[1])
    delete = events.Control(site.origin("alice"), "delete", [events.Target(job) for job in jobs])
    release = events.Control(site.origin("alice"), "release", [events.Target(jobs[0])], holds="u")
    with pytest.raises(Refused, match="ZeroDivisionError: planted") as refusal:
        site.round([delete, release])
    assert refusal.value.code == Code.INTERNAL and [site.job(job).state for job in jobs] == ["R", "H"]
    assert site.faults == [("command", "a command of alice was refused")]


def test_a_decision_that_could_not_be_read_back_is_never_stored(site, monkeypatch):
    job = site.qsub("-h")
    monkeypatch.setattr(commands, "Outcome", lambda *_: Outcome("deleted", 10**6))
    with pytest.raises(Refused, match="fault in batchbus"):
        site.control("delete", job)
    assert site.job(job).state == "H"


def test_a_submit_that_cannot_be_folded_ends_with_that_reason_and_keeps_its_numbers(site, plant):
    plant(State, "shared_blob", lambda _, data: data == b"bad")
    bad, good = site.qsub(script="bad"), site.qsub()
    assert site.running == [good] == [bad + 1] and "fault in batchbus" in site.job(bad).comment


@pytest.mark.parametrize(("owner", "name"), [(Outlook, "fit"), (Scheduler, "_placeable"), (Scheduler, "_line_up")])
def test_a_job_that_breaks_a_pass_is_held_with_the_reason_and_others_run(site, plant, monkeypatch, owner, name):
    plant(owner, name, lambda *args: poisoned(*args) and args[-1] is not False)
    bad, good = site.submit([JobRequest(script="", name="poison"), JobRequest(script="")])
    assert site.running == [good] and site.faults == [("pass", f"job {bad} is held")]
    site.fail_over()
    view = site.job(bad)
    assert (view.state, view.detail.holds, view.detail.held_for) == ("H", "s", "fault") and "planted" in view.comment
    monkeypatch.undo()
    site.advance(0)
    site.control("release", bad, "root", holds="s")
    assert site.running == [bad, good] and site.job(bad).detail.held_for is None


def test_a_thousand_such_jobs_cost_a_few_loads(site, plant):
    plant(Outlook, "fit", poisoned)
    *bad, good = site.submit(
        [*[JobRequest(script="", name="poison")] * 1000, JobRequest(script="", resources={"ncpus": 2})]
    )
    assert site.running == [good] and len(site.faults) == 3 and site.job(bad[-1]).state == "H"


def test_while_every_pass_fails_commands_are_judged_and_jobs_are_stopped(site, plant, monkeypatch):
    running = site.qsub()
    plant(Scheduler, "settle")
    deleted, waiting = site.qsub(), site.qsub()
    site.control("delete", deleted)
    site.control("delete", running)
    assert [terms.stop for _, orders in site.orders for _, terms in orders.terms] == [True]
    site.end(running, cause="stopped")
    assert [site.job(job).state for job in (running, deleted, waiting)] == ["F", "F", "Q"] and parts(site) == {"pass"}
    monkeypatch.undo()
    site.advance(2)
    assert site.running == [waiting]


def test_a_reservation_that_breaks_the_timekeeper_costs_no_other_job(site, plant, monkeypatch):
    site.reserve(("ncpus=1", 10), arrival=5)
    plant(ReservationClock, "_turn_out")
    site.advance(20)
    assert [site.qsub()] == site.running and "R1" in site.faults[0][1]
    monkeypatch.undo()
    site.advance(61)
    assert site.reservation("R1").state == "finished"


def test_a_result_that_raises_waits_on_its_node_and_is_taken_later(site, plant, monkeypatch):
    bad, good = site.qsub("-N", "poison"), site.qsub()
    plant(completion.Completion, "end_part", poisoned)
    site.end_all(list(site.state.running.values()))
    assert site.running == [bad] and site.job(good).exit_status == 0 and parts(site) == {"report"}
    assert [attempt.job for _, orders in site.orders for attempt in orders.forget] == [good]
    monkeypatch.undo()
    site.advance(61)
    site.end(bad, status=7)
    assert site.job(bad).exit_status == 7


def test_a_node_whose_heartbeat_raises_costs_that_node(site, plant):
    plant(reconcile, "parse_declaration", lambda declared, _: declared["host"] == "odd")
    site.join("odd:ncpus=4")
    assert list(site.state.nodes) == ["n1"] and [site.qsub()] == site.running and parts(site) == {"report"}


def test_a_job_whose_orders_raise_does_not_keep_back_the_others(site, plant):
    plant(dispatch, "_run_limits", poisoned)
    _, good = site.submit([JobRequest(script="", name="poison"), JobRequest(script="")])
    assert [launch.attempt.job for _, orders in site.orders for launch in orders.launches] == [good]
    assert parts(site) == {"orders"}


def test_the_planner_refuses_a_reservation_and_holds_a_submit_that_raise(site, plant, monkeypatch):
    plant(proposer, "proposal_for")
    with pytest.raises(Refused, match="planted"):
        site.reserve(("ncpus=1", 10))
    plant(planning, "normalise_request")
    job = site.qsub()
    assert site.job(job).detail.held_for == "fault"
    plant(repair_monitor, "needs_repair")
    site.watch()
    assert parts(site) == {"command", "repair"}


@pytest.mark.parametrize(
    ("owner", "name"),
    [(views, "own_obstacle"), (views, "_totals"), (read_model, "happenings_of"), (read_model, "Change")],
)
def test_the_aggregator_lists_every_job_whatever_one_raises(site, plant, owner, name):
    plant(
        owner,
        name,
        lambda *args: (
            "poison" in args or (poisoned(*args) and args[0].script if name == "_totals" else poisoned(*args))
        ),
    )
    bad, good = site.qsub("-h", "-N", "poison"), site.qsub()
    site.qalter(bad, "-p", "1")
    assert [job.state for job in site.page(full=True, size=True).jobs] == ["H", "R"] and parts(site) == {"view"}
    site.end(good)
    assert site.job(good).exit_status == 0


def test_a_step_of_the_clock_makes_no_node_silent_and_one_back_stops_no_job():
    site = Pipeline()
    site.reserve(("ncpus=1", 1000), arrival=0)
    job = site.qsub("-q", "R1", user="root")
    site.step_clock(500)
    site.step_clock(-86400)
    assert site.state.nodes["n1"].up and site.job(job).state == "R"


def test_a_time_that_nothing_vouches_for_ends_no_reservation():
    site = Pipeline()
    site.reserve(("ncpus=1", 100), arrival=1000)
    job = site.qsub("-q", "R1", user="root")
    made = site.negotiator.round(Instant(site.now + 86400, site.now, certain=site.now))
    assert not [event for event in made if isinstance(event, events.Unbooked | events.Ended)]
    site.advance(1000)
    assert site.running == [job]


def test_an_array_of_ranges_that_overlap_in_every_way_is_refused_at_once():
    site = Pipeline()
    with pytest.raises(Refused, match="overlap in too many ways"):
        site.qsub("-J", ",".join(f"1-1000000:{step}" for step in range(300, 500)))
    array = site.qsub("-h", "-J", "1-1000000")
    with pytest.raises(Refused, match="overlap in too many ways"):
        site.control("delete", f"{array}[{','.join(f'1-1000000:{step}' for step in range(300, 500))}]")
    assert site.job(array).detail.array.queued == 1_000_000


def test_the_aggregator_keeps_nothing_of_finished_jobs_environments():
    site = Pipeline()
    tracemalloc.start()
    for number in range(100):
        site.end(site.qsub(variables={"A": f"{number:100000}"}))
        site.log.clear()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 << 20


def test_a_long_reservation_and_the_quotas_keep_nothing_of_jobs_that_are_over(monkeypatch):
    monkeypatch.setattr("batchbus.state.quota_usage._MOST_REMEMBERED", 10)
    site = Pipeline('[[quotas]]\nname = "q"\nrunning = { jobs = 1 }')
    site.reserve(("ncpus=1", 10**6), arrival=0, users=[f"once{number}" for number in range(200)])
    for number in range(200):
        site.end(site.qsub("-q", "R1", user=f"once{number}"))
    gc.collect()
    assert not site.negotiator._scheduler._reservation_clock._waiting
    assert sum(isinstance(item, Account) and item.holder.startswith("once") for item in gc.get_objects()) <= 20
