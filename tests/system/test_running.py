"""Jobs really run, as they would under PBS."""

import json
import os
import pwd
import shutil
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster import ME, Cluster, alive, until

HOME = pwd.getpwuid(os.getuid()).pw_dir
SCRIPT = "#!/bin/bash\n#PBS -N tidy\n#PBS -l select=1:ncpus=2:mem=1gb\n#PBS -l walltime=5:00\n\necho one \\\n two\n"


def number(job_id):
    return job_id.partition(".")[0]


def test_a_script_gets_pbs_environment_and_its_output_goes_where_pbs_puts_it(cluster):
    (cluster.work / "job.sh").write_text(
        '#!/bin/sh\numask; pwd; cat "$PBS_NODEFILE"; env >&2; touch "$TMPDIR/f"; exit 3\n'
    )
    job_id = cluster.qsub("-v", "A=b", "-l", "select=2:ncpus=4:mpiprocs=2:ompthreads=3,place=scatter", "job.sh")
    job = cluster.finished(job_id)
    out, err = (cluster.work / f"job.sh.{letter}{number(job_id)}" for letter in "oe")
    assert (job["job_state"], job["Exit_status"], job["substate"]) == ("F", 3, 93)
    assert out.read_text().split()[-6:-4] == ["0077", HOME]
    assert sorted(out.read_text().split()[-4:]) == ["n1", "n1", "n2", "n2"]
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    seen = dict(line.split("=", 1) for line in err.read_text().splitlines() if "=" in line)
    want = {"A": "b", "PBS_JOBID": job_id, "PBS_JOBNAME": "job.sh", "PBS_O_WORKDIR": str(cluster.work), "NCPUS": "3"}
    want |= {"OMP_NUM_THREADS": "3", "PBS_QUEUE": "workq", "PBS_ENVIRONMENT": "PBS_BATCH", "USER": ME}
    assert {name: seen.get(name) for name in want} == want and "BATCHBUS_DIR" not in seen
    until(lambda: not Path(seen["TMPDIR"]).exists())


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r").encode(),
        SCRIPT.partition("\n")[2].encode(),
        ("\n\n" + SCRIPT).encode(),
        SCRIPT.replace("tidy", "tidy  # résumé's name").encode("latin-1"),
        SCRIPT.replace("select=1:ncpus=2:mem=1gb", "Select=1:NCPUS=2:Mem=1GB").encode(),
    ],
    ids=["clean", "windows", "old mac", "no shebang", "blank first", "latin-1 comment", "letter case"],
)
def test_a_script_as_people_save_it_is_the_same_job_and_runs(cluster, saved):
    (cluster.work / "job.sh").write_bytes(saved)
    job = cluster.finished(job_id := cluster.qsub("job.sh"))
    assert [job["Resource_List"][name] for name in ("ncpus", "mem", "walltime")] == [2, "1gb", "00:05:00"]
    assert job["Exit_status"] == 0 and (cluster.work / f"tidy.o{number(job_id)}").read_text().endswith("one two\n")


@pytest.mark.skipif(not shutil.which("csh"), reason="there is no csh")
def test_a_script_with_no_shebang_runs_in_the_shell_that_it_names(cluster):
    cluster.run("qsub", "-W", "block=true", "-o", "out", input="#PBS -S /bin/csh\nset word = csh\necho $word\n")
    assert (cluster.work / "out").read_text().endswith("csh\n")


def test_output_can_be_joined_put_in_a_folder_named_by_variables_or_removed(cluster):
    (cluster.work / "logs").mkdir()
    both = "echo out; echo err >&2"
    ids = [
        cluster.shell(both, "-j", "oe", "-N", "joined"),
        cluster.shell(both, "-o", "logs/", "-e", "logs"),
        cluster.shell(both, "-J", "7-8", "-j", "eo", "-e", "$PBS_JOBNAME-^array_index^"),
        cluster.shell(both, "-R", "oe"),
    ]
    cluster.run("batchbus", "wait", *ids)
    found = {
        str(path.relative_to(cluster.work)): path.read_text() for path in cluster.work.rglob("*") if path.is_file()
    }
    assert found == {
        f"joined.o{number(ids[0])}": "out\nerr\n",
        f"logs/{ids[1]}.OU": "out\n",
        f"logs/{ids[1]}.ER": "err\n",
        "STDIN-7": "out\nerr\n",
        "STDIN-8": "out\nerr\n",
    }


