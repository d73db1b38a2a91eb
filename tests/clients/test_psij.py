"""PSI/J's executor for PBS Pro."""

import os

import pytest

from tests.cluster import ME

DELETED = 91
BOTH_WAYS_TO_CANCEL = ["cancel_running", "cancel_waiting"]


def test_a_job_on_two_nodes_completes_with_a_result(cluster, program):
    (ended,) = program("with_psij", "run", 'echo $((6 * 7)) $PBS_JOBID $(sort "$PSIJ_NODEFILE") > result')
    assert (ended["state"], ended["exit_code"]) == ("COMPLETED", 0)
    assert (cluster.work / "result").read_text().split() == ["42", ended["id"], "n1", "n1", "n2", "n2"]
    assert cluster.job(ended["id"])["Resource_List"]["mem"] == "2gb"


def test_jobs_watched_together_each_get_their_own_exit_code(program):
    ended = program("with_psij", "run", "exit 3", "true", "exit 7")
    assert [(job["state"], job["exit_code"]) for job in ended] == [("FAILED", 3), ("COMPLETED", 0), ("FAILED", 7)]


@pytest.mark.parametrize("cancel", BOTH_WAYS_TO_CANCEL)
def test_cancelling_deletes_the_job(cluster, program, cancel):
    assert cluster.job(program("with_psij", cancel)["id"])["substate"] == DELETED


def has_login_name():
    try:
        return os.getlogin() == ME
    except OSError:
        return False


@pytest.mark.skipif(not has_login_name(), reason="list() calls os.getlogin(), which needs a login")
def test_list_has_the_users_jobs(program):
    seen = program("with_psij", "list_jobs")
    assert seen["listed"][-2:] == seen["submitted"]


def test_the_parser_of_list_finds_the_users_jobs(program):
    seen = program("with_psij", "parse_list", ME)
    assert seen["listed"][-2:] == seen["submitted"]
