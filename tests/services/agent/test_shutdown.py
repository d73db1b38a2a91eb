"""A job that a shutdown interrupts has not finished."""

import os
import subprocess

import pytest

from tests.cluster import alive, until
from tests.services.agent.keepers import WAITS, on_boot

TRAPS = f"trap 'exit 0' TERM; {WAITS}"
# Tests on a busy machine cannot keep two signals within a second.
PATIENT = "from batchbus_agent.keeper.core import shutdown; shutdown.MOMENT_SECONDS = 6"


@pytest.mark.parametrize("line", [WAITS, TRAPS], ids=["killed", "trap exits 0"])
@pytest.mark.parametrize("keeper_first", [True, False], ids=["keeper first", "job first"])
def test_sigterm_to_the_keeper_and_a_job_interrupts_it(unstarted, line, keeper_first):
    keeper = unstarted.start(PATIENT)
    job = keeper.launch(keeper.job(f"echo said; {line}", stdout="out"))
    process = keeper.running(job)
    if keeper_first:
        keeper.process.terminate()
        keeper.heartbeat()
        process.terminate()
    else:
        process.terminate()
        until(lambda: not process.is_running())
        keeper.heartbeat()
        keeper.process.terminate()
    outcome = keeper.result(job)
    assert (outcome.cause, outcome.exit_status, keeper.files()) == ("interrupted", None, {"out.running": "said\n"})
    until(lambda: not alive(keeper.process))
    assert keeper.start(on_boot("second")).heartbeat().results == [(job.attempt, outcome)]


def test_a_node_that_is_shutting_down_takes_no_job_and_waits_for_slow_traps(unstarted):
    keeper = unstarted.start(PATIENT)
    quick, other = keeper.job(WAITS, stdout="out", rerunnable=False), keeper.job(nodes=("n2", "n1"))
    slow = keeper.job(f"trap 'until [ -e saved ]; do sleep 0.02; done; exit 0' TERM; {WAITS}")
    keeper.launch(other, quick, slow)
    for process in (keeper.process, keeper.running(quick), keeper.running(slow))[::-1]:
        process.terminate()
    assert [keeper.result(job).cause for job in (quick, other)] == ["interrupted"] * 2 and "out" in keeper.files()
    assert (keeper.run().cause, keeper.heartbeat().health) == ("turned_away", "the node is shutting down")
    (keeper.work / "saved").touch()
    assert keeper.result(slow).cause == "interrupted"


def test_a_job_that_gets_sigterm_from_anyone_else_keeps_its_own_result(keeper):
    jobs = keeper.launch(keeper.job(WAITS), keeper.job(TRAPS))
    for job in jobs:
        keeper.running(job).terminate()
    assert [keeper.result(job).exit_status for job in jobs] == [143, 0] and keeper.heartbeat().health == ""


def test_sigterm_to_the_keeper_alone_makes_it_exit_once_its_jobs_have_finished(keeper):
    first, last = keeper.launch(keeper.job(WAITS), keeper.job(WAITS))
    keeper.running(first), keeper.running(last)
    keeper.process.terminate()
    keeper.release(first)
    assert (keeper.result(first).exit_status, keeper.run().exit_status) == (5, 0)
    keeper.release(last)
    assert keeper.result(last).exit_status == 5
    until(lambda: not alive(keeper.process))


def test_a_prologue_that_a_shutdown_kills_takes_no_node_offline(unstarted):
    keeper = unstarted.start(PATIENT)
    keeper.site_script("prologue", WAITS)
    job, path = keeper.launch(keeper.job()), keeper.work / "1.test.pid"
    pid = int(until(lambda: path.exists() and path.read_text()))
    keeper.process.terminate()
    os.kill(pid, 15)
    assert (keeper.result(job).cause, keeper.result(job).fault) == ("turned_away", "")


def test_sigterm_to_every_process_of_a_container(unstarted):
    isolate = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("only root can have a namespace of processes")
    # Only the namespace's own first process sends the signal.
    init = [*isolate, "sh", "-c", "echo; read line; [ $$ = 1 ] && kill -TERM -1; read line"]
    with subprocess.Popen(init, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as container:
        container.stdout.readline()
        inside = f"/proc/{container.pid}/ns"
        unstarted.enter = ["nsenter", f"--pid={inside}/pid_for_children", f"--mount={inside}/mnt"]
        keeper = unstarted.start()
        jobs = keeper.launch(keeper.job(WAITS), keeper.job(TRAPS), keeper.job("echo > 3.test.pid; sleep 100; true"))
        until(lambda: len(list(keeper.work.glob("*.pid"))) == 3)
        container.stdin.write(b"\n")
        assert [keeper.result(job).cause for job in jobs] == ["interrupted"] * 3
