import pytest
from msgspec.structs import replace

from batchbus import JobRequest, Refused
from batchbus.api import Options
from batchbus.messages import events
from batchbus.messages.node_protocol import Attempt, AttemptStatus, Report
from batchbus_router.alteration import admit_change
from tests.cluster import EXAMPLE_SITE
from tests.pipeline import Pipeline

N1 = "n1:ncpus=8:mem=64gb"


def launched(site):
    return [launch.attempt for _, orders in site.orders for launch in orders.launches]


def test_each_user_runs_up_to_the_first_quota_that_names_them():
    site = Pipeline(EXAMPLE_SITE, ["n1:ncpus=64:mem=64gb"])
    alice, patricia = (site.submit([JobRequest(script="")] * 30, user) for user in ("alice", "patricia"))
    assert site.running == alice[:1] + patricia[:24]
    assert site.job(alice[1]).comment == (
        'Not Running: quota "normal" limits user alice to jobs=1 running: 1 in use, and this job needs 1'
    )
    site.end(alice[0])
    assert site.running == alice[1:2] + patricia[:24]


def test_a_quota_counts_the_new_job_and_a_change_applies_to_those_that_wait():
    quota = '[[quotas]]\nname = "cores"\nrunning = {{ ncpus = {} }}'
    site = Pipeline(quota.format(4))
    jobs = [site.qsub("-l", f"ncpus={cpus}") for cpus in (3, 2, 1)]
    assert site.running == [jobs[0], jobs[2]]
    site.apply(quota.format(6))
    assert site.running == jobs


def test_higher_priority_goes_first():
    site = Pipeline(nodes=["n1:ncpus=1"])
    first, _, urgent = site.qsub(), site.qsub(), site.qsub("-p", "10")
    site.end(first)
    assert site.running == [urgent]


def test_a_held_job_waits_for_its_release_and_only_a_manager_lifts_a_managers_hold():
    site = Pipeline()
    job = site.qsub("-h")
    site.control("hold", job, "root", holds="s")
    site.control("release", job)
    assert (site.job(job).state, site.job(job).detail.holds) == ("H", "s")
    with pytest.raises(Refused, match="only a manager"):
        site.control("release", job, holds="s")
    site.control("release", job, "root", holds="s")
    assert site.running == [job]


def test_a_job_waits_for_its_start_time():
    site = Pipeline()
    job = site.qsub(start_after=int(site.now) + 100)
    site.advance(99)
    assert site.job(job).state == "W"
    site.advance(1)
    assert site.running == [job]


@pytest.mark.parametrize(
    ("kind", "status", "runs"),
    [
        ("afterok", 0, True),
        ("afterok", 1, False),
        ("afternotok", 0, False),
        ("afternotok", 1, True),
        ("afterany", 1, True),
    ],
)
@pytest.mark.parametrize("submitted_late", [False, True])
def test_a_dependent_job_runs_or_is_given_up_when_its_parent_ends(kind, status, runs, submitted_late):
    site = Pipeline()
    parent = site.qsub()
    if submitted_late:
        site.end(parent, status=status)
    child = site.qsub("-W", f"depend={kind}:{parent}")
    if not submitted_late:
        assert (site.job(child).state, site.job(child).detail.holds) == ("H", "s")
        site.end(parent, status=status)
    assert (site.job(child).state, site.job(child).cause) == (("R", None) if runs else ("F", "dependency"))


def test_after_is_met_by_a_start_and_never_by_a_job_that_did_not_run():
    site = Pipeline()
    first, second = site.qsub("-h"), site.qsub("-h")
    on_first, on_second, on_both = (
        site.qsub("-W", f"depend=after:{ids}") for ids in (first, second, f"{first}:{second}")
    )
    site.control("release", first)
    assert site.running == [first, on_first]
    site.control("delete", second)
    assert site.job(on_second).cause == site.job(on_both).cause == "dependency"


