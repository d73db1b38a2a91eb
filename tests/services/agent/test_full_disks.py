"""A node that can start no job turns them away, says why, and comes back by itself."""

from contextlib import suppress

import pytest

from tests.cluster import until
from tests.services.agent.keepers import WAITS

# While the file `broken` is there.
NO_FORK = """
import errno, os
from batchbus_agent.keeper import spawning
def failing(real):
    def call(*arguments, **options):
        if os.path.exists({broken!r}):
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return real(*arguments, **options)
    return call
{target} = failing({target})
"""


def fill(folder):
    with suppress(OSError), open(folder / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return folder / "filler"


def turned_away(keeper):
    """Enough jobs to fill what is left of a block, of which the last must be."""
    jobs = keeper.launch(*[keeper.job("echo $PBS_JOBID >> marks") for _ in range(20)])
    outcomes = [keeper.result(job) for job in jobs]
    assert {(outcome.cause, outcome.fault) for outcome in outcomes} == {("turned_away", "")}
    assert "marks" not in keeper.files()
    # No result is ahead of the reason, or the job would be sent straight back.
    assert all(report.health for report in keeper.reports if set(dict(report.results)) & {j.attempt for j in jobs})
    return keeper.heartbeat().health


def comes_back(keeper):
    until(lambda: keeper.hear() and keeper.reports[-1].health == "")
    assert keeper.run().exit_status == 0


@pytest.mark.parametrize("place", ["spool", "tmp"])
def test_a_full_disk_costs_no_job_and_no_result(unstarted, mount, place):
    folder = getattr(unstarted, place)
    mount("-t", "tmpfs", "-o", "size=1m", "none", folder)
    keeper = unstarted.start()
    ending, lasting = keeper.launch(keeper.job(WAITS), keeper.job(WAITS))
    keeper.running(ending), keeper.running(lasting)
    filler = fill(keeper.seen(folder))
    health = turned_away(keeper)
    assert "No space left" in health and str(folder) in health
    keeper.release(ending)
    assert keeper.result(ending).exit_status == 5
    filler.unlink()
    comes_back(keeper)
    keeper.release(lasting)
    keeper.result(lasting)
    before = keeper.incarnation
    keeper.kill()
    results = dict(keeper.start().heartbeat().results)
    assert [results[job.attempt].exit_status for job in (ending, lasting)] == [5, 5] and keeper.incarnation == before


@pytest.mark.parametrize("place", ["spool", "tmp"])
def test_a_folder_that_has_become_read_only_is_the_nodes_trouble(unstarted, mount, place):
    keeper, folder = unstarted.start(), getattr(unstarted, place)
    mount("--bind", "-o", "ro", folder, folder)
    assert "Read-only" in turned_away(keeper)
    mount("-o", "remount,bind,rw", folder)
    comes_back(keeper)


def test_a_launch_that_was_turned_away_unnoted_is_not_run_by_the_next_keeper(unstarted, mount):
    mount("-t", "tmpfs", "-o", "size=1m", "none", unstarted.spool)
    keeper = unstarted.start()
    keeper.run()
    filler = fill(keeper.seen(keeper.spool))
    until(lambda: keeper.run().cause == "turned_away" and "journal" in keeper.heartbeat().health)
    late = keeper.send(keeper.orders(job := keeper.job("touch ran")))
    assert keeper.result(job).cause == "turned_away"
    keeper.kill()
    assert "No space left" in keeper.start().heartbeat().health
    keeper.kill()
    filler.unlink()
    keeper.start().send(late)
    assert keeper.run().exit_status == 0
    assert job.attempt not in keeper.holding() and keeper.files() == {}


@pytest.mark.parametrize("target", ["os.fork", "spawning._run"], ids=["of a worker", "of a job"])
def test_a_failing_fork_is_the_nodes_trouble(unstarted, target):
    broken = unstarted.work / "broken"
    keeper = unstarted.start(NO_FORK.format(broken=str(broken), target=target))
    broken.touch()
    job = keeper.launch(keeper.job("touch marks"))
    until(lambda: "cannot start a process" in (keeper.heartbeat().health or ""))
    assert "cannot start a process" in turned_away(keeper)
    assert keeper.result(job).cause == "turned_away"
    broken.unlink()
    comes_back(keeper)
    until(lambda: not list(keeper.tmp.iterdir()))
