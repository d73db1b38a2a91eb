"""Real Unix users on one cluster: their jobs are theirs, and nobody else's are."""

import json
import os
import stat
from pathlib import Path

import psutil
import pytest

from batchbus.paths import HOST_GATE
from tests.cluster import alive, until
from tests.people import SYSTEM_PYTHON

WAITS = "echo $$ > {0}.pid; until [ -e {0}.go ]; do sleep 0.02; done"


def started(person, name):
    path = person.home / f"{name}.pid"
    return psutil.Process(int(until(lambda: path.exists() and path.read_text())))


def test_a_job_has_its_owners_ids_groups_and_login_environment(lab, people):
    alice = people.alice
    with open(alice.home / ".profile", "a") as profile:
        profile.write("export FROM_PROFILE=yes\n")
    script = 'grep -E "^(Uid|Gid|Groups|CapEff|CapPrm)" /proc/self/status; ls /proc/self/fd; env; touch "$TMPDIR/f"\n'
    job = lab.finished(alice.run(lab, "qsub", "-o", "who", input=script).stdout.strip())
    text = (alice.home / "who").read_text()
    facts = {line.split(":")[0]: line.split()[1:] for line in text.splitlines()[:5]}
    assert (job["Exit_status"], job["Job_Owner"].partition("@")[0]) == (0, alice.name)
    assert facts["Uid"] == [str(alice.uid)] * 4 and facts["Gid"] == [str(alice.gid)] * 4
    assert sorted(map(int, facts["Groups"])) == sorted(os.getgrouplist(alice.name, alice.gid))
    assert int(facts["CapEff"][0], 16) == int(facts["CapPrm"][0], 16) == 0
    assert [line for line in text.splitlines() if line.isdigit()] == ["0", "1", "2", "3"]
    seen = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    assert [seen[name] for name in ("HOME", "PWD", "USER", "FROM_PROFILE")] == [
        *[str(alice.home)] * 2,
        alice.name,
        "yes",
    ]
    made = (alice.home / "who").stat()
    assert (made.st_uid, made.st_gid, stat.S_IMODE(made.st_mode)) == (alice.uid, alice.gid, 0o600)
    until(lambda: not Path(seen["TMPDIR"]).exists())
    assert not Path(seen["PBS_NODEFILE"]).exists()


def test_a_user_needs_no_set_up(lab, people):
    if HOST_GATE not in [line.get("socket") for line in lab.log("gate")]:
        pytest.skip("another cluster has this host's gate")
    inner = "qsub -W block=true -o inner -- echo from a job"
    people.bob.run(None, "qsub", "-W", "block=true", "-v", "PATH", "--", "sh", "-c", inner)
    assert (people.bob.home / "inner").read_text() == "from a job\n"
    program = """if True:
        import asyncio, batchbus
        async def main():
            async with batchbus.Client() as client:
                ids = await asyncio.gather(*(client.submit(batchbus.JobRequest(command=["true"])) for _ in range(5)))
                print({(job.owner, job.exit_status) for job in await client.wait(*ids)})
        asyncio.run(main())"""
    assert people.bob.run(None, "with-batchbus", input=program).stdout == f"{ {(people.bob.name, 0)} }\n"


def test_a_job_runs_in_a_group_that_its_owner_is_in_and_in_no_other(lab, people):
    lab.finished(people.bob.shell(lab, "id -gn", "-W", f"group_list={people.team},umask=027", "-o", "group"))
    output = people.bob.home / "group"
    assert (output.read_text().strip(), output.group(), output.stat().st_mode & 0o777) == (*[people.team] * 2, 0o640)
    (job_id,) = people.carol.ask(lab, "submit", {"jobs": [{"command": ["id"], "group": people.team}]})["ids"]
    assert f"not in the group {people.team}" in lab.finished(job_id)["comment"]


def test_root_cannot_submit_unless_the_site_allows_it(people):
    with people.cluster() as cluster:
        assert "root_jobs = true" in cluster.run("qsub", "--", "true", status=175).stderr
        cluster.site.write_text('name = "test"\nroot_jobs = true')
        cluster.run("batchbus", "site", "apply", cluster.site)
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0