def test_a_failure_takes_down_a_long_chain():
    site = Pipeline()
    site.qsub()
    chain = [site.qsub("-W", f"depend=afterok:{number}") for number in range(1, 1500)]
    site.end(1, status=1)
    assert not site.state.jobs and site.job(chain[-1]).cause == "dependency"


def test_an_alter_can_replace_a_dependency():
    site = Pipeline()
    held, done = site.qsub("-h"), site.qsub()
    job = site.qsub("-W", f"depend=afterok:{held}")
    site.qalter(job, "-W", f"depend=afterok:{done}")
    site.control("delete", held)
    site.end(done)
    assert site.running == [job]
    with pytest.raises(Refused, match="submitted before it"):
        site.qalter(job, "-W", f"depend=afterok:{job}")


def test_an_array_of_a_million_is_one_record_and_keeps_to_its_limit():
    site = Pipeline()
    array = site.qsub("-J", "1-1000000%3")
    site.end(array, 2)
    assert site.running == [(array, 1), (array, 3), (array, 4)]
    assert list(site.state.jobs) == [array]
    assert site.job(array).detail.array.remaining == "5-1000000"
    assert [site.job(f"{array}[{index}]").state for index in (1, 2, 999999)] == ["R", "X", "Q"]
    site.qalter(array, "-W", "max_run_subjobs=4")
    assert len(site.running) == 4


def test_a_job_that_depends_on_an_array_waits_for_every_member():
    site = Pipeline()
    array = site.qsub("-J", "3-14:4,20")
    on_success, on_failure = (site.qsub("-W", f"depend={kind}:{array}[]") for kind in ("afterok", "afternotok"))
    for index in (3, 7, 11):
        site.end(array, index, status=int(index == 7))
    assert site.running == [(array, 20)]
    site.end(array, 20)
    assert (site.running, site.job(on_success).cause) == ([on_failure], "dependency")
    assert site.job(array).exit_status == 1 and "1 of 4 members failed" in site.job(array).comment


def test_members_can_be_deleted_apart_or_all_together():
    site = Pipeline()
    array = site.qsub("-J", "1-10%1")
    site.control("delete", f"{array}[2-4]")
    site.end(array, 1)
    assert (site.running, site.job(f"{array}[3]").cause) == ([(array, 5)], "deleted")
    with pytest.raises(Refused, match="has finished"):
        site.control("delete", f"{array}[3]")
    site.control("delete", f"{array}[]")
    assert site.job(array).state == "B"
    site.end(array, 5, cause="stopped")
    assert (site.job(array).state, site.job(array).cause, site.job(f"{array}[5]").exit_status) == ("F", "deleted", 271)


def test_a_deleted_job_keeps_its_slot_until_its_node_says_that_it_has_gone():
    site = Pipeline(nodes=["n1:ncpus=1"])
    first, second = site.qsub(), site.qsub()
    site.control("delete", first)
    assert (site.job(first).state, site.running) == ("E", [first])
    site.end(first, cause="stopped")
    assert (site.job(first).exit_status, site.running) == (271, [second])


def test_a_job_that_finished_just_before_a_rerun_reached_it_is_not_repeated():
    site = Pipeline()
    job = site.qsub()
    site.control("rerun", job)
    site.end(job)
    assert (site.job(job).exit_status, site.running) == (0, [])


@pytest.mark.parametrize("action", ["delete", "hold", "signal", "rerun"])
def test_only_the_owner_or_a_manager_may_act_on_a_job(action):
    site = Pipeline()
    job = site.qsub()
    with pytest.raises(Refused, match="Unauthorized"):
        site.control(action, job, "bob")
    site.control(action, job, "root")


def test_a_running_jobs_owner_may_only_lower_its_walltime():
    site = Pipeline()
    job = site.qsub("-l", "walltime=100")
    for change in ("walltime=200", "walltime=", "ncpus=2"):
        with pytest.raises(Refused):
            site.qalter(job, "-l", change)
    site.qalter(job, "-l", "walltime=50")
    assert site.orders[0][1].terms[0][1].walltime == 50
    site.qalter(job, "-l", "walltime=200", user="root")
    assert site.orders[0][1].terms[0][1].walltime == 200


