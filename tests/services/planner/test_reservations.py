from datetime import datetime
from itertools import product
from random import Random
from zoneinfo import ZoneInfo

import pytest

from batchbus import Refused
from batchbus.feasibility.pending_reasons import clock
from batchbus.messages import events
from tests.pipeline import Pipeline

THREE = ["a:ncpus=4:mem=8gb", "b:ncpus=4:mem=8gb", "c:ncpus=4:mem=8gb"]
FOUR = ["n1:ncpus=4"]
OPEN = '[reservations]\nusers = ["*"]\n'


def nodes_of(site, name):
    return "".join(sorted(node for booking in site.reservation(name).bookings for node in booking.nodes))


def lose(site, *names, grace=31):
    site.advance(16, silent=names)
    site.advance(grace, silent=names)


def test_only_jobs_that_end_in_time_or_beside_it_start_before_a_reservation():
    site = Pipeline(nodes=FOUR)
    site.reserve(("ncpus=3", 50), arrival=100)
    long, short, beside, endless = (
        site.qsub("-l", asked) for asked in ("ncpus=2,walltime=101", "ncpus=2,walltime=100", "walltime=150", "ncpus=1")
    )
    assert site.running == [short, beside]
    assert f"while reservation R1 needs the room, from {clock(site.now + 100)}" in site.job(endless).comment
    assert site.explain(long).estimated_start == site.now + 150


def test_a_job_shrinks_to_end_before_a_reservation():
    site = Pipeline(nodes=FOUR)
    site.reserve(("ncpus=4", 50), arrival=100)
    assert site.totals(site.qsub("-l", "min_walltime=10,max_walltime=999"))["walltime"] == 100


def test_jobs_in_a_reservation_wait_for_it_and_share_only_what_it_holds():
    site = Pipeline(nodes=THREE)
    site.reserve(("select=1:ncpus=2:host=b", 50), arrival=100, users=["alice"])
    first, second, third, wide = (site.qsub("-q", "R1", "-l", f"ncpus={cpus},walltime=20") for cpus in (1, 1, 1, 3))
    assert f"reservation R1 starts at {clock(site.now + 100)}" in site.job(first).comment
    assert site.explain(third).estimated_start == site.now + 120
    assert "Can Never Run: it asks for more than reservation R1" in site.job(wide).comment
    site.advance(100)
    assert (site.running, site.where(second)) == ([first, second], ["b"])
    assert "more than reservation R1 has free" in site.job(third).comment


def test_who_may_reserve_use_change_and_delete():
    site = Pipeline('[reservations]\nusers = ["alice", "bob"]')
    with pytest.raises(Refused, match="only managers may reserve"):
        Pipeline().reserve(("ncpus=1", 9), user="alice")
    with pytest.raises(Refused, match="only managers may book maintenance"):
        site.reserve(("", 9), user="alice", arrival=5, maintenance=[])
    site.reserve(("ncpus=1", 9), user="alice", arrival=5)
    for attempt, message in (
        (lambda: site.qsub("-q", "R1", user="bob"), "bob may not use reservation R1"),
        (lambda: site.qalter(site.qsub("-h", user="bob"), "-q", "R1", user="bob"), "bob may not use"),
        (lambda: site.qsub("-q", "R2"), "no such reservation"),
        (lambda: site.reserve(("ncpus=2", 9), user="bob", id="R1"), "it belongs to alice"),
        (lambda: site.round([events.Unreserve(site.origin("bob"), [1])]), "it belongs to alice"),
    ):
        with pytest.raises(Refused, match=message):
            attempt()


@pytest.mark.parametrize(
    ("stage", "fields", "message"),
    [
        (("ncpus=1", 10), {"arrival": -5}, "is in the past"),
        (("ncpus=1", 0), {}, "the duration is zero"),
        (("ncpu=1", 10), {}, "did you mean ncpus"),
        (("ncpus=1", 10), {"arrival": 9, "recurrence": "FREQ=DAILY"}, "one of COUNT and UNTIL"),
        (("ncpus=1", 10), {"arrival": 9, "recurrence": "FREQ=DAILY;COUNT=5000"}, "the limit is"),
        (("ncpus=1", 10), {"arrival": 9, "recurrence": "FREQ=WEEKLY;BYDAY=XX;COUNT=2"}, "not usable"),
        (("ncpus=1", 10), {"arrival": 9, "recurrence": "FREQ=DAILY;COUNT=2", "timezone": "Mars/Base"}, "no time zone"),
        (("ncpus=1", 90000), {"arrival": 9, "recurrence": "FREQ=DAILY;COUNT=2"}, "longer than the time between"),
    ],
)
def test_a_faulty_request_is_refused_by_name(stage, fields, message):
    with pytest.raises(Refused, match=message):
        Pipeline().reserve(stage, **fields)


