"""Orders, and keepers that come and go."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from batchbus.messages.formats import FORMAT
from batchbus.messages.node_protocol import Orders
from tests.cluster import alive, until
from tests.services.agent.keepers import WAITS, on_boot

MARKS = "echo ran >> marks"
# As in a Python that was built for an old C library.
WITHOUT_SETSID = "import os\ndef refuse(*_, **__): raise NotImplementedError\nos.posix_spawn = refuse"


def restart(keeper, prelude=""):
    keeper.kill()
    keeper.start(prelude)


def test_a_repeated_order_runs_once_even_across_a_restart_and_after_its_result_is_forgotten(keeper):
    orders = keeper.send(keeper.orders(job := keeper.job(MARKS)))
    keeper.send(orders)
    assert keeper.result(job).exit_status == 0
    restart(keeper)
    keeper.send(orders)
    heartbeat = keeper.heartbeat()
    assert (len(heartbeat.results), heartbeat.holding) == (1, [])
    keeper.send(keeper.orders(forget=[job.attempt]))
    keeper.heartbeat()
    restart(keeper)
    keeper.send(orders)
    heartbeat = keeper.heartbeat()
    assert (heartbeat.results, heartbeat.holding, keeper.files()) == ([], [], {"marks": "ran\n"})


def test_a_deposed_negotiator_cannot_make_the_next_keeper_forget_a_result(keeper):
    keeper.result(job := keeper.launch(keeper.job()))
    restart(keeper)
    keeper.send(keeper.orders(forget=[job.attempt], position=1))
    assert len(keeper.heartbeat().results) == 1


def test_a_keeper_leaves_its_store_only_when_told_what_to_keep_and_then_ignores_the_old_one(keeper):
    old = keeper.send(keeper.orders(job := keeper.job(MARKS)))
    keeper.result(job)
    keeper.send(new := replace(old, store="restored"))
    assert keeper.heartbeat().store == old.store
    keeper.send(Orders(old.incarnation, 0, "test", store="restored", keep=[]))
    keeper.heartbeat()
    restart(keeper)
    keeper.send(old)
    keeper.send(Orders(old.incarnation, 0, "test", store=old.store, keep=[]))
    heartbeat = keeper.heartbeat()
    assert (heartbeat.results, heartbeat.holding, heartbeat.store) == ([], [], "restored")
    keeper.results.clear()
    keeper.send(replace(new, incarnation=heartbeat.incarnation, position=1))
    assert keeper.result(job).exit_status == 0 and keeper.files() == {"marks": "ran\n" * 2}


def test_a_reboot_keeps_results_and_voids_earlier_orders(keeper):
    keeper.run()
    late = keeper.orders(keeper.job(MARKS))
    with open(keeper.spool / "journal", "ab") as journal:
        journal.write(b'\n{"type":"Part","attem')
    restart(keeper, on_boot("second"))
    keeper.send(late)
    heartbeat = keeper.heartbeat()
    assert heartbeat.incarnation != late.incarnation and (len(heartbeat.results), heartbeat.holding) == (1, [])


def test_a_challenge_is_answered_unasked_even_in_orders_that_are_ignored(keeper):
    keeper.send(Orders("another", 0, "test", store="another", challenge="now"))
    until(lambda: keeper.hear() and keeper.reports[-1].answer == "now")
    assert (keeper.reports[-1].declared, keeper.reports[-1].format) == ({}, FORMAT)


def test_a_job_that_was_deleted_before_its_order_arrived_never_starts(keeper):
    assert (keeper.run(MARKS, terms={"version": 1, "stop": True}).cause, keeper.files()) == ("stopped", {})


@pytest.mark.parametrize(
    ("options", "cause", "words"),
    [
        ({"user": "somebody"}, "start_failed", "no user somebody"),
        ({"group": "nogroupatall"}, "start_failed", "no group nogroupatall"),
        ({"directory": "/no/folder"}, "start_failed", "/no/folder"),
        ({"stdout": "/no/folder/out"}, "start_failed", "/no/folder/out"),
        ({"command": ("no-program",)}, "start_failed", "no program no-program"),
        ({"script": b"true", "shell": "/no/shell"}, "start_failed", "/no/shell"),
        ({"command": ("/bin/true", "x" * (1 << 20))}, "not_started", "too long"),
        ({"command": ("/bin/true", "a\0b")}, "not_started", "null byte"),
    ],
)
def test_a_failed_start_has_its_cause_and_says_why_in_the_jobs_errors(keeper, options, cause, words):
    (keeper.work / "err").write_text("of an older job\n")
    outcome = keeper.run(stderr=str(keeper.work / "err"), **options)
    assert (outcome.cause, outcome.fault, keeper.heartbeat().health) == (cause, "", "") and words in outcome.detail
    if "user" not in options:
        assert keeper.files() == {"err": f"=>> PBS: job could not start: {outcome.detail}\n"}
    until(lambda: not list(keeper.tmp.iterdir()))


def test_the_job_of_a_killed_keeper_goes_on_and_its_result_is_unknown(keeper):
    job, limited = keeper.launch(keeper.job(f"echo said; {WAITS}", stdout="out"), keeper.job(WAITS))
    process, _ = keeper.running(job), keeper.running(limited)
    restart(keeper)
    keeper.change(limited, walltime=0)
    assert keeper.result(limited).resource == "walltime" and alive(process)
    keeper.release(job)
    outcome = keeper.result(job)
    assert (outcome.cause, outcome.exit_status, keeper.files()) == ("unknown", None, {"out": "said\n"})


def test_a_job_keeps_its_status_whether_its_worker_or_the_keeper_reaps_it(keeper):
    job = keeper.launch(keeper.job(WAITS))
    process = keeper.running(job)
    until(lambda: process.ppid() == keeper.process.pid)
    keeper.release(job)
    assert (keeper.result(job).exit_status, keeper.run("exit 6").exit_status) == (5, 6)


def test_a_job_that_kills_its_worker_costs_no_other_job(keeper):
    jobs = [keeper.job(f"echo $PBS_JOBID >> marks; exit {number}") for number in range(7)]
    killer = keeper.job(f"[ $PPID = {keeper.process.pid} ] || kill -9 $PPID")
    keeper.launch(killer, *jobs)
    outcomes = [keeper.result(job) for job in jobs]
    # One may have been in its spawn just then, and another between its end and the word of it.
    assert sum(outcome.exit_status == number for number, outcome in enumerate(outcomes)) >= 5
    assert {outcome.cause for outcome in outcomes} <= {"exit", "unknown"}
    ran = keeper.files()["marks"].split()
    assert len(ran) == len(set(ran))


@pytest.mark.parametrize("prelude", ["", WITHOUT_SETSID], ids=["posix_spawn", "Popen"])
def test_a_job_has_its_own_session_folder_and_umask_and_nothing_of_the_keepers(unstarted, prelude):
    keeper = unstarted.start(prelude)
    line = "ls /proc/$$/fd; umask; pwd; [ $(cut -d' ' -f6 /proc/$$/stat) = $$ ] && echo leader; kill -PIPE $$"
    assert keeper.run(line, stdout="out", umask=0o27).exit_status == 141
    assert keeper.files()["out"].split() == ["0", "1", "2", "0027", str(keeper.work), "leader"]


def test_only_the_keeper_is_shielded_from_the_out_of_memory_killer(unstarted):
    # Without the right to go below 0, a keeper that starts higher shows the same.
    prelude = "from batchbus_agent.keeper import oom_shield as s; s.set_score(700); s._NEVER = 600"
    unstarted.site_script("prologue", "cat /proc/self/oom_score_adj")
    keeper = unstarted.start(prelude)
    keeper.run("cat /proc/self/oom_score_adj", stdout="out")
    assert keeper.files() == {"out": "700\n700\n"}
    assert Path(f"/proc/{keeper.process.pid}/oom_score_adj").read_text() == "600\n"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can run another user's job")
def test_another_users_files_are_made_delivered_and_removed_with_their_rights(unstarted, people):
    alice, unstarted.tmp = people.alice, people.public_folder()
    keeper = unstarted.start()
    script = b'#!/bin/sh\nid -un; id -gn; mkdir "$TMPDIR/a"; touch "$TMPDIR/a/b"; chmod 0 "$TMPDIR/a"\n'
    options = {"user": alice.name, "directory": str(alice.home), "shell": "/bin/sh", "group": people.team}
    assert keeper.run(script=script, stdout="theirs", **options).exit_status == 0
    assert (alice.home / "theirs").read_text().split()[-2:] == [alice.name, people.team]
    assert (alice.home / "theirs").stat().st_uid == alice.uid
    until(lambda: not list(keeper.tmp.iterdir()))
    # She may write to the file, and not to its folder.
    (path := people.public_folder() / "out").write_text("of an older job\n")
    os.chown(path, alice.uid, alice.gid)
    assert keeper.run("echo new", stdout=str(path), **options).exit_status == 0 and path.read_text() == "new\n"
    assert keeper.run(stdout=str(path.with_name("other")), **options).cause == "start_failed"