def test_an_alter_that_a_start_overtook_is_turned_back():
    site = Pipeline(nodes=())
    job = site.qsub()
    changes = Options(resources={"ncpus": 4})
    alter = admit_change(site.routing, site.state, site.origin("alice"), site.state.jobs[job], changes, [])
    site.join(N1)
    with pytest.raises(Refused, match="changed while"):
        site.round([alter])
    assert site.totals(job)["ncpus"] == 1


def test_a_job_admitted_as_its_queue_was_removed_is_held_until_it_is_moved():
    site = Pipeline("[queues.a]\n[queues.b]")
    origin = site.origin("alice")
    bundle, _ = site.admission([JobRequest(script="", queue="b")], origin).bundle()
    site.apply("[queues.a]")
    site.round([events.Submitted(origin, 1, bundle, 1)])
    assert site.job(1).state == "H" and "queue b no longer runs jobs" in site.job(1).comment
    site.qalter(1, "-q", "a")
    assert site.running == [1]


def test_a_lost_order_is_repeated_as_the_same_attempt():
    site = Pipeline()
    job = site.qsub()
    site.join(N1, holding=[])
    assert launched(site) == [Attempt(job, -1, 1)]
    site.join(N1)
    assert launched(site) == []


def test_a_silent_nodes_jobs_are_not_run_elsewhere():
    site = Pipeline(nodes=[N1, "n2:ncpus=8"])
    job = site.qsub()
    site.advance(3600, silent=["n1"])
    assert (site.where(job), site.job(job).detail.attempts) == (["n1"], 1)
    assert site.where(site.qsub()) == ["n2"]
    assert "not answering" in site.job(job).comment


def test_a_node_that_is_back_without_its_jobs_has_them_rerun_a_bounded_number_of_times():
    site = Pipeline()
    job, once = site.qsub(), site.qsub("-r", "n")
    site.join(N1, "journal boot2", holding=[])
    assert (launched(site), site.job(once).cause) == ([Attempt(job, -1, 2)], "lost")
    for boot in range(3, 7):
        site.join(N1, f"journal boot{boot}", holding=[])
    assert (site.job(job).cause, site.job(job).detail.attempts) == ("lost", 5)


@pytest.mark.parametrize("earlier", ["journal boot", "journal boot2", "journal unseen"])
def test_a_heartbeat_from_before_a_reboot_that_arrives_after_it_requeues_nothing(earlier):
    site = Pipeline()
    old = site.join(N1, "journal boot2")
    site.join(N1, "journal boot3")
    job = site.qsub()
    site.round(reports=[("n1", replace(old, incarnation=earlier, sent=site.now + 1))])
    assert (site.made, launched(site), site.running) == ([], [], [job])


def test_a_nodes_newest_word_counts():
    site = Pipeline()
    node, large = site.state.nodes["n1"], site.join(N1)
    site.now += 1
    site.join("n1:ncpus=2")
    site.round(reports=[("n1", large), ("n1", Report(large.incarnation, leaving=True, sent=large.sent))])
    assert (node.up, node.capacity["ncpus"]) == (True, 2)


@pytest.mark.parametrize("before", ["silence", "failover", "removal", "farewell"])
def test_a_late_heartbeat_brings_no_node_up_and_fills_none(before):
    site = Pipeline()
    large = site.join(N1)
    site.now += 1
    site.join("n1:ncpus=2")
    if before == "failover":
        site.fail_over()
    elif before == "farewell":
        site.round(reports=[("n1", Report(large.incarnation, leaving=True, sent=site.now))])
    else:
        site.advance(60, silent=["n1"])
    if before == "removal":
        site.round([events.MarkNodes(site.origin("root"), ["n1"], remove=True)])
    site.qsub("-l", "ncpus=4")
    for _ in range(2):
        site.round(reports=[("n1", large)])
        assert site.made == [] and not site.state.nodes["n1"].up
    site.now += 1
    site.join("n1:ncpus=2")
    assert (site.state.nodes["n1"].up, site.running) == (True, [])