def test_a_denial_gives_the_cause_and_a_time_that_works():
    site = Pipeline(OPEN + "instant = 50\naverage = 25\nwindow = 100", THREE)
    site.qsub("-l", "select=3:ncpus=4,walltime=500")
    assert "ncpus (it needs 5 on a node" in site.reserve(("ncpus=5", 10)).cause
    assert "needs ncpus=8, and one user's 50% of the plan is 6" in site.reserve(("select=8", 10)).cause
    for seconds, cause in ((0, "leave no room"), (10, "over 50% of the plan at once"), (55, "averaged over 00:01:40")):
        denied = site.reserve(("select=6", 25), arrival=seconds + 500 * bool(seconds))
        assert not denied.granted and cause in denied.cause and clock(denied.earliest) in denied.cause
        assert site.reserve(("select=6", 25), arrival=denied.earliest - int(site.now)).granted


def test_a_plan_holds_its_queues_share_of_the_cluster_exactly():
    site = Pipeline("[queues.a]\n[queues.b]\nreservable = 29", ["n1:ncpus=100"])
    assert site.reserve(("select=29", 10), arrival=0).granted and not site.reserve(("select=1", 10), arrival=0).granted
    with pytest.raises(Refused, match="queue a is not reservable"):
        site.reserve(("select=1", 10), queue="a")


def test_a_queue_may_have_an_allocation_of_its_own():
    site = Pipeline(
        '[allocation]\nminimum = { mem = "1gb" }\n[queues.a]\n'
        "[queues.b.allocation]\nincrement = { ncpus = 4 }\nmaximum = { ncpus = 6 }"
    )
    assert [[site.totals(site.qsub("-q", queue))[name] for name in ("ncpus", "mem")] for queue in "ab"] == [
        [1, 1 << 30],
        [4, 1 << 30],
    ]
    with pytest.raises(Refused, match="the most for one chunk is 6"):
        site.qsub("-q", "b", "-l", "ncpus=7")


@pytest.mark.parametrize("rule", ["FREQ=DAILY;COUNT=14", "FREQ=WEEKLY;BYDAY=MO,SU;UNTIL=20270404"])
def test_occurrences_keep_their_time_on_the_clock_across_a_change_of_daylight_saving(rule):
    site, zone = Pipeline(), ZoneInfo("Europe/Prague")
    first = int(datetime(2027, 3, 22, 9, tzinfo=zone).timestamp() - site.now)
    starts = [
        datetime.fromtimestamp(b.start, zone)
        for b in site.reserve(("ncpus=1", 60), arrival=first, recurrence=rule, timezone=zone.key).bookings
    ]
    assert {start.hour for start in starts} == {9} and len({start.utcoffset() for start in starts}) == 2
    assert (starts[-1].month, starts[-1].day) == (4, 4)


def test_a_job_waits_for_the_next_occurrence_and_one_that_runs_is_stopped_in_between():
    site = Pipeline(nodes=FOUR)
    site.reserve(("ncpus=1", 60), arrival=0, recurrence="FREQ=DAILY;COUNT=2")
    first, second = (site.qsub("-q", "R1", user="root") for _ in range(2))
    site.advance(60)
    site.end(first, cause="stopped")
    assert site.running == [] and "terminated by the end of R1" in site.job(first).comment
    site.advance(86400 - 60)
    assert site.running == [second]


def test_on_expiry_jobs_move_where_they_fit_and_the_rest_are_killed():
    site = Pipeline('[queues.workq]\nmax = { walltime = 500 }\n[reservations]\nmove_to = "workq"', THREE)
    site.reserve(("select=1:ncpus=4:host=a+1:ncpus=4:host=b", 100), arrival=0, users=["alice"])
    site.reserve(("select=1:ncpus=4:host=b", 100), arrival=200)
    asked = ["host=a,walltime=400", "host=a,walltime=501", "host=b,walltime=400", "ncpus=4", "ncpus=4,walltime=501"]
    fits, too_long, in_the_way, waits, waits_too_long = (site.qsub("-q", "R1", "-l", text) for text in asked)
    site.advance(100)
    found = [(site.job(job).state, site.job(job).queue) for job in (fits, too_long, in_the_way, waits, waits_too_long)]
    assert found == [("R", "workq"), ("E", "R1"), ("E", "R1"), ("R", "workq"), ("F", "R1")]