def test_a_missing_output_folder_is_refused_at_submit(cluster):
    result = cluster.run("qsub", input="#PBS -N x\n#PBS -o nosuch/out\n", status=166)
    assert f"line 2: the folder {cluster.work}/nosuch" in result.stderr


def test_the_whole_environment_arrives_and_qstat_stays_valid_json(cluster):
    odd = {"BASH_FUNC_f%%": '() {  echo "a\\b"\n}', "ZEROS": "005", "CONTROL": "\x1b[31m", "PBS_ARRAY_INDEX": "9"}
    job_id = cluster.run("qsub", "-V", "-o", "out", "--", "env", "-0", env=odd).stdout.strip()
    job = cluster.finished(job_id)
    seen = dict(item.split("=", 1) for item in (cluster.work / "out").read_text().split("\0") if item)
    assert {name: job["Variable_List"][name] for name in odd} == odd
    assert {name: seen.get(name) for name in odd} == odd | {"PBS_ARRAY_INDEX": None}
    assert "\x1b" not in cluster.run("qstat", "-x", "-f", job_id).stdout


def started_child(cluster):
    return psutil.Process(int(until(lambda: (cluster.work / "pid").exists() and (cluster.work / "pid").read_text())))


def test_walltime_ends_a_job_and_all_in_its_session(cluster):
    job_id = cluster.shell("timeout 100 sleep 100 & echo $! > pid; wait", "-l", "walltime=1", "-e", "err")
    child = started_child(cluster)
    job = cluster.finished(job_id)
    assert job["Exit_status"] == -29 and "exceeded resource walltime" in job["comment"] and not alive(child)
    assert "job killed: walltime" in (cluster.work / "err").read_text()


def test_qdel_lets_a_job_tidy_up_and_then_kills_what_is_left(cluster):
    tidy = "(trap 'sleep 0.3; touch tidied; exit' TERM; touch ready; sleep 100 & wait) &"
    job_id = cluster.shell(f"{tidy} sh -c 'trap \"\" TERM; echo $$ > pid; exec sleep 100' & wait")
    stubborn = started_child(cluster)
    until((cluster.work / "ready").exists)
    cluster.run("qdel", number(job_id))
    job = cluster.finished(job_id)
    assert (job["Exit_status"], job["substate"]) == (271, 91) and f"terminated by {ME}" in job["comment"]
    assert (cluster.work / "tidied").exists() and not alive(stubborn)


@pytest.mark.parametrize(
    "daemon",
    ["timeout 100", "setsid env -i", "setsid prlimit --locks=unlimited"],
    ids=["own group", "own session and no environment", "and without its mark"],
)
def test_what_a_job_leaves_behind_is_gone_before_its_slot_is_freed(cluster, daemon):
    job_id = cluster.shell(f"{daemon} sh -c 'sleep 100 & echo $! > pid' & until [ -e go ]; do sleep 0.02; done")
    child = started_child(cluster)
    # The end of any job on its node makes the keeper look for strays.
    node = cluster.job(job_id)["exec_host"].partition("/")[0]
    cluster.finished(cluster.qsub("-l", f"host={node}", "--", "true"))
    assert alive(child)
    (cluster.work / "go").touch()
    assert cluster.finished(job_id)["Exit_status"] == 0 and not alive(child)


@pytest.mark.parametrize(
    ("command", "status", "tries", "words"),
    [
        (["sh", "-c", "kill -9 $$"], 137, 1, "killed by signal 9"),
        (["no-such-program"], -1, 2, "no program no-such-program"),
    ],
)
def test_an_unusual_end_has_its_cause(cluster, command, status, tries, words):
    job = cluster.finished(job_id := cluster.qsub("--", *command))
    assert (job["Exit_status"], job["run_count"]) == (status, tries) and words in job["comment"]
    assert words in cluster.run("batchbus", "wait", job_id, status=1).stderr