def test_only_root_starts_a_multi_user_cluster(people):
    program = "from batchbus_cli.main import main; sys.argv[1:] = ['up', '--multi-user']; main()"
    result = people.alice.run(None, "with-batchbus", input=program, status=1)
    assert "only root" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["qdel"],
        ["qdel", "-W", "force"],
        ["qhold"],
        ["qrls"],
        ["qsig"],
        ["qrerun"],
        ["qalter", "-N", "mine"],
        ["qmove", "workq"],
    ],
    ids=" ".join,
)
def test_nobody_but_its_owner_or_a_manager_touches_a_job(lab, people, command):
    job_id = people.alice.shell(lab, "sleep 100")
    assert "Unauthorized Request" in people.bob.run(lab, *command, job_id, status=159).stderr
    people.carol.run(lab, "qdel", job_id)
    assert f"by {people.carol.name}" in lab.finished(job_id)["comment"]


def test_a_user_cannot_submit_as_another_or_change_the_site_or_a_node(lab, people):
    bob = people.bob
    bob.run(lab, "qsub", "-u", people.alice.name, "--", "true", status=159)
    job_id = bob.run(lab, "qsub", "--", "true", env={"USER": "root", "LOGNAME": "root"}).stdout.strip()
    assert lab.finished(job_id)["Job_Owner"].startswith(f"{bob.name}@")
    for verb, message in (("apply", {"source": ""}), ("mark", {"nodes": ["n1"], "remove": True})):
        assert bob.ask(lab, verb, message)["error"]["code"] == "not_allowed"
    bob.run(lab, "pbsnodes", "-o", "n1", status=159)
    people.carol.run(lab, "pbsnodes", "-r", "n1")


def test_a_user_cannot_read_anothers_script_environment_or_output(lab, people):
    alice, bob = people.alice, people.bob
    script = (
        f'# SECRET\necho SECRET; echo SECRET > "$TMPDIR/f"; echo "$0" "$TMPDIR/f" > paths; {WAITS.format("read")}\n'
    )
    output = people.public_folder() / "out"
    output.parent.chmod(0o1777)
    job_id = alice.run(lab, "qsub", "-v", "TOKEN=SECRET", "-o", output, input=script).stdout.strip()
    process = started(alice, "read")
    output = output.with_suffix(".running")
    assert output.read_text() == "SECRET\n"
    for path in (*(alice.home / "paths").read_text().split(), output, f"/proc/{process.pid}/environ"):
        assert "Permission denied" in bob.run(lab, "cat", path, status=1).stderr
    commands = [["qstat", "-f"], ["qstat", "-f", "-F", "json"], ["batchbus", "lml"], ["batchbus", "explain", job_id]]
    assert not any("SECRET" in bob.run(lab, *command).stdout for command in commands)
    assert "SECRET" in alice.run(lab, "qstat", "-f", job_id).stdout
    (alice.home / "read.go").touch()
    assert lab.finished(job_id)["Exit_status"] == 0


def test_secrets_are_in_private_files_and_nowhere_else(lab, people):
    lab.finished(people.alice.shell(lab, "env", "-V", "-o", "env"))
    passwords = [json.loads(path.read_text())["password"] for path in lab.folder.glob("credentials/*.json")]
    files = [path for path in lab.folder.rglob("*") if path.is_file()]
    holding = [
        path for path in files if any(word.encode() in path.read_bytes() for word in [*passwords, "PRIVATE KEY"])
    ]
    assert {path.relative_to(lab.folder).parts[0] for path in holding} == {"credentials", "nats", "tls"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in holding} == {0o600}
    shown = [(people.alice.home / "env").read_text(), lab.run("batchbus", "credentials", "list", "--json").stdout]
    shown += [str((process.cmdline(), process.environ())) for process in (*lab.children(), *lab.keepers())]
    assert not any(password in text for password in passwords for text in shown)
    assert people.alice.run(lab, "sh", "-c", 'cat "$@" 2>/dev/null', "sh", *files, status=None).stdout == ""
    assert "only the owner" in people.alice.run(lab, "batchbus", "credentials", "list", status=1).stderr


