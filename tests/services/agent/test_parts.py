"""A job's part on each of its nodes."""

import signal

from batchbus.model.life_cycle import Phase
from tests.cluster import alive, until
from tests.services.agent.keepers import WAITS

FIRST, SECOND = ("n1", "n2"), ("n2", "n1")


def test_a_plain_job_costs_one_order_and_one_result(keeper):
    keeper.run()
    keeper.reports.clear()
    keeper.run("sleep 0.3")
    assert [(len(report.results), report.holding, report.declared) for report in keeper.reports] == [(1, [], None)]


def test_the_script_starts_when_all_parts_are_ready_and_its_walltime_counts_from_then(keeper):
    job = keeper.launch(keeper.job("touch ran", nodes=FIRST, terms={"wait": True, "walltime": 1}))
    assert keeper.announced(job, Phase.RUNNING).session == 0
    until(lambda: keeper.holding()[job.attempt].idle > 1.2)
    assert keeper.files() == {}
    keeper.change(job, wait=False)
    assert keeper.result(job).exit_status == 0 and keeper.files() == {"ran": ""}


def test_another_part_has_its_prologue_and_epilogue_and_waits_for_its_stop(keeper):
    keeper.gpus = 2
    keeper.site_script("prologue", 'echo "before $CUDA_VISIBLE_DEVICES" >> scripts')
    keeper.site_script("epilogue", "echo after >> scripts")
    needs, terms = {"ncpus": 3, "ngpus": 1}, {"walltime": 0}
    job = keeper.launch(keeper.job("touch ran", nodes=SECOND, needs=needs, terms=terms, stdout="out"))
    status = keeper.announced(job, Phase.RUNNING)
    assert (status.cpus, status.gpus, len(list(keeper.tmp.iterdir()))) == ((0, 1, 2), (0,), 1)
    keeper.change(job, signals=(signal.SIGKILL,))
    until(lambda: keeper.holding()[job.attempt].idle > 0.5)
    keeper.kill()
    assert keeper.start().holding()[job.attempt].cpus == (0, 1, 2)
    keeper.change(job, stop=True)
    assert keeper.result(job).cause == "stopped"
    assert keeper.files() == {"scripts": "before 0\nafter\n"}
    until(lambda: not list(keeper.tmp.iterdir()))


def test_a_launch_waits_until_its_cpus_and_gpus_are_really_free(keeper):
    keeper.cpus, keeper.gpus = 3, 2
    holder = keeper.launch(keeper.job(WAITS, needs={"ncpus": 2, "ngpus": 1}))
    keeper.running(holder)
    wide = keeper.job("touch wide", needs={"ncpus": 2})
    both = keeper.job("echo $CUDA_VISIBLE_DEVICES > both", needs={"ngpus": 2})
    keeper.launch(wide, both)
    assert keeper.run("echo $CUDA_VISIBLE_DEVICES > small", needs={"ncpus": 1, "ngpus": 1}).exit_status == 0
    assert [keeper.holding()[job.attempt].phase for job in (wide, both)] == [Phase.SETUP] * 2
    assert keeper.files() == {"small": "1\n"}
    keeper.release(holder)
    assert [keeper.result(job).exit_status for job in (wide, both)] == [0, 0] and keeper.files()["both"] == "0,1\n"
    assert keeper.run(needs={"ncpus": 4}).cause == "turned_away"


def test_the_end_of_the_script_is_told_before_the_epilogue_is_over(keeper):
    keeper.site_script("epilogue", f"{WAITS.removesuffix('exit 5')} echo after")
    job = keeper.launch(keeper.job("echo job; exit 3", stdout="out"))
    assert keeper.announced(job, Phase.CLEANUP).ending.exit_status == 3
    assert not keeper.heartbeat().results and keeper.files() == {"out.running": "job\n"}
    keeper.release(job)
    assert keeper.result(job).exit_status == 3 and keeper.files() == {"out": "job\nafter\n"}


def test_a_kill_cuts_a_grace_short(unstarted):
    keeper = unstarted.start("from batchbus.model import job; job.GRACE_SECONDS = 1000")
    job = keeper.launch(keeper.job(f"trap 'touch warned' TERM; {WAITS}"))
    process = keeper.running(job)
    keeper.change(job, stop=True)
    until((keeper.work / "warned").exists)
    assert keeper.holding()[job.attempt].phase is Phase.STOPPING and alive(process)
    keeper.change(job, stop=True, kill=True)
    assert keeper.result(job).cause == "stopped" and not alive(process)


def test_a_limit_is_named(keeper):
    jobs = {
        "walltime": keeper.job(WAITS, terms={"walltime": 0}),
        "mem": keeper.job(WAITS, terms={"mem": 1024}),
        "pmem": keeper.job(WAITS, terms={"pmem": 1024}),
        "cput": keeper.job("while :; do :; done", terms={"cput": 1}),
    }
    keeper.launch(*jobs.values())
    assert [keeper.result(job).resource for job in jobs.values()] == list(jobs)