def test_a_node_whose_clock_was_rolled_back_is_believed_once_it_has_been_silent():
    site = Pipeline()
    site.advance(60, silent=["n1"])
    site.join(N1, sent=1)
    assert site.state.nodes["n1"].up


def test_a_second_machine_with_a_live_nodes_name_is_ignored():
    site = Pipeline()
    job = site.qsub()
    site.fail_over()
    site.join(N1, "another machine", holding=[])
    assert (site.orders, site.job(job).detail.attempts, site.negotiator.impostors) == ([], 1, {"n1"})


def test_an_attempt_that_no_job_stands_for_is_stopped():
    site = Pipeline()
    job = site.qsub()
    site.advance(20, silent=["n1"])
    site.control("delete", job, force=True)
    assert site.job(job).cause == "deleted"
    site.join(N1, holding=[AttemptStatus(Attempt(job, -1, 1), 0)])
    ((attempt, terms),) = site.orders[-1][1].terms
    assert (attempt.job, terms.stop) == (job, True)


def test_a_new_negotiator_takes_up_the_queue_once_it_hears_from_a_node():
    site = Pipeline(nodes=["n1:ncpus=1"])
    first, second = site.qsub(), site.qsub()
    site.fail_over()
    site.end(first)
    assert site.running == []
    site.advance(1)
    assert site.running == [second]


def test_a_manager_releases_a_dependency_as_a_system_hold():
    site = Pipeline()
    job = site.qsub("-W", f"depend=afterok:{site.qsub('-h')}")
    site.control("release", job, "root", holds="s")
    assert site.running == [job]


def test_an_array_counts_as_deleted_only_if_it_was_deleted_whole():
    site = Pipeline()
    whole, part = site.qsub("-J", "1-1"), site.qsub("-J", "1-2%1")
    site.control("delete", whole)
    site.control("delete", f"{part}[2]")
    site.end(whole, 1, cause="stopped")
    site.end(part, 1)
    assert site.job(whole).cause == "deleted" and site.job(part).comment.endswith("1 of 2 members were deleted")


def test_deleting_every_other_member_leaves_one_range():
    site = Pipeline(nodes=())
    array = site.qsub("-J", "1-100000")
    site.control("delete", f"{array}[1-100000:2]")
    assert site.job(array).detail.array.remaining == "2-100000:2"


def test_reruns_that_were_asked_for_do_not_use_up_those_for_reboots():
    site = Pipeline()
    number = site.qsub()
    for _ in range(6):
        site.control("rerun", number)
        site.end(number, status=None, cause="stopped")
    site.join("n1:ncpus=8:mem=64gb", "journal second-boot", holding=[])
    assert (site.job(number).state, site.job(number).detail.attempts) == ("R", 8)


def test_a_node_with_jobs_cannot_be_removed_until_a_new_negotiator_has_given_it_time_to_answer():
    site = Pipeline()
    job = site.qsub()
    site.now += 100
    site.fail_over()
    with pytest.raises(Refused, match="try again in 15 s"):
        site.round([events.MarkNodes(site.origin("root"), ["n1"], remove=True)])
    site.advance(15, silent=["n1"])
    site.round([events.MarkNodes(site.origin("root"), ["n1"], remove=True)])
    assert site.job(job).state == "Q"


def test_a_job_that_holds_a_removed_node_is_run_again_and_the_node_can_come_back():
    site = Pipeline(nodes=["n1:ncpus=2", "n2:ncpus=2"])
    number = site.qsub("-l", "select=2:ncpus=2")
    first, second = site.where(number)
    site.advance(20, silent=[second])
    site.round([events.MarkNodes(site.origin("root"), [second], remove=True)])
    assert list(site.state.nodes) == [first] and site.job(number).detail.phase == "stopping"
    site.join(f"{second}:ncpus=2")
    assert site.state.nodes[second].free["ncpus"] == 2
    site.end(number, status=None, cause="stopped")
    assert (site.job(number).state, site.job(number).detail.attempts) == ("R", 2)
