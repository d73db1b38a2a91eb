"""A node whose spool is removed runs no job beside itself."""

import shutil
import subprocess

import pytest

from batchbus.model.life_cycle import Phase
from batchbus_agent import ipc
from tests.cluster import alive, until
from tests.services.agent.keepers import WAITS

MARKS = f"echo ran; {WAITS}"


def lose_keeper_and_spool(keeper):
    keeper.kill()
    shutil.rmtree(keeper.spool)
    keeper.spool.mkdir()
    keeper.start()


def test_a_living_keeper_writes_its_spool_again(keeper):
    done, job = keeper.launch(keeper.job(), keeper.job(WAITS))
    keeper.result(done), keeper.running(job)
    before = keeper.incarnation
    keeper.spool.rename(keeper.spool.with_name("removed"))
    until((keeper.spool / ipc.SOCKET).exists)
    with pytest.raises(subprocess.CalledProcessError):
        keeper.start()
    keeper.connect()
    assert keeper.run(script=b"exit 3", shell="/bin/sh").exit_status == 3
    keeper.kill()
    heartbeat = keeper.start().heartbeat()
    assert (heartbeat.incarnation, [status.attempt for status in heartbeat.holding]) == (before, [job.attempt])
    assert done.attempt in dict(heartbeat.results)


def test_a_keeper_that_finds_another_in_its_place_leaves_the_spool_alone(keeper):
    keeper.running(job := keeper.launch(keeper.job(WAITS)))
    first = keeper.process
    first.suspend()
    shutil.rmtree(keeper.spool)
    keeper.spool.mkdir()
    second = keeper.start().incarnation
    first.resume()
    keeper.release(job)
    until(lambda: not alive(first))
    keeper.kill()
    assert keeper.start().incarnation == second


def test_what_a_lost_journal_had_is_watched_to_its_end_and_never_spawned(keeper):
    ending, deleted, late = (keeper.job(MARKS, stdout=name) for name in ("ending", "deleted", "late"))
    bare = keeper.job(f"echo ran; exec env -i PBS_JOBID=other /bin/sh -c '{WAITS.replace('$PBS_JOBID', '4.test')}'")
    jobs = keeper.launch(ending, deleted, late, bare)
    processes = [keeper.running(job) for job in jobs]
    gone, other = keeper.job("touch ran"), keeper.job(nodes=("n2", "n1"))
    lose_keeper_and_spool(keeper)
    keeper.launch(*[job.but(adopt=True) for job in (*jobs, gone, other)])
    assert keeper.result(gone).cause == "unknown"
    until(lambda: {status.phase for status in keeper.holding().values()} == {Phase.RUNNING})
    assert len(keeper.holding()) == 5 and all(map(alive, processes))
    keeper.release(ending)
    keeper.change(deleted, bare, other, stop=True)
    keeper.change(late, walltime=0)
    assert [keeper.result(job).cause for job in (*jobs, other)] == ["unknown", "stopped", "walltime", *["stopped"] * 2]
    assert keeper.files() == dict.fromkeys(["ending", "deleted", "late"], "ran\n") and not any(map(alive, processes))
    until(lambda: [path.name.split(".")[1] for path in keeper.tmp.iterdir()] == ["4"])