def test_a_private_cluster_is_closed_to_other_users(people):
    with people.cluster(options=()) as cluster:
        assert "Permission denied" in people.alice.run(cluster, "qstat", status=1).stderr
        # Even if its owner opens the files up.
        cluster.folder.chmod(0o755)
        (cluster.folder / "gate.sock").chmod(0o666)
        assert "private to another user" in people.alice.run(cluster, "qstat", status=159).stderr
        assert HOST_GATE not in [line.get("socket") for line in cluster.log("gate")]


@pytest.mark.parametrize("field", ["stdout", "stderr", "link", "directory", "command", "shell"])
def test_a_path_that_a_user_names_is_touched_only_with_their_rights(lab, people, field):
    closed = people.public_folder()
    (closed / "file").write_text("#!/bin/sh\n")
    (closed / "file").chmod(0o700)
    (closed / "folder").mkdir(0o700)
    (closed / "link").symlink_to(closed / "file")
    job = {
        "link": {"stdout": f"{closed}/link"},
        "directory": {"directory": f"{closed}/folder", "stdout": "/dev/null", "stderr": "/dev/null"},
        "command": {"command": [f"{closed}/file"]},
        "shell": {"shell": f"{closed}/file", "command": None, "script": "true"},
    }.get(field, {field: f"{closed}/file"})
    (job_id,) = people.bob.ask(lab, "submit", {"jobs": [{"command": ["true"]} | job]})["ids"]
    ended = lab.finished(job_id)
    assert (ended["Exit_status"], ended["run_count"]) == (-1, 2) and "Permission denied" in ended["comment"]
    assert (closed / "file").read_text() == "#!/bin/sh\n"


def test_what_is_done_to_its_files_after_a_job_is_done_with_its_owners_rights_too(lab, people):
    closed, bob = people.public_folder(), people.bob
    for name in ("kept", "whole"):
        (closed / name).write_text("root's\n")
    (bob.home / "swap").mkdir()
    os.chown(bob.home / "swap", bob.uid, bob.gid)
    litter = f'cd "$TMPDIR"; pwd > ~/tmpdir; ln -s {closed} link; mkdir -p a/b; chmod 0 a'
    removed = bob.shell(lab, f"mv swap gone; ln -s {closed} swap; {litter}", "-R", "o", "-o", "swap/kept")
    killed = bob.shell(lab, f"ln -sf {closed}/whole err; sleep 100", "-l", "walltime=1", "-e", "err")
    assert [lab.finished(job)["Exit_status"] for job in (removed, killed)] == [0, -29]
    until(lambda: not Path((bob.home / "tmpdir").read_text().strip()).exists())
    assert [(closed / name).read_text() for name in ("kept", "whole")] == ["root's\n"] * 2


def test_a_user_cannot_raise_a_jobs_priority_on_the_node(lab, people):
    assert "nice" in lab.finished(people.bob.shell(lab, "true", "-l", "nice=-5"))["comment"]


def test_another_users_daemon_is_found_and_killed_and_limits_hold(lab, people):
    alice = people.alice
    job_id = alice.shell(lab, f"setsid env -i sh -c 'sleep 100 & echo $! > daemon.pid'; {WAITS.format('daemon-job')}")
    daemon = started(alice, "daemon")
    hog = alice.shell(
        lab, f"{SYSTEM_PYTHON} -c \"import time; d = b'x' * 2**28; time.sleep(99)\"", "-l", "mem=99mb", "-e", "hog"
    )
    assert lab.finished(hog)["Exit_status"] == -27 and "job killed: mem" in (alice.home / "hog").read_text()
    assert alive(daemon)
    (alice.home / "daemon-job.go").touch()
    assert lab.finished(job_id)["Exit_status"] == 0 and not alive(daemon)


