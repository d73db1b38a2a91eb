"""What hangs costs the jobs that need it, for a bounded time, and no others."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster import alive, until
from tests.services.agent.keepers import WAITS, limits

FOREVER = 1000
# A call about anything named `slow` waits while the file `hangs` is there, and then goes on as if nothing had happened.
STAND_IN = """
import os, pwd, time
from batchbus_agent.keeper import spawning
def slow(real):
    def call(*arguments, **options):
        if "slow" in str(arguments) and os.path.exists({hangs!r}):
            open({hangs!r}, "a").write(f"{{os.getpid()}}\\n")
            while os.path.exists({hangs!r}):
                time.sleep(0.02)
        return real(*arguments, **options)
    return call
{target} = slow({target})
"""


def start_with_stand_in(keeper, target, **seconds):
    hangs = keeper.work.parent / "hangs"
    keeper.start(STAND_IN.format(hangs=str(hangs), target=target) + limits(**seconds))
    hangs.touch()
    return hangs


@pytest.fixture
def hang(unstarted, mount):
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("there is no FUSE")

    @contextmanager
    def hung(folder, *options):
        folder.mkdir(exist_ok=True)
        command = [*unstarted.enter, sys.executable, Path(__file__).with_name("hung_folder.py"), folder, *options]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"mounted\n"
            try:
                yield server.stdout
            finally:
                server.communicate()

    return hung


@pytest.mark.parametrize("options", [(), ("unkillable",)], ids=["killable", "unkillable"])
def test_jobs_beside_those_that_hang_start_and_end_and_those_are_freed_by_walltime_or_qdel(unstarted, hang, options):
    keeper, folder = unstarted.start(limits(START_SECONDS=FOREVER, CLEANUP_SECONDS=FOREVER)), unstarted.work / "hung"
    keeper.cpus = 64
    with hang(folder, *options):
        before, limited = keeper.job("sleep 0.1; exit 3"), keeper.job(WAITS, terms={"walltime": 1})
        deleted = [keeper.job(stdout=f"{folder}/out"), keeper.job(command=(f"{folder}/program",))]
        timed = [keeper.job(directory=str(folder), terms={"walltime": 2}) for _ in range(10)]
        behind = keeper.job("exit 4")
        keeper.launch(before, limited, *deleted, *timed, behind)
        assert [keeper.result(job).exit_status for job in (before, behind, limited)] == [3, 4, -29]
        assert {keeper.result(job).cause for job in timed} == {"walltime"}
        assert keeper.holding().keys() == {job.attempt for job in deleted}
        keeper.change(*deleted, stop=True)
        assert {keeper.result(job).cause for job in deleted} == {"stopped"}
        assert keeper.run().exit_status == 0 and keeper.heartbeat().health == ""


def test_starts_hang_side_by_side_and_those_that_were_given_up_never_run(unstarted):
    keeper, hangs = unstarted, start_with_stand_in(unstarted, "os.path.isdir", START_SECONDS=5)
    jobs = keeper.launch(*[keeper.job("touch ran", stdout=f"slow{number}") for number in range(8)])
    until(lambda: len(set(hangs.read_text().split())) >= 8)
    assert not keeper.heartbeat().results
    for number, job in enumerate(jobs):
        outcome = keeper.result(job)
        assert outcome.cause == "start_failed" and f"{keeper.work}/slow{number}" in outcome.detail
    hangs.unlink()
    until(lambda: not keeper.process.children())
    assert "ran" not in keeper.files()


def test_a_start_that_is_only_late_runs_once(unstarted):
    keeper, hangs = unstarted, start_with_stand_in(unstarted, "os.path.isdir")
    slow, behind = keeper.launch(keeper.job("echo ran", stdout="slow"), keeper.job("echo ran", stdout="behind"))
    keeper.result(behind)
    hangs.unlink()
    assert keeper.result(slow).exit_status == 0 and keeper.files() == {"slow": "ran\n", "behind": "ran\n"}


def test_a_start_that_hangs_in_its_spawn_may_have_run_so_its_result_is_unknown(unstarted):
    start_with_stand_in(unstarted, "spawning._run", START_SECONDS=1)
    assert unstarted.run("slow").cause == "unknown"


def test_a_look_up_that_hangs_costs_only_that_users_job(unstarted):
    start_with_stand_in(unstarted, "pwd.getpwnam", START_SECONDS=2)
    slow, other = unstarted.launch(unstarted.job(user="slow"), unstarted.job())
    assert unstarted.result(other).exit_status == 0
    assert unstarted.result(slow).cause == "start_failed" and "user slow" in unstarted.result(slow).detail


def test_a_hung_tmpdir_is_the_nodes_trouble_until_it_answers(unstarted, hang):
    keeper = unstarted.start(limits(START_SECONDS=1))
    with hang(keeper.tmp):
        assert keeper.run().cause == "turned_away" and str(keeper.tmp) in keeper.heartbeat().health
    until(lambda: keeper.heartbeat().health == "")
    assert keeper.run().exit_status == 0


def test_a_mount_whose_server_has_gone_is_told_from_a_missing_folder(unstarted, hang):
    keeper, folder = unstarted.start(), unstarted.work / "dead"
    missing = keeper.run(directory=str(folder))
    with hang(folder, "dead"):
        dead = keeper.run(directory=str(folder))
    assert [(result.cause, result.passing) for result in (missing, dead)] == [
        ("start_failed", False),
        ("start_failed", True),
    ]


def test_a_clean_up_that_hangs_is_not_waited_for_and_is_finished_when_the_folder_answers(unstarted):
    keeper, hangs = unstarted, start_with_stand_in(unstarted, "os.rename", CLEANUP_SECONDS=1)
    assert keeper.run("echo said", stdout="slow").exit_status == 0 and keeper.files() == {"slow.running": "said\n"}
    hangs.unlink()
    until((keeper.work / "slow").exists)


def test_a_process_that_cannot_be_killed_ends_its_job_and_keeps_the_node_out_until_it_is_gone(unstarted, hang):
    keeper = unstarted.start(limits(UNKILLABLE_SECONDS=1))
    with hang(keeper.work / "hung", "unkillable") as requests:
        job = keeper.launch(keeper.job(f"{WAITS.removesuffix('exit 5')} [ -e hung/file ]"))
        process = keeper.running(job)
        keeper.release(job)
        requests.readline()
        keeper.change(job, stop=True, kill=True)
        assert keeper.result(job).cause == "stopped" and alive(process)
        assert keeper.heartbeat().health == f"a process of job {job.id} cannot be killed"
        assert keeper.run().cause == "turned_away"
    until(lambda: keeper.heartbeat().health == "")
    assert not alive(process)