def test_the_members_of_an_array_move_too():
    site = Pipeline('[reservations]\nmove_to = "workq"', FOUR)
    site.reserve(("ncpus=2", 100), arrival=0, users=["alice"])
    array = site.qsub("-q", "R1", "-J", "1-5")
    site.advance(100)
    assert [site.job(f"{array}[{index}]").queue for index in range(1, 6)] == ["workq"] * 5 and len(site.running) == 4


def test_a_job_that_outstays_its_walltime_loses_its_grace_to_a_reservation():
    site = Pipeline(nodes=FOUR)
    site.reserve(("ncpus=4", 50), arrival=100)
    job = site.qsub("-l", "walltime=100")
    with pytest.raises(Refused, match="run into a reservation"):
        site.qalter(job, "-l", "walltime=101", user="root")
    site.now += 100
    site.round()
    assert site.orders[0][1].terms[0][1].signals == (9,)


def test_maintenance_drains_its_nodes_and_other_reservations_move_off_them():
    site = Pipeline(nodes=THREE)
    site.advance(60)
    site.reserve(("ncpus=4", 50), arrival=1000)
    stays = site.qsub("-l", "host=b")
    assert f"{stays}.batchbus" in site.reserve(("", 500), arrival=900, maintenance=["a", "b"]).notes[0]
    site.watch()
    assert nodes_of(site, "R1") == "c"
    assert (site.where(site.qsub("-l", "host=a,walltime=900")), site.where(site.qsub("-l", "host=a,walltime=901"))) == (
        ["a"],
        [],
    )


def test_only_the_lost_chunks_move_and_the_owner_is_told():
    site = Pipeline(nodes=THREE)
    site.reserve(("select=2:ncpus=3,place=scatter", 50), arrival=1000)
    lose(site, "a")
    assert (nodes_of(site, "R1"), site.reservation("R1").state) == ("bc", "confirmed")
    assert "is now on b, c, as node a is down" in site.reservation("R1").history[-1].text


def test_the_newest_gives_way_even_on_a_healthy_node_and_no_more_than_needed():
    site = Pipeline(nodes=THREE)
    for arrival, cpus in ((1000, 4), (1000, 4), (1000, 4), (2000, 4)):
        site.reserve((f"ncpus={cpus}", 50), arrival=arrival)
    lose(site, "a")
    assert [site.reservation(f"R{n}").state for n in range(1, 5)] == ["confirmed", "confirmed", "given_up", "confirmed"]
    assert [nodes_of(site, f"R{n}") for n in (1, 2)] == ["c", "b"]
    assert "the older R1 needs its room, as node a is down" in site.reservation("R3").history[-1].text


def test_a_reservation_with_a_window_moves_in_time_before_it_is_given_up():
    site = Pipeline(nodes=THREE[:2])
    for _ in range(2):
        site.reserve(("ncpus=4", 50), arrival=1000, deadline=2000)
    lose(site, "b")
    assert site.reservation("R2").start == site.reservation("R1").end


def test_nothing_is_given_up_while_nodes_may_be_coming_back():
    site = Pipeline(nodes=FOUR)
    site.reserve(("ncpus=4", 50), arrival=1000)
    site.advance(100)
    site.fail_over()
    site.advance(29, silent=["n1"])
    assert site.reservation("R1").state == "degraded"
    site.advance(1)
    lose(site, "n1", grace=29)
    assert site.reservation("R1").state == "degraded"
    site.advance(1, silent=["n1"])
    assert site.reservation("R1").state == "given_up"


def test_two_proposals_for_the_same_room_do_not_both_get_it():
    site = Pipeline(nodes=THREE[:2])
    commands = [site.reservation_command(("ncpus=4", 50), arrival=100) for _ in range(3)]
    site.round(commands)
    assert [nodes_of(site, name) for name in ("R1", "R2")] == ["a", "b"] and len(site.state.calendar.live) == 2


