"""An attempt has a part on every node."""

import pytest

from batchbus import Refused, api
from batchbus.messages import events
from batchbus.messages.node_protocol import AttemptStatus, Report
from batchbus.model.job import Outcome
from batchbus.model.life_cycle import Phase
from batchbus_aggregator.accounting import usage
from batchbus_aggregator.watching import events_after
from batchbus_negotiator.dispatch import attempt_of
from tests.pipeline import Pipeline

NODES = ["n1:ncpus=2:mem=8gb", "n2:ncpus=2:mem=8gb", "n3:ncpus=2:mem=8gb"]
WIDE = ("-l", "select=3:ncpus=2")
QUOTA = '[[quotas]]\nname = "one"\nper = "user"\nrunning = { ncpus = %d }\n'


def told(site, node):
    """The last terms that the node was sent."""
    sent = [orders for name, orders in site.orders if name == node]
    return [
        terms for item in sent for terms in (*(launch.terms for launch in item.launches), *dict(item.terms).values())
    ][-1]


def move(site, node, job, phase, ending=None):
    status = AttemptStatus(attempt_of(job), job.run.version, phase=phase, ending=ending)
    site.round(reports=[(node, Report(site.incarnations[node], holding=[status]))])


def test_a_job_on_one_node_costs_one_event_to_start_and_one_to_end():
    site = Pipeline()
    site.end(site.qsub())
    assert [type(event) for _, event in site.log[-3:]] == [events.Submitted, events.Started, events.Ended]


def test_the_script_waits_until_every_part_is_ready_and_only_its_node_gets_it():
    site = Pipeline(nodes=NODES)
    site.slow = {"n3"}
    number = site.qsub("-l", "select=1:ncpus=2:mem=1gb+2:ncpus=2:mem=2gb")
    launches = {name: (o.launches[0].terms, o.bundle.entries[0].script) for name, o in site.orders if o.launches}
    assert {name: (terms.wait, terms.mem >> 30, script is not None) for name, (terms, script) in launches.items()} == {
        "n1": (True, 1, True),
        "n2": (True, 2, False),
        "n3": (True, 2, False),
    }
    view = site.job(number)
    assert (view.state, view.detail.phase) == ("R", "setup") and view.comment.endswith("is being set up on n3")
    move(site, "n3", site.state.jobs[number], Phase.RUNNING)
    assert (site.job(number).detail.phase, told(site, "n1").wait) == ("running", False)


def test_each_part_is_freed_when_its_own_node_says_so_and_their_usage_is_summed():
    site = Pipeline(QUOTA % 6, NODES)
    number, small = site.qsub(*WIDE), [site.qsub("-l", "ncpus=2") for _ in range(3)]
    job, site.slow = site.state.jobs[number], {"n2", "n3"}
    site.tell("n1", job, Outcome("exit", 3, cput=10, mem=100))
    assert (site.running, told(site, "n2").stop) == ([number, small[0]], True)
    assert (site.job(number).state, site.job(number).exit_status) == ("E", 3)
    site.fail_over()
    site.roll_call()
    site.tell("n3", job, Outcome("stopped", cput=5, mem=10))
    assert site.running == [number, *small[:2]]
    site.tell("n2", job, Outcome("stopped", cput=1, mem=1))
    view = site.job(number)
    assert (site.running, view.state, view.exit_status, view.cput, view.detail.mem) == (small, "F", 3, 16, 111)
    assert [(part.node, part.cput) for part in view.detail.parts] == [("n1", 10), ("n2", 1), ("n3", 5)]


def test_signals_go_to_the_first_node_only():
    site = Pipeline(nodes=NODES)
    site.control("signal", site.qsub(*WIDE), signal=10)
    assert (told(site, "n1").signals, told(site, "n2").signals) == ((10,), ())


def test_a_prologue_that_fails_on_a_second_node_sends_the_job_elsewhere_unstarted():
    site = Pipeline(nodes=NODES)
    site.slow = {"n2"}
    number = site.qsub("-r", "n", "-l", "select=2:ncpus=2")
    site.tell("n2", site.state.jobs[number], Outcome("turned_away", detail="the prologue failed", fault="it failed"))
    assert (sorted(site.where(number)), site.state.nodes["n2"].offline) == (["n1", "n3"], True)
    assert not site.state.jobs[number].rerun and site.job(number).detail.setback.cause == "prologue"


@pytest.mark.parametrize("returned", [Outcome("stopped"), Outcome("exit", 0)])
@pytest.mark.parametrize("how", ["reboot", "shutdown"])
def test_the_loss_of_a_second_node_is_never_a_success(how, returned):
    site = Pipeline(nodes=NODES)
    again, once = site.qsub("-l", "select=3,place=scatter"), site.qsub("-r", "n", "-l", "select=3,place=scatter")
    after = site.qsub("-W", f"depend=afterok:{once}")
    jobs = [site.state.jobs[again], site.state.jobs[once]]
    if how == "reboot":
        site.join(NODES[1], "journal boot2", holding=[])
    for job in jobs if how == "shutdown" else ():
        site.tell("n2", job, Outcome("interrupted"))
    assert [site.job(number).state for number in (again, once)] == ["R", "E"]
    assert site.job(once).exit_status == -14 and told(site, "n1").stop
    site.end_all(jobs, returned)
    assert (site.job(again).state, site.job(again).detail.attempts) == ("R", 2)
    assert (site.job(once).exit_status, site.job(once).detail.setback.node) == (-14, "n2")
    assert site.job(after).cause == "dependency"