def test_a_blocking_qsub_exits_as_its_job_did(cluster):
    assert cluster.run("qsub", "-W", "block=true", "--", "sh", "-c", "exit 3", status=3).stdout.endswith(".test\n")


def test_qsig_reaches_the_job(cluster):
    job_id = cluster.shell("trap 'exit 7' USR1; echo $$ > pid; sleep 100 & wait")
    started_child(cluster)
    cluster.run("qsig", "-s", "usr1", job_id)
    assert cluster.finished(job_id)["Exit_status"] == 7


def test_qrerun_stops_one_attempt_before_it_starts_the_next(cluster):
    job_id = cluster.shell(
        'echo attempt; [ -e pid ] && { ! kill -0 "$(cat pid)"; exit; }; echo $$ > pid; sleep 100', "-o", "out"
    )
    started_child(cluster)
    cluster.run("qrerun", job_id)
    job = cluster.finished(job_id)
    assert (job["Exit_status"], job["run_count"], (cluster.work / "out").read_text()) == (0, 2, "attempt\n" * 2)


def test_a_lowered_walltime_reaches_the_running_job(cluster):
    job_id = cluster.shell("echo $$ > pid; sleep 100", "-l", "walltime=100")
    started_child(cluster)
    cluster.run("qalter", "-l", "walltime=1", job_id)
    assert cluster.finished(job_id)["Exit_status"] == -29


def test_a_file_of_jobs_gives_an_id_a_line(cluster):
    jobs = [
        {"command": ["echo", "a b", "$HOME"], "stdout": "one", "resources": {"ncpus": 2, "mem": "1gb"}},
        {"script": "#PBS -N ignored\necho two", "name": "named", "stdout": "two", "queue": "workq", "hold": False},
    ]
    (cluster.work / "jobs.jsonl").write_text("\r\n\r\n".join(map(json.dumps, jobs)), encoding="utf-8-sig")
    first, second = cluster.run("batchbus", "submit", "--jsonl", "jobs.jsonl").stdout.split()
    assert json.loads(cluster.run("batchbus", "wait", "--json", first, second).stdout)["succeeded"] == 2
    assert (cluster.work / "one").read_text() == "a b $HOME\n" and cluster.job(second)["Job_Name"] == "named"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"command": ["true"], "queue": "nosuch"}', "Unknown queue"),
        ('{"comand": ["true"]}', "unknown field `comand`"),
        ('{"command": "true"}', "Expected `array | null`"),
        ('{"script": "\\n#PBS -l mem=5"}', "its script's line 2: mem"),
        ("{}", "either a script or a command"),
        ("true,", "a line is one JSON object"),
    ],
)
def test_one_bad_line_keeps_a_whole_long_file_out(cluster, line, message):
    before = cluster.run("qselect", "-x").stdout
    result = cluster.run(
        "batchbus", "submit", "--jsonl", "-", input='{"command": ["true"]}\n' * 10_001 + line, status=1
    )
    assert "line 10002: " in result.stderr and message in result.stderr
    assert (result.stdout, cluster.run("qselect", "-x").stdout) == ("", before)


def test_a_job_may_edit_its_node_file_and_remove_its_script_without_harming_the_next(cluster):
    script = '#PBS -S /bin/sh\ncat "$PBS_NODEFILE"; echo x >> "$PBS_NODEFILE"; stat -c %a "$PBS_NODEFILE"; rm "$0"\n'
    cluster.run("batchbus", "wait", cluster.qsub("-J", "1-3%1", "-l", "host=n1", "-o", "^array_index^", script=script))
    assert [(cluster.work / name).read_text().split()[-2:] for name in "123"] == [["n1", "644"]] * 3
    until(lambda: not list(cluster.folder.glob("nodes/*/jobs/*")))