def test_a_stale_proposal_is_turned_back_and_a_second_answer_is_ignored():
    site = Pipeline(nodes=THREE[:2])
    site.proposes = False
    site.round([site.reservation_command(("ncpus=4", 50), arrival=100)])
    stale = site.proposer.answer(site.proposer.due(), site.now)
    job = site.qsub("-l", "ncpus=4,walltime=1000")
    assert site.where(job) == list(stale.bookings[0].amounts)
    site.round([stale, stale])
    site.fail_over()
    site.roll_call()
    assert (site.state.calendar.live, site.proposer.due().tries) == ({}, 1)
    fresh = site.proposer.answer(site.proposer.due(), site.now)
    site.round([fresh, fresh])
    assert ([nodes_of(site, "R1")], list(site.state.calendar.live)) == (list({"a", "b"} - set(site.where(job))), [1])


def test_a_request_whose_every_proposal_is_stale_is_denied_in_the_end():
    site = Pipeline(nodes=THREE[:1])
    site.proposes = False
    site.round([site.reservation_command(("ncpus=4", 50))])
    site.now += 100
    while wanted := site.proposer.due():
        site.round([site.proposer.answer(wanted, site.now - 50)])
    assert "each of the 20 times" in site.made[-1].denial.cause


def test_a_repair_that_is_stale_is_dropped_and_proposed_again():
    site = Pipeline("[reservations]\ngrace = 0", THREE)
    site.reserve(("ncpus=4", 50), arrival=100)
    site.round([events.MarkNodes(site.origin("root"), ["a"], True)])
    stale = site._repair_monitor.check(site.now)
    site.qsub("-l", f"select=1:ncpus=4:host={next(iter(stale.changes[0].bookings[0].amounts))},walltime=1000")
    site.round([stale])
    assert nodes_of(site, "R1") == "a"
    site.advance(2)
    assert nodes_of(site, "R1") == "c"


@pytest.mark.parametrize("seed", range(40))
def test_against_brute_force_nothing_is_overcommitted_and_a_gang_gets_the_nearest_slot_that_exists(seed):
    random, horizon = Random(seed), 30
    sizes = {name: (random.randint(2, 6), random.randint(2, 8), random.randint(0, 2)) for name in "abc"}
    site = Pipeline(nodes=["{}:ncpus={}:mem={}gb:ngpus={}".format(name, *size) for name, size in sizes.items()])
    used = {(name, second): [0, 0, 0] for name in sizes for second in range(horizon)}

    def works(chunks, arrangement, start, duration, choice):
        if len(set(choice)) != {"scatter": len(chunks), "pack": 1}.get(arrangement, len(set(choice))):
            return False
        return all(
            used[name, second][kind] + sum(chunk[kind] for chunk, at in zip(chunks, choice, strict=True) if at == name)
            <= sizes[name][kind]
            for name in set(choice)
            for second in range(start, start + duration)
            for kind in range(3)
        )

    for _ in range(25):
        shapes = [(random.randint(1, 3), random.randint(0, 4), random.choice([0, 0, 1])) for _ in range(2)]
        chunks = [random.choice(shapes) for _ in range(random.randint(1, 3))]
        arrangement, late = random.choice(["free", "free", "scatter", "pack"]), random.random() < 0.3
        duration, arrival = random.randint(1, 8), random.randint(0, 15)
        deadline = random.randint(arrival + duration, horizon)
        starts = range(arrival, deadline - duration + 1)[:: -1 if late else 1]
        choices = list(product(sizes, repeat=len(chunks)))
        want = next(
            (start for start in starts if any(works(chunks, arrangement, start, duration, c) for c in choices)), None
        )
        select = "+".join("1:ncpus={}:mem={}gb:ngpus={}".format(*chunk) for chunk in chunks)
        window = {"arrival": arrival, "deadline": deadline, "prefer": "latest" if late else "earliest"}
        reply = site.reserve((f"select={select},place={arrangement}", duration), **window)
        assert (reply.bookings[0].start - site.now if reply.granted else None) == want
        for booking in site.state.calendar.live[site.state.calendar.last_id].bookings if reply.granted else ():
            choice = [slot.node for slot in booking.slots]
            assert works(chunks, arrangement, want, duration, choice)
            for (name, chunk), second in product(zip(choice, chunks, strict=True), range(want, want + duration)):
                used[name, second] = [a + b for a, b in zip(used[name, second], chunk, strict=True)]