def test_a_job_that_a_shutdown_interrupts_has_not_finished():
    site = Pipeline()
    again, once = site.qsub(), site.qsub("-r", "n")
    after = site.qsub("-W", f"depend=afterok:{again}")
    site.end_all(list(site.state.running.values()), Outcome("interrupted", 0))
    assert (site.job(again).detail.attempts, site.job(after).state) == (2, "H")
    assert (site.job(once).exit_status, site.job(once).detail.setback.cause) == (-4, "shutdown")


@pytest.mark.parametrize(("action", "status"), [("delete", 271), ("rerun", -11)])
def test_a_job_in_state_e_has_an_exit_status(action, status):
    site = Pipeline()
    site.control(action, number := site.qsub())
    view = site.job(number)
    assert (view.state, view.exit_status, view.detail.stopped_for) == ("E", status, action)


def test_a_job_in_its_epilogue_shows_its_own_status_and_keeps_it():
    site = Pipeline()
    job = site.state.jobs[number := site.qsub()]
    move(site, "n1", job, Phase.CLEANUP, Outcome("exit", 7))
    assert (site.job(number).state, site.job(number).exit_status) == ("E", 7)
    with pytest.raises(Refused, match="its script has ended"):
        site.control("rerun", number)
    site.control("delete", number)
    site.end(number, status=7)
    assert (site.job(number).cause, site.job(number).exit_status) == ("exit", 7)


@pytest.mark.parametrize("how", ["reboot", "silence"])
def test_a_job_whose_node_is_lost_in_its_epilogue_is_not_run_again(how):
    site = Pipeline()
    move(site, "n1", site.state.jobs[number := site.qsub()], Phase.CLEANUP, Outcome("exit", 0))
    if how == "reboot":
        site.join(NODES[0], "journal boot2", holding=[])
    for seconds in (20, 300) if how == "silence" else ():
        site.advance(seconds, silent=["n1"])
    assert (site.job(number).state, site.job(number).exit_status, site.job(number).detail.attempts) == ("F", 0, 1)


def test_deleting_by_force_frees_a_slot_only_when_the_processes_are_gone():
    site = Pipeline(QUOTA % 1)
    first, second = site.qsub(), site.qsub()
    site.control("delete", first)
    site.control("delete", first, force=True)
    assert (site.running, told(site, "n1").kill) == ([first], True)
    site.end(first, status=None, cause="stopped")
    assert (site.running, site.job(first).exit_status) == ([second], 271)


def test_deleting_by_force_ends_a_job_that_its_node_never_got():
    site = Pipeline()
    site.control("delete", number := site.qsub(), force=True)
    site.join(NODES[0], holding=[])
    assert site.job(number).cause == "deleted"


def test_a_watcher_sees_each_letter_once():
    site = Pipeline(nodes=NODES)
    site.end(site.qsub(*WIDE))
    assert [event.state for event in events_after(site.model, "alice", (0, 0)).events] == ["Q", "R", "E", "F"]


async def test_a_run_that_is_queued_again_keeps_its_cpu_time():
    site = Pipeline()
    job = site.state.jobs[number := site.qsub()]
    site.advance(10)
    site.control("rerun", number)
    site.end_all([job], Outcome("stopped", cput=3600))
    site.now += 10
    site.join(NODES[0], holding=[AttemptStatus(attempt_of(job), 0, cput=1800)])
    site.join(NODES[0], "journal boot2", holding=[])
    site.advance(10)
    assert (await usage(site.model, api.UsageQuery())).rows[0].cpu_hours_used == 1.5


@pytest.mark.parametrize("kind", ["afterany", "afternotok"])
def test_a_job_that_never_ran_meets_no_dependency(kind):
    site = Pipeline()
    first = site.qsub()
    middle = site.qsub("-W", f"depend=afterany:{first}")
    last = site.qsub("-W", f"depend={kind}:{middle}")
    site.control("delete", middle)
    assert (site.running, site.job(last).cause) == ([first], "dependency")


def test_output_is_delivered_for_a_job_that_ends_while_it_waits_again():
    site = Pipeline()
    number = site.qsub()
    site.control("hold", number)
    site.control("rerun", number)
    assert told(site, "n1").again
    site.end(number, status=None, cause="stopped")
    site.control("delete", number)
    assert [delivery.attempt.job for _, orders in site.orders for delivery in orders.deliveries] == [number]


def test_a_new_journal_on_the_same_boot_starts_nothing_again():
    site = Pipeline(nodes=NODES)
    number = site.qsub()
    site.advance(20, silent=["n1"])
    site.join(NODES[0], "another boot", holding=[])
    (launch,) = (launch for _, orders in site.orders for launch in orders.launches)
    assert (launch.adopt, launch.attempt.number, site.where(number)) == (True, 1, ["n1"])


def test_a_node_of_release_0_1_0_is_heard_but_gets_no_job():
    site = Pipeline(nodes=NODES[:2])
    number = site.qsub("-l", "select=2:ncpus=2")
    site.fail_over()
    site.slow = {"n1", "n2"}
    site.join(NODES[0], format=1)
    site.join(NODES[1], format=1, holding=[])
    waiting = site.qsub()
    assert "reads only format 1" in site.state.nodes["n1"].fault
    site.end(number, status=5)
    site.join(NODES[1], format=1, holding=[])
    assert (site.job(number).exit_status, site.job(waiting).state) == (5, "Q")
    assert not any(orders.launches for _, orders in site.orders)
