"""An output file has its name once its job has ended."""

import os

import pytest

from batchbus.messages.node_protocol import Delivery
from batchbus.model.job import ArraySpec
from tests.cluster import until
from tests.services.agent.keepers import WAITS, on_boot

SAYS = f"echo said; {WAITS}"


def test_a_file_has_its_name_only_at_the_end_even_if_an_older_job_had_it(keeper):
    (keeper.work / "out").write_text("of an older job\n")
    (keeper.work / "out").chmod(0o640)
    keeper.running(job := keeper.launch(keeper.job(SAYS, stdout="out", stderr="")))
    assert keeper.files() == {"out.running": "said\n", "job.e1.running": ""}
    keeper.change(job, walltime=0)
    notice = f"=>> PBS: job killed: {keeper.result(job).detail}\n"
    assert keeper.files()["out"] == "said\n" and keeper.files()["job.e1"].endswith(notice) and len(keeper.files()) == 2
    assert (keeper.work / "out").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("again", "between"), [(True, "out.running"), (False, "out")])
def test_a_rerun_adds_to_what_the_earlier_attempt_wrote_under_either_name(keeper, again, between):
    keeper.running(job := keeper.launch(keeper.job(SAYS, stdout="out")))
    keeper.change(job, stop=True, again=again)
    keeper.result(job)
    assert keeper.files() == {between: "said\n"}
    keeper.release(job)
    keeper.result(keeper.launch(job.rerun()))
    assert keeper.files() == {"out": "said\n" * 2}


def test_output_is_written_in_place_if_asked_or_if_its_path_is_no_plain_file(keeper):
    (keeper.work / "link").symlink_to("target")
    (keeper.work / "twin").touch()
    os.link(keeper.work / "twin", keeper.work / "hard")
    os.mkfifo(pipe := keeper.tmp / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    jobs = [keeper.job(SAYS, stdout=path) for path in ("link", "hard", str(pipe), "x" * 250)]
    for job in keeper.launch(*jobs, keeper.job(SAYS, stdout="kept", keep="oed")):
        keeper.running(job)
    expected = dict.fromkeys(["link", "target", "twin", "hard", "kept", "x" * 250], "said\n")
    assert keeper.files() == expected and os.read(reader, 99) == b"said\n"
    for job in jobs:
        keeper.release(job)
        keeper.result(job)
    assert keeper.files() == expected and (keeper.work / "link").is_symlink() and pipe.is_fifo()
    os.close(reader)


def test_members_that_share_a_path_add_to_it_and_others_have_their_own(keeper):
    (keeper.tmp / "logs").mkdir()
    options = {"array": ArraySpec([(1, 4, 1)]), "stdout": "out", "stderr": str(keeper.tmp / "logs"), "remove": "o"}
    for index in (1, 2):
        keeper.run("echo $PBS_ARRAY_INDEX", index=index, **options)
    keeper.running(keeper.launch(keeper.job(SAYS, index=3, **options)))
    assert keeper.files() == {"out": "1\n2\nsaid\n"}
    assert sorted(os.listdir(keeper.tmp / "logs")) == ["1[1].test.ER", "2[2].test.ER", "3[3].test.ER.running"]


def test_a_file_that_the_job_wrote_under_the_final_name_is_not_destroyed(keeper):
    keeper.run("echo printed; echo saved > out", stdout="out")
    assert keeper.files() == {"out": "saved\nprinted\n"}


def test_after_a_reboot_only_a_job_that_will_not_run_again_gets_its_files(keeper):
    jobs = keeper.launch(keeper.job(SAYS, stdout="again"), keeper.job(SAYS, stdout="once", rerunnable=False))
    processes = [keeper.running(job) for job in jobs]
    keeper.kill()
    for process in processes:
        process.kill()
    keeper.start(on_boot("second"))
    until(lambda: not list(keeper.tmp.iterdir()) and (keeper.work / "once").exists())
    assert keeper.files() == {"again.running": "said\n", "once": "said\n"} and not keeper.holding()


def test_output_that_an_earlier_attempt_left_is_delivered_when_the_job_ends_without_another(keeper):
    delivered, deleted = keeper.job(stdout="one"), keeper.job(stdout="two", terms={"version": 1, "stop": True})
    for name in ("one.running", "two.running"):
        (keeper.work / name).write_text("said\n")
    delivery = Delivery(delivered.attempt, delivered.launch.origin, delivered.spec)
    keeper.send(keeper.orders(deleted.rerun(), deliveries=[delivery, delivery]))
    until(lambda: sorted(os.listdir(keeper.work)) == ["one", "two"])
    assert keeper.files() == {"one": "said\n", "two": "said\n"}
    assert [attempt for attempt, _ in keeper.heartbeat().results] == [deleted.rerun().attempt]