@pytest.mark.parametrize("spare", [False, True])
def test_maintenance_hours_away_leaves_a_running_reservation_alone_until_then(spare):
    site = Pipeline(nodes=THREE[: 1 + spare])
    site.advance(60)
    site.reserve(("ncpus=4", 36000), arrival=0)
    job = site.qsub("-q", "R1", "-l", "walltime=600", user="root")
    site.reserve(("", 600), arrival=32400, maintenance=["a"])
    site.advance(1)
    parts = [(booking.end - booking.start, *booking.nodes) for booking in site.reservation("R1").bookings]
    assert parts == [(32400, "a"), (3600, "b")][: 1 + spare] and site.job(job).state == "R"


def test_a_running_reservation_that_loses_an_idle_node_keeps_the_rest_and_its_jobs():
    site = Pipeline(nodes=THREE)
    site.reserve(("select=3:ncpus=4", 9000), arrival=0)
    jobs = [site.qsub("-q", "R1", "-l", "ncpus=4", user="root") for _ in range(2)]
    lose(site, "c")
    assert [site.job(job).state for job in jobs] == ["R", "R"] and nodes_of(site, "R1") == "ab"
    assert "was cut down, as node c is down" in site.reservation("R1").history[-1].text


def test_extending_a_running_reservation_keeps_its_jobs():
    site = Pipeline(nodes=THREE)
    blocker = site.qsub("-l", "host=a,ncpus=2,walltime=50")
    site.reserve(("select=4", 100), arrival=0)
    jobs = [site.qsub("-q", "R1", user="root") for _ in range(4)]
    site.advance(10)
    site.end(blocker)
    assert site.reserve(("select=4", 500), arrival=-10, id="R1").bookings[0].end == site.now + 490
    assert [site.job(job).state for job in jobs] == ["R"] * 4


def test_a_job_that_its_reservation_left_behind_still_holds_its_node():
    site = Pipeline(nodes=THREE[:2])
    site.advance(60)
    site.reserve(("ncpus=4", 9000), arrival=0)
    site.qsub("-q", "R1", "-l", "ncpus=4,walltime=500", user="root")
    for offline in (True, False):
        site.round([events.MarkNodes(site.origin("root"), ["a"], offline)])
        site.watch()
    assert site.reserve(("ncpus=4", 10), arrival=100).earliest == site.now + 500


def test_a_node_that_shrinks_under_a_job_loses_its_reservation_to_another():
    site = Pipeline(nodes=["a:ncpus=8", "b:ncpus=4"])
    site.qsub("-l", "ncpus=4,walltime=1000")
    site.reserve(("ncpus=4", 10), arrival=100)
    site.join("a:ncpus=6")
    site.advance(31)
    assert nodes_of(site, "R1") == "b"


def test_what_can_move_does_so_at_once_while_the_rest_waits_for_the_node():
    site = Pipeline(nodes=THREE[:2])
    site.advance(60)
    site.reserve(("ncpus=4", 10), arrival=100), site.reserve(("select=2:ncpus=4", 10), arrival=9000)
    site.advance(16, silent=["a"])
    assert (nodes_of(site, "R1"), site.reservation("R2").state) == ("b", "degraded")


def test_maintenance_of_all_takes_in_nodes_that_join_or_grow():
    site = Pipeline(nodes=FOUR)
    site.reserve(("", 100), arrival=0, maintenance=[])
    site.qsub()
    site.join("n1:ncpus=8"), site.join("n2:ncpus=8")
    assert site.running == []


def test_a_window_too_short_for_its_waves_says_so_and_too_many_waves_are_refused():
    site = Pipeline(nodes=THREE[:2])
    stage = {"resources": {"ncpus": 4}, "duration": 600, "count": 4}
    assert f"needs a deadline of {clock(site.now + 1300)}" in site.reserve(stages=[stage], arrival=100).cause
    with pytest.raises(Refused, match="the limit is"):
        site.reserve(stages=[stage | {"count": 160_000}])


def test_a_window_is_searched_past_the_average_and_past_an_unlucky_order_of_stages():
    site = Pipeline(OPEN + "average = 25\nwindow = 100", FOUR)
    assert [site.reserve(("ncpus=4", 25)).bookings[0].start - site.now for _ in range(2)] == [0, 101]
    assert Pipeline(nodes=["a:ncpus=8", "b:ncpus=2"]).reserve(("ncpus=2", 9), ("ncpus=8", 9), arrival=5).granted
