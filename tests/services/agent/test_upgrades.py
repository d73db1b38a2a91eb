"""A keeper is upgraded under its running jobs, and that of release 0.1.0 is seen out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from batchbus.model.life_cycle import Phase
from batchbus_agent import ipc
from tests.cluster import alive, until
from tests.released import install_release, why_not
from tests.services.agent.keepers import WAITS, on_boot

SAMPLE = Path(__file__).with_name("journal-0.1.0")


def greet(keeper, python=sys.executable, code="newer"):
    environment = dict(os.environb) | {b"BATCHBUS_TMPDIR": bytes(keeper.tmp)}
    keeper.send_bytes(ipc.HELLO + msgspec.msgpack.encode(ipc.Hello(code, os.fsencode(python), environment)))


def new_python(keeper, first):
    """A new version, which runs that Python before it starts."""
    path = keeper.work.parent / "python"
    start = "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    path.write_text(f"#!{sys.executable}\nimport os, sys\nos.chdir({str(keeper.work)!r})\n{first}\n{start}\n")
    path.chmod(0o755)
    return path


def logged(keeper, event):
    return [line for line in keeper.log() if line["event"].startswith(event)]


def test_jobs_keep_their_statuses_through_an_upgrade_even_if_they_end_during_it(keeper):
    during, after, limited = jobs = [keeper.job(f"echo said; {WAITS}", stdout=name) for name in "abc"]
    waiting = keeper.job("exit 7", nodes=("n1", "n2"), terms={"wait": True})
    keeper.launch(waiting, *jobs)
    processes = [keeper.running(job) for job in jobs]
    before = keeper.holding()
    pause = keeper.work.parent / "pause"
    os.mkfifo(pause)
    greet(keeper, new_python(keeper, f"if '--check' not in sys.argv: open({str(pause)!r}).read()"))
    until(lambda: keeper.hear() is None)
    keeper.release(during)
    until(lambda: not alive(processes[0]))
    pause.write_text("\n")
    keeper.connect()
    assert [line["pid"] for line in logged(keeper, "upgraded")] == [keeper.process.pid]
    assert keeper.result(during).exit_status == 5
    assert keeper.holding()[after.attempt].cpus == before[after.attempt].cpus
    keeper.release(after)
    keeper.change(limited, walltime=0)
    keeper.change(waiting, wait=False)
    assert [keeper.result(job).exit_status for job in (after, limited, waiting)] == [5, -29, 7]
    assert keeper.files() == dict.fromkeys("abc", "said\n")
    with pytest.raises(subprocess.CalledProcessError):
        keeper.start()


def test_an_upgrade_under_load_runs_each_job_once(keeper):
    jobs = [keeper.job(f"echo $PBS_JOBID >> marks; sleep 0.0{n % 9}; exit {n % 7}") for n in range(300)]
    keeper.launch(*jobs[:30])
    greet(keeper)
    for job in jobs[30:]:
        # Launches are sent again, as by the negotiator, if they were lost with the connection.
        try:
            keeper.launch(job)
            assert keeper.hear() is not None
        except (AssertionError, BrokenPipeError):
            break
    until(lambda: logged(keeper, "upgraded"))
    keeper.connect()
    keeper.launch(*jobs)
    assert [keeper.result(job).exit_status for job in jobs] == [n % 7 for n in range(300)]
    assert sorted(keeper.files()["marks"].split()) == sorted(job.id for job in jobs)


def test_a_new_version_that_fails_does_not_cost_the_jobs_their_keeper(keeper):
    keeper.running(job := keeper.launch(keeper.job(WAITS)))
    greet(keeper, new_python(keeper, "sys.exit('no module named msgspec')"))
    assert until(lambda: logged(keeper, "not upgraded"))[0]["error"] == "no module named msgspec"
    keeper.release(job)
    assert (keeper.result(job).exit_status, keeper.run().exit_status) == (5, 0)


def test_an_agent_of_the_same_code_changes_nothing(keeper):
    greet(keeper, new_python(keeper, "open('tried', 'w')"), ipc.code_digest())
    assert keeper.run("sleep 0.5").exit_status == 0 and keeper.files() == {}


@pytest.mark.parametrize("rebooted", [False, True])
def test_a_journal_of_the_release_opens_whole(unstarted, rebooted):
    """Job 1 was forgotten, 2 exited, 3 passed its walltime, 4 was lost, 5 was in its epilogue and 6 was running."""
    shutil.copy(SAMPLE, unstarted.spool / "journal")
    head = msgspec.json.decode(SAMPLE.read_text().partition("\n")[0])
    keeper = unstarted.start(on_boot("another" if rebooted else head["boot"]))
    until(lambda: not keeper.holding())
    heartbeat = keeper.heartbeat()
    expected = {2: ("exit", 3, ""), 3: ("walltime", -29, "walltime"), 4: ("unknown", None, ""), 5: ("exit", 0, "")}
    if not rebooted:
        expected[6] = ("unknown", None, "")
    assert {attempt.job: (o.cause, o.exit_status, o.resource) for attempt, o in heartbeat.results} == expected
    assert (heartbeat.incarnation.split()[0], heartbeat.store) == (head["journal"], head["store"])
    assert heartbeat.seen.position > 0


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if reason := why_not():
        pytest.skip(reason)
    environment = install_release(tmp_path_factory.mktemp("release"))
    return {"module": "batchbus_agent.keeper", "address": "keeper.sock"} | environment


def test_jobs_that_the_release_left_running_end_with_their_own_status_while_the_node_takes_new_ones(unstarted, release):
    keeper = unstarted.start(**release)
    keeper.cpus, keeper.gpus = 4, 2
    ending, deleted = keeper.job(f"echo said; {WAITS}", needs={"ncpus": 2, "ngpus": 1}, stdout="out"), keeper.job(WAITS)
    keeper.launch(ending, deleted)
    keeper.running(ending), keeper.running(deleted)
    old, incarnation = keeper.process, keeper.incarnation
    keeper.hang_up()
    assert keeper.start().incarnation == incarnation
    wide, other = keeper.job(needs={"ncpus": 3}), keeper.job("touch ran", nodes=("n2", "n1"), needs={"ngpus": 1})
    keeper.launch(ending, wide, other)
    assert keeper.announced(other, Phase.RUNNING).gpus == (1,) and keeper.run().exit_status == 0
    keeper.change(deleted, other, stop=True)
    assert keeper.result(deleted).cause == "stopped" and keeper.holding()[wide.attempt].phase is Phase.SETUP
    # Nor does it matter if the new keeper is replaced meanwhile.
    keeper.send(keeper.orders(forget=[deleted.attempt]))
    keeper.result(other)
    until(lambda: deleted.attempt not in dict(keeper.heartbeat().results))
    keeper.kill()
    keeper.start().launch(wide)
    keeper.release(ending)
    assert [keeper.result(job).exit_status for job in (ending, wide)] == [5, 0] and keeper.files() == {"out": "said\n"}
    until(lambda: not alive(old) and not (keeper.spool / "journal.next").exists())
    keeper.kill()
    results = dict(keeper.start().heartbeat().results)
    assert keeper.incarnation == incarnation and ending.attempt in results and deleted.attempt not in results


def test_the_jobs_of_the_releases_keeper_are_taken_over_if_it_is_killed(unstarted, release):
    keeper = unstarted.start(**release)
    ending, deleted = keeper.launch(keeper.job(WAITS), keeper.job(WAITS))
    keeper.running(ending), keeper.running(deleted)
    old = keeper.process
    keeper.start()
    old.kill()
    keeper.change(deleted, stop=True)
    assert keeper.result(deleted).cause == "stopped" and ending.attempt in keeper.holding()
    keeper.release(ending)
    assert keeper.result(ending).cause == "unknown"


def test_a_job_of_the_release_is_found_by_its_id_if_the_spool_is_lost(unstarted, release):
    keeper = unstarted.start(**release)
    process = keeper.running(job := keeper.launch(keeper.job(WAITS)))
    keeper.kill()
    (keeper.spool / "journal").unlink()
    keeper.start().launch(job.but(adopt=True))
    until(lambda: keeper.holding()[job.attempt].session == process.pid)
    keeper.change(job, stop=True)
    assert keeper.result(job).cause == "stopped" and not alive(process)