def test_a_host_before_a_path_is_dropped_and_an_ambiguous_one_is_refused(cluster):
    cluster.finished(cluster.shell("true", "-o", "localhost:out", "-e", "./a:b"))
    assert sorted(path.name for path in cluster.work.iterdir()) == ["a:b", "out"]
    assert "or ./a:b if it is part of the name" in cluster.run("qsub", "-o", "a:b", status=166).stderr


def test_a_job_that_submits_with_its_environment_does_not_pass_on_its_thread_count(cluster):
    inner = "qsub -V -W block=true -l ncpus=4 -o out -- printenv OMP_NUM_THREADS"
    cluster.run("batchbus", "wait", cluster.shell(inner, "-V"))
    assert (cluster.work / "out").read_text() == "4\n"


def test_jobs_do_not_inherit_signals_that_the_cluster_was_started_ignoring(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Cluster(tmp_path) as cluster:
            assert cluster.finished(cluster.shell("kill -HUP $$"))["Exit_status"] == 129
    finally:
        signal.signal(signal.SIGHUP, before)


def test_one_jobs_daemon_is_not_killed_when_another_job_ends(cluster):
    job_id = cluster.shell("setsid sh -c 'sleep 100 & echo $! > pid'; sleep 100", "-l", "host=n1")
    daemon = started_child(cluster)
    assert cluster.finished(cluster.shell("true", "-l", "host=n1"))["Exit_status"] == 0 and alive(daemon)
    cluster.run("qdel", job_id)
    assert cluster.finished(job_id)["Exit_status"] == 271 and not alive(daemon)


HOG = "import os, time; data = b'x' * (200 << 20); os.fork(); os.fork(); time.sleep(2)"


@pytest.mark.parametrize(
    ("resources", "program", "status", "words"),
    [
        ("mem=100mb", HOG, -27, "exceeded resource mem: mem "),
        ("mem=300mb", HOG, 0, "finished"),
        ("pmem=100mb", "import time; data = b'x' * (200 << 20); time.sleep(9)", -27, "exceeded resource pmem"),
        ("pvmem=100mb", HOG, 1, "failed with exit status 1"),
        ("cput=1", "while True: pass", -28, "exceeded resource cput"),
        ("pcput=1", "while True: pass", 152, "CPU time limit exceeded"),
        ("file=1mb", "open(__import__('os').environ['TMPDIR'] + '/f', 'w').write('x' * (2 << 20))", 1, "failed"),
        (
            "nice=7",
            "import os; raise SystemExit(os.nice(0) - os.getpriority(os.PRIO_PROCESS, os.getppid()))",
            7,
            "failed",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" in value[:6] else "",
)
def test_limits_are_enforced_and_shared_pages_count_once(cluster, resources, program, status, words):
    job = cluster.finished(cluster.qsub("-l", resources, "--", sys.executable, "-c", program))
    assert job["Exit_status"] == status and words in job["comment"]


def test_memory_that_only_the_allocation_added_is_no_limit_and_gpus_are_given_by_index(tmp_path):
    site = '[allocation]\nminimum = { mem = "64mb" }\n[queues.workq]\n[queues.small]\ndefault_chunk = { mem = "64mb" }'
    with Cluster(tmp_path, site, ["n1:ncpus=8:ngpus=3"]) as cluster:
        free, limited = (cluster.qsub("-q", queue, "--", sys.executable, "-c", HOG) for queue in ("workq", "small"))
        line = 'echo "[$CUDA_VISIBLE_DEVICES]"; until [ -e go ]; do sleep 0.02; done'
        jobs = [cluster.shell(line, "-l", f"ngpus={count}", "-o", str(count)) for count in (2, 1, 0)]
        (cluster.work / "go").touch()
        cluster.run("batchbus", "wait", *jobs)
        assert [(cluster.work / name).read_text() for name in "210"] == ["[0,1]\n", "[2]\n", "[]\n"]
        assert [cluster.finished(job)["Exit_status"] for job in (free, limited)] == [0, -27]
        assert int(cluster.job(free)["resources_used"]["mem"].removesuffix("kb")) in range(200 << 10, 300 << 10)
