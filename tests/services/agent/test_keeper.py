"""The keeper's core, with real processes."""

import functools
import multiprocessing

import pytest
from msgspec.structs import replace

from batchbus import JobRequest
from batchbus.messages.node_protocol import Orders
from batchbus_agent.keeper.attempts import Attempts
from batchbus_agent.keeper.journal import Journal
from batchbus_agent.settings import AgentSettings
from tests.cluster import ME, until
from tests.pipeline import Pipeline


@pytest.fixture
def marks(tmp_path):
    (tmp_path / "marks").touch()
    return tmp_path / "marks"


def in_a_process_of_its_own(test):
    """A keeper kills every child that no job owns, and pytest's children include the shared cluster."""

    @functools.wraps(test)
    def run(**fixtures):
        process = multiprocessing.get_context("fork").Process(target=test, kwargs=fixtures)
        process.start()
        process.join()
        assert process.exitcode == 0, "see the captured stderr"

    return run


def keeper(folder, boot="first"):
    journal = Journal(str(folder), boot)
    return Attempts(journal, str(folder), AgentSettings.read().tmpdir), journal.incarnation


def orders_for(incarnation, marks, user=ME):
    site = Pipeline()
    site.submit(
        [JobRequest(command=["sh", "-c", f"echo ran >> {marks}"], stdout="/dev/null", stderr="/dev/null")], user
    )
    return replace(site.orders[0][1], incarnation=incarnation)


def forgetting(orders, position):
    return Orders(orders.incarnation, position, "test", forget=[orders.launches[0].attempt], store=orders.store)


def results(attempts):
    until(lambda: attempts.reap() or not attempts.live)
    return [outcome for _, outcome in attempts.heartbeat().results]


@in_a_process_of_its_own
def test_a_repeated_order_runs_once_even_across_a_restart_and_after_its_result_is_forgotten(tmp_path, marks):
    attempts, incarnation = keeper(tmp_path)
    orders = orders_for(incarnation, marks)
    attempts.obey(orders)
    attempts.obey(orders)
    assert [outcome.exit_status for outcome in results(attempts)] == [0]
    attempts, _ = keeper(tmp_path)
    attempts.obey(orders)
    assert len(results(attempts)) == 1
    attempts.obey(forgetting(orders, orders.position + 1))
    attempts, _ = keeper(tmp_path)
    attempts.obey(orders)
    assert (results(attempts), marks.read_text()) == ([], "ran\n")


@in_a_process_of_its_own
def test_a_deposed_negotiator_cannot_make_the_next_keeper_forget_a_result(tmp_path, marks):
    attempts, incarnation = keeper(tmp_path)
    attempts.obey(orders := orders_for(incarnation, marks))
    results(attempts)
    attempts, _ = keeper(tmp_path)
    attempts.obey(forgetting(orders, orders.position - 1))
    attempts.obey(orders)
    assert (len(results(attempts)), marks.read_text()) == (1, "ran\n")


@in_a_process_of_its_own
def test_a_keeper_leaves_its_store_only_when_told_what_to_keep_and_then_ignores_the_old_one(tmp_path, marks):
    attempts, incarnation = keeper(tmp_path)
    attempts.obey(old := orders_for(incarnation, marks))
    attempts.obey(new := orders_for(incarnation, marks))
    assert (len(results(attempts)), attempts.heartbeat().store) == (1, old.store)
    attempts.obey(Orders(incarnation, 0, "test", store=new.store, keep=[]))
    attempts, moved = keeper(tmp_path)
    attempts.obey(old)
    attempts.obey(Orders(incarnation, 0, "test", store=old.store, keep=[]))
    assert (results(attempts), attempts.heartbeat().store) == ([], new.store)
    attempts.obey(replace(new, incarnation=moved, position=1))
    assert (len(results(attempts)), marks.read_text()) == (1, "ran\n" * 2)


@in_a_process_of_its_own
def test_a_reboot_keeps_results_and_voids_earlier_orders(tmp_path, marks):
    attempts, before = keeper(tmp_path)
    orders = orders_for(before, marks)
    attempts.obey(orders)
    results(attempts)
    with open(tmp_path / "journal", "ab") as journal:
        journal.write(b'\n{"type":"Record","attem')
    attempts, after = keeper(tmp_path, "second")
    launch = orders.launches[0]
    attempts.obey(replace(orders, launches=[replace(launch, attempt=replace(launch.attempt, job=2))]))
    attempts.obey(replace(orders, challenge="now"))
    assert attempts.news().answer == "now"
    assert after != before and len(results(attempts)) == 1 and marks.read_text() == "ran\n"


@in_a_process_of_its_own
def test_a_job_that_was_deleted_before_its_order_arrived_never_starts(tmp_path, marks):
    attempts, incarnation = keeper(tmp_path)
    orders = orders_for(incarnation, marks)
    launch = orders.launches[0]
    attempts.obey(replace(orders, launches=[replace(launch, terms=replace(launch.terms, version=1, stop=True))]))
    assert ([outcome.cause for outcome in results(attempts)], marks.read_text()) == (["stopped"], "")


@in_a_process_of_its_own
def test_the_job_of_a_user_whom_the_node_does_not_know_is_not_run(tmp_path, marks):
    attempts, incarnation = keeper(tmp_path)
    attempts.obey(orders_for(incarnation, marks, "somebody"))
    assert ([outcome.cause for outcome in results(attempts)], marks.read_text()) == (["not_started"], "")
