"""Order, backfill and quotas."""

import pytest

from batchbus import JobRequest, Refused
from tests.pipeline import Pipeline

FOUR = ["n1:ncpus=4"]
PROJECTS = """
[projects]
optics = { users = ["alice", "bob"] }
teaching = {}
[[quotas]]
name = "q"
per = "{per}"
running = { mem = "4gb" }
"""


def job(site, cpus, seconds=None, *more, user="alice"):
    return site.qsub("-l", f"select={cpus},walltime={seconds or ''}", *more, user=user)


@pytest.mark.parametrize(("policy", "backfills"), [("fcfs", False), ("easy", True), ("default", True)])
def test_only_a_job_that_cannot_delay_the_next_one_jumps_it(policy, backfills):
    site = Pipeline(f'policy = "{policy}"', ["n1:ncpus=6"])
    first, wide = job(site, 3, 100), job(site, 5, 100)
    too_long, short, beside, no_room_left = job(site, 2, 101), job(site, 1, 100), job(site, 1, 9999), job(site, 1, 9999)
    assert site.running == ([first, short, beside] if backfills else [first])
    assert f"job {wide}.batchbus" in site.job(no_room_left).comment
    site.advance(100)
    for number in {first, short} & set(site.running):
        site.end(number)
    assert wide in site.running and too_long not in site.running


@pytest.mark.parametrize("seconds", [None, 10])
@pytest.mark.parametrize("owner", ["alice", "bob"])
def test_a_stream_of_small_jobs_does_not_starve_a_wide_one(seconds, owner):
    site = Pipeline(nodes=FOUR)
    for _ in range(4):
        job(site, 1, seconds)
        site.advance(1)
    wide = job(site, 4, seconds and 3600, user=owner)
    for _ in range(30):
        job(site, 1, seconds)
        site.advance(2)
        site.end(site.running[0])
        if wide in site.running:
            return
    pytest.fail("the wide job never started")


@pytest.mark.parametrize("age", [10, 3 * 86400])
def test_a_flood_of_short_jobs_does_not_keep_another_user_from_the_next_free_slot(age):
    site = Pipeline(nodes=FOUR)
    flood = site.qsub("-J", "1-100000", "-l", "walltime=10")
    site.advance(age)
    site.end(flood, 1)
    other = job(site, 1, 48 * 3600, user="bob")
    site.end(flood, 2)
    assert (other, -1) in site.state.running


def test_users_who_both_flood_get_equal_dominant_shares():
    site = Pipeline(nodes=())
    site.qsub("-J", "1-100", "-l", "ncpus=1,mem=4gb")
    site.qsub("-J", "1-100", "-l", "ncpus=3,mem=1gb", user="bob")
    site.join("n1:ncpus=90:mem=180gb")
    assert [site.state.shares.users[user].used["jobs"] for user in ("alice", "bob")] == [30, 20]


def test_a_job_that_has_waited_a_day_goes_before_smaller_ones():
    for waited, first in ((100, "bob"), (86401, "alice")):
        site = Pipeline(nodes=FOUR)
        running = job(site, 4, 10**6, user="carol")
        job(site, 4, 80000)
        site.advance(waited)
        job(site, 1, 60, user="bob")
        site.end(running)
        assert [job.origin.user for job in site.state.running.values()] == [first]


def test_priority_does_not_jump_other_users():
    site = Pipeline(nodes=["n1:ncpus=1"])
    running, earlier = job(site, 1, user="carol"), job(site, 1, user="bob")
    job(site, 1, None, "-p", "1023")
    site.end(running)
    assert site.running == [earlier]


@pytest.mark.parametrize("words", [["-h"], ["-q", "capped"], ["-l", "select=5"]])
def test_a_job_that_room_would_not_start_takes_no_backfill_hold(words):
    quota = '[[quotas]]\nname = "q"\nqueues = ["capped"]\nrunning = { jobs = 1 }'
    site = Pipeline(f'policy = "fcfs"\n[queues.workq]\n[queues.capped]\n{quota}', FOUR)
    job(site, 1, 100, "-q", "capped")
    job(site, 4, 100, *words)
    assert job(site, 3, 9999) in site.running and site.state.top_job is None


def test_a_job_shrinks_to_the_gap_before_a_hold():
    site = Pipeline(nodes=FOUR)
    job(site, 2, 1000), job(site, 4, 10)
    site.advance(100)
    too_long, shrinks = (site.qsub("-l", f"min_walltime={least},max_walltime=5000") for least in (901, 900))
    assert too_long not in site.running and site.totals(shrinks)["walltime"] == 900
    assert site.orders[0][1].launches[0].terms.walltime == 900