def test_copying_a_jobs_mark_does_not_charge_it_with_another_users_memory(lab, people):
    job_id = people.alice.shell(lab, WAITS.format("marked"), "-l", "mem=100mb")
    limits = Path(f"/proc/{started(people.alice, 'marked').pid}/limits").read_text()
    mark = limits.partition("Max file locks")[2].split()[0]
    hog = "import time; data = b'x' * (200 << 20); time.sleep(1.5)"
    people.bob.run(None, "prlimit", f"--locks={mark}:", SYSTEM_PYTHON, "-c", hog)
    (people.alice.home / "marked.go").touch()
    assert lab.finished(job_id)["Exit_status"] == 0


def test_a_job_that_kills_all_of_its_owners_processes_harms_nobody_else(lab, people):
    keepers = lab.keepers()
    victim = people.alice.shell(lab, WAITS.format("bystander"))
    started(people.alice, "bystander")
    jobs = [{"command": ["/bin/sh", "-c", "kill -9 -1"], "stdout": "/dev/null", "stderr": "/dev/null", "hold": True}]
    ids = people.bob.ask(lab, "submit", {"jobs": jobs * 40})["ids"]
    lab.run("qrls", *ids)
    lab.run("batchbus", "wait", *ids, status=None)
    (people.alice.home / "bystander.go").touch()
    assert lab.finished(victim)["Exit_status"] == 0 and all(map(alive, keepers))
    assert "offline" not in lab.run("pbsnodes", "-a").stdout


def test_running_jobs_their_limits_and_their_results_outlive_the_agent_and_the_bus(people):
    with people.cluster() as cluster:
        patient = people.alice.shell(cluster, f"{WAITS.format('patient')}; exit 5")
        hasty = people.bob.shell(cluster, WAITS.format("hasty"), "-l", "walltime=3")
        processes = started(people.alice, "patient"), started(people.bob, "hasty")
        cluster.process("agent").kill()
        cluster.kill()
        (people.alice.home / "patient.go").touch()
        until(lambda: not any(map(alive, processes)))
        cluster.start()
        ended = map(cluster.finished, (patient, hasty))
        assert [(job["Exit_status"], job["run_count"]) for job in ended] == [(5, 1), (-29, 1)]


def test_a_job_that_stalls_its_starter_is_still_held_to_its_limits_and_costs_no_later_job(lab, people):
    quiet = {"stdout": "/dev/null", "stderr": "/dev/null", "resources": {"host": "n1", "nice": 1}}
    line = (
        "[ $(stat -c %u /proc/$PPID) = $(id -u) ] && kill -STOP $PPID && echo $PPID > starter.pid; echo $$ > stall.pid"
    )
    first = quiet | {
        "command": ["/bin/sh", "-c", f"{line}; exec sleep 100"],
        "resources": {"host": "n1", "walltime": 1},
    }
    # Each of these takes long enough to start for the first to get its word in.
    slow = quiet | {"command": ["true"], "variables": {"PATH": ":".join([*(f"/{n}" for n in range(15_000)), "/bin"])}}
    ids = people.bob.ask(lab, "submit", {"jobs": [first, *[slow] * 7]})["ids"]
    job, starter = started(people.bob, "stall"), started(people.bob, "starter")
    until(lambda: not alive(job))
    starter.kill()
    statuses = [lab.finished(job_id)["Exit_status"] for job_id in ids]
    assert statuses[0] == -29 and statuses.count(0) >= 6


def test_an_untraceable_daemon_does_not_hide_behind_another_users_job(lab, people):
    other = people.alice.shell(lab, WAITS.format("long"), "-l", "host=n1")
    started(people.alice, "long")
    line = "ulimit -w unlimited; setsid sh -c 'sleep 100 & echo $! > hidden.pid'; " + WAITS.format("hider")
    job_id = people.bob.shell(lab, line, "-l", "host=n1")
    daemon = started(people.bob, "hidden")
    (people.bob.home / "hider.go").touch()
    assert lab.finished(job_id)["Exit_status"] == 0 and not alive(daemon)
    lab.run("qdel", other)