def test_a_hold_keeps_licences_too():
    site = Pipeline('[resources]\nlic = { type = "long", consumable = true, available = 2 }')
    first, both, long, short = (
        site.qsub("-l", f"lic={n},walltime={t}") for n, t in ((1, 100), (2, 9), (1, 200), (1, 50))
    )
    assert (
        site.running == [first, short]
        and site.state.top_job.job == both
        and "would delay" not in site.job(long).comment
    )


@pytest.mark.parametrize(("per", "running"), [("user", [1, 2, 3]), ("project", [1, 3]), ("queue", [1]), ("site", [1])])
def test_each_holder_has_an_account_of_its_own(per, running):
    site = Pipeline(PROJECTS.replace("{per}", per))
    for user, words in (("alice", ["-P", "optics"]), ("bob", []), ("carol", ["-P", "teaching"])):
        site.qsub("-l", "mem=3gb", *words, user=user)
    assert site.running == running


def test_a_user_cannot_charge_a_project_that_the_site_does_not_give_them():
    site = Pipeline(PROJECTS.replace("{per}", "project"), nodes=())
    waiting = site.qsub(user="carol")
    for project in ("optics", "invented"):
        with pytest.raises(Refused, match="carol may not charge"):
            site.qsub("-P", project, user="carol")
        with pytest.raises(Refused, match="carol may not charge"):
            site.qalter(waiting, "-P", project, user="carol")


def test_requirements_choose_nodes():
    site = Pipeline(nodes=["a1:ncpus=8:mem=8gb", "b1:ncpus=8:mem=64gb", "b2:ncpus=16:mem=64gb"])
    number = site.qsub("-W", 'requirements=regexp("^b", Machine) && member(TARGET.ncpus, {4, 16}) && Memory > 1024')
    assert site.where(number) == ["b2"]
    with pytest.raises(Refused, match="did you mean memory"):
        site.submit([JobRequest(script="", requirements="Memry > 1")])


def test_a_regular_expression_that_would_backtrack_for_ever_is_answered():
    site = Pipeline()
    site.submit([JobRequest(script="", requirements=f'regexp("^(a+)+$", strcat("{"a" * 200}", name))')])
    assert "no node meets its requirements" in site.notes[0]


def test_a_flood_yields_the_next_slot_even_to_a_user_who_holds_more():
    site = Pipeline(nodes=["n1:ncpus=8"])
    job(site, 5, 10**6, user="bob")
    flood = site.qsub("-J", "1-10000", "-l", "walltime=60")
    site.advance(60)
    other = job(site, 1, 10**5, user="bob")
    site.end_all([member for member in site.state.running.values() if member.id == flood])
    assert (other, -1) in site.state.running


def test_a_flooding_users_own_wide_job_starts_once_it_is_old():
    site = Pipeline(nodes=["n1:ncpus=8"])
    job(site, 3, 1000, user="bob")
    wide = job(site, 8, 600)
    site.qsub("-J", "1-5000", "-l", "ncpus=2,walltime=700")
    while wide not in site.running:
        if site.state.shares.users["bob"].waiting == 0:
            job(site, 3, 1000, user="bob")
        site.now = min(other.run.end for other in site.state.running.values())
        site.end_all([other for other in site.state.running.values() if other.run.end <= site.now])
        assert site.now - site.state.jobs[wide].origin.time < 86400 + 7200


def test_a_job_that_can_never_run_earns_its_owner_no_turn():
    site = Pipeline(nodes=FOUR)
    running, bobs = job(site, 4, 100, user="carol"), job(site, 4, 3600, user="bob")
    job(site, 4, 80000), site.qsub("-l", "ngpus=1,walltime=10")
    site.end(running)
    assert site.running == [bobs]


def test_whole_nodes_are_charged_whole():
    site = Pipeline('[[quotas]]\nname = "q"\nrunning = { ncpus = 10 }', ["big:ncpus=64", "a:ncpus=4", "b:ncpus=4"])
    first, second, third = (site.qsub("-l", "select=1,place=excl") for _ in range(3))
    assert (site.where(first), site.where(second)) == (["a"], ["b"]) and "8 in use" in site.job(third).comment
    assert "Can Never Run: quota" in site.job(site.qsub("-l", "select=3,place=scatter:excl")).comment


def test_a_user_who_is_taken_off_a_project_cannot_start_jobs_on_it():
    site = Pipeline(PROJECTS.replace("{per}", "project"))
    number = site.qsub("-h", "-P", "optics")
    site.apply(PROJECTS.replace("{per}", "project").replace('"alice", ', ""))
    site.control("release", number)
    assert "may no longer charge project optics" in site.job(number).comment and site.running == []
