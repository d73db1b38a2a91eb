"""The commands' layouts and exit statuses, and the site's life."""

import json
import re
import sys

import pytest
from lxml import etree

from tests.cluster import EXAMPLE_SITE, ME, ROOT, Cluster, until

RECORDED = ROOT.parent / "shared/cases/pbs/output"


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """Jobs 3, 6, 9, 10 and 13[] are as in the recordings of OpenPBS."""
    site = 'name = "pbs1"\n[queues.workq]\n[queues.other]\n'
    with Cluster(tmp_path_factory.mktemp("busy"), site, ["pbs1:ncpus=64:mem=24gb"]) as cluster:
        special = {
            6: ("sleep 1000", "-N", "a_rather_long_job_name_here", "-l", "select=1:ncpus=2:mem=1gb,walltime=1:00:00"),
            9: ("true", "-h", "-N", "held"),
            10: ("true", "-N", "toobig", "-l", "select=1:ncpus=200"),
            11: ("true", "-N", "sleep.sh", "-a", "203501021530"),
            12: ("true", "-N", "sleep.sh", "-W", "depend=afterok:6"),
            13: ("sleep 1000", "-N", "sleep.sh", "-J", "1-4%2"),
        }
        for number in range(1, 14):
            cluster.shell(*special.get(number, ("exit 3", "-N", "fail.sh")))
        cluster.run("batchbus", "wait", *["1", "2", "3", "4", "5", "7", "8"], status=1)
        until(lambda: "session_id" in cluster.job("6"))
        yield cluster


def recorded(file, command):
    if not RECORDED.exists():
        pytest.skip("the recordings of OpenPBS are not beside the project")
    return (RECORDED / file).read_text().partition(f"$ {command}\n")[2].partition("[exit ")[0]


def comparable(text):
    """Less what differs from one run to the next, and the jobs that only the recording has."""
    text = re.sub(r"(?m)^(?!(6|9|1[0-3])[.\[])\d+[.\[].*\n", "", text.replace(ME[:8].ljust(8), "alice   "))
    return re.sub(r"(?m)^(6\.pbs1 .{38}).{6}(?=   1   2)", r"\1", text).replace("pbs1/9*2", "pbs1/0*2")


@pytest.mark.skipif(len(ME) > 8, reason="the user's name would be cut")
@pytest.mark.parametrize(
    "command",
    ["qstat", "qstat -t", "qstat -a", "qstat -w", "qstat -n -1 6.pbs1", "qstat -J", "qstat -p -J", "qstat --version"],
)
def test_job_tables_are_those_of_openpbs(busy, command):
    ours = re.sub(r"(?m)R 00:0\d( |$)", r"R 00:00\1", busy.run(*command.split()).stdout)
    assert comparable(ours) == comparable(recorded("qstat.txt", command))


@pytest.mark.parametrize(
    ("file", "command"),
    [
        *(("qstat.txt", f"qstat -{flag}") for flag in "QqB"),
        ("pbsnodes.txt", "pbsnodes -aS"),
        ("pbsnodes.txt", "pbsnodes -aSj"),
    ],
)
def test_queue_server_and_node_tables_have_the_columns_of_openpbs(busy, file, command):
    def shape(text):
        return re.sub(r"[ \d]\d(?= |$|/)", " #", re.sub(r"(?m) [\d,\[\]]+,[\d,\[\]]+$", "", text), flags=re.MULTILINE)

    assert shape(busy.run(*command.split()).stdout) == shape(recorded(file, command))


@pytest.mark.parametrize(
    ("file", "job_id"),
    [
        ("qstat_f_running.json", "6"),
        ("qstat_f_cannot_run.json", "10"),
        ("qstat_f_array.json", "13[]"),
        ("qstat_xf_finished.json", "3"),
    ],
)
def test_json_has_the_fields_of_openpbs_in_its_order_and_with_its_types(busy, file, job_id):
    recorded(file, "")
    (theirs,) = json.loads((RECORDED / file).read_text())["Jobs"].values()
    ours = busy.job(job_id)
    # Nothing is staged, and a dependency is shown only on the job that waits.
    names = [name for name in theirs if name not in ("Stageout_status", "depend")]
    assert [(name, type(ours[name])) for name in ours if name in names] == [
        (name, type(theirs[name])) for name in names
    ]


def test_long_lines_are_wrapped_unless_asked_not_to_be(busy):
    wrapped, wide = (busy.run("qstat", flags, "10").stdout for flags in ("-f", "-fw"))
    assert wrapped.replace("\n\t", "") == wide and max(map(len, wrapped.expandtabs().splitlines())) == 79
    assert wide.startswith("Job Id: 10.pbs1\n    Job_Name = toobig\n") and "    Resource_List.ncpus = 200\n" in wide


def test_json_lists_every_id_that_exists_and_complains_of_the_rest(busy):
    result = busy.run("qstat", "-x", "-f", "-F", "json", "999", *["3", "6.pbs1"] * 1500, "13[2]", status=153)
    assert list(json.loads(result.stdout)["Jobs"]) == ["3.pbs1", "6.pbs1", "13[2].pbs1"]
    assert result.stderr == "qstat: Unknown Job Id 999.pbs1\n"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("qstat 999999", 153, "qstat: Unknown Job Id 999999.pbs1"),
        ("qstat 3", 35, "3.pbs1 Job has finished, use -x or -H"),
        ("qstat 13[9]", 153, "Unknown Job Id 13[9].pbs1"),
        ("qstat 6.elsewhere", 153, "this server is pbs1"),
        ("qstat nosuchqueue", 170, "Unknown queue"),
        ("qstat -Q nosuchqueue", 170, "Unknown queue"),
        ("qstat -f -1", 2, "conflicting options"),
        ("qstat -Z", 2, "usage:"),
        ("qdel 999999", 153, "qdel: Unknown Job Id 999999.pbs1"),
        ("qdel 3.pbs1", 35, "qdel: Job has finished 3.pbs1"),
        ("qdel", 2, "usage:"),
        ("qdel a_b", 1, "illegally formed job identifier: a_b"),
        ("qalter -N x 3", 35, "Job has finished"),
        ("qalter -N x 999999", 153, "Unknown Job Id"),
        ("qalter -l select=1:ncpus=4 6", 167, "Cannot modify attribute while job running"),
        ("qalter -m abe 9", 0, "-m has no effect"),
        ("qmove other 6", 168, "Request invalid for state of job 6.pbs1"),
        ("qmove nosuch 9", 170, "Unknown queue"),
        ("qsig 9", 168, "not running"),
        ("qsig -s nosuch 6", 2, "no signal"),
        ("qsig -s 0065 9", 2, "no signal"),
        ("qdel -W nosuch -W force 999999", 2, "no option -W nosuch"),
        ("qhold -h n 9", 2, "not a list of holds"),
        ("qalter -h x 9", 2, "not a list of holds"),
        ("qselect -t c.gt.soon", 2, 'qselect: "soon" is not a time'),
        ("qrerun 9", 168, "not running"),
        ("qsub -q nosuch", 170, "Unknown queue"),
        ("qsub -Y", 2, "no option -Y"),
        ("qsub nosuch.sh", 1, "cannot read the script nosuch.sh"),
        ("qsub /bin/true", 1, "use qsub -- PROGRAM"),
        ("pbsnodes nosuch", 1, "Unknown node"),
        ("batchbus wait 999", 1, "Unknown Job Id"),
    ],
)
def test_exit_statuses_are_those_of_openpbs(busy, command, status, message):
    assert message in busy.run(*command.split(), status=status).stderr


@pytest.mark.parametrize(
    ("words", "ids"),
    [
        ("-s R", "6"),
        ("-s R -T", "6 13[1] 13[2]"),
        ("-N sleep.sh -s HW", "11 12"),
        ("-l ncpus.gt.1", "6 10"),
        ("-l mem.ge.1024mb,walltime.lt.2:00:00", "6"),
        ("-h u", "9"),
        ("-J", "13[]"),
        ("-a .gt.203001010000", "11"),
        ("-H -N fail.sh -tc.gt.200001010000", "1 2 3 4 5 7 8"),
        ("-u nobody", ""),
        ("-q other", ""),
    ],
)
def test_qselect(busy, words, ids):
    assert busy.run("qselect", *words.split()).stdout.split() == [f"{job}.pbs1" for job in ids.split()]


@pytest.mark.parametrize("module", ["qsub", "qstat", "control", "qalter", "qselect", "pbsnodes", "reservations"])
def test_the_pbs_commands_import_nothing_slow(cluster, module):
    program = f"import sys, batchbus_cli.pbs.{module}; print(*sys.modules)"
    assert not {"asyncio", "nats", "msgspec", "ssl", "typing", "click"} & set(
        cluster.run(sys.executable, "-c", program).stdout.split()
    )


def test_a_job_can_be_held_altered_moved_and_released(tmp_path):
    with Cluster(tmp_path, "[queues.workq]\nstarted = false\n[queues.other]\n") as cluster:
        job_id = cluster.shell("true")
        assert "queue workq is stopped" in cluster.job(job_id)["comment"]
        cluster.run("qhold", job_id)
        cluster.run("qalter", "-N", "new", "-p", "5", "-l", "ncpus=2", "-o", "out", job_id)
        cluster.run("qmove", "other", job_id)
        job = cluster.job(job_id)
        assert [job[name] for name in ("job_state", "Job_Name", "Priority", "queue")] == ["H", "new", 5, "other"]
        cluster.run("pbsnodes", "-o", "-C", "new disk", "n1")
        cluster.run("qrls", job_id)
        assert cluster.run("pbsnodes", "-l").stdout.split() == ["n1", "offline", "new", "disk"]
        assert "down or offline" in cluster.job(job_id)["comment"]
        cluster.run("pbsnodes", "-r", "n1")
        cluster.run("batchbus", "wait", "--all")
        assert cluster.job(job_id)["exec_vnode"] == "(n1:ncpus=2)" and (cluster.work / "out").exists()


def test_a_site_is_previewed_changed_reviewed_and_rolled_back(tmp_path):
    with Cluster(tmp_path, EXAMPLE_SITE) as cluster:
        (cluster.work / "job.sh").write_text("#PBS -q route\n#PBS -l select=2:ncpus=50\n")
        preview = json.loads(cluster.run("batchbus", "submit", "--dry-run", "--json", "job.sh").stdout)
        assert (preview["route"], preview["rules"], preview["fits"]) == (["route", "uv"], ["uvsize"], False)
        assert (preview["resource_list"]["mem"], preview["resource_list"]["uvsize"]) == ("1gb", "large")
        assert "uv (by way of route)" in cluster.run("batchbus", "submit", "--dry-run", "job.sh").stdout
        assert cluster.qsub("-h", "-q", "uv") == "1.demo"

        def apply(text, status=0):
            (cluster.work / "new.toml").write_text(text)
            return cluster.run("batchbus", "site", "apply", "new.toml", status=status)

        assert 'no key "queus"' in apply(EXAMPLE_SITE + "[queus.a]", 1).stderr
        assert "job 1.demo has not finished" in apply('name = "demo"', 1).stderr
        assert "no change from version 1" in apply(EXAMPLE_SITE).stdout
        assert "+[queues.extra]" in apply(EXAMPLE_SITE + "[queues.extra]\n").stdout
        assert "extra" in cluster.run("qstat", "-Q").stdout
        assert "-[queues.extra]" in cluster.run("batchbus", "site", "rollback").stdout
        assert cluster.run("batchbus", "site", "show").stdout == EXAMPLE_SITE
        history = json.loads(cluster.run("batchbus", "site", "history", "--json").stdout)
        assert [(entry["version"], entry["by"]) for entry in history] == [(1, ME), (2, ME), (3, ME)]


async def test_long_listings_and_lml_come_in_pages(own_cluster):
    ids = own_cluster.run(
        "batchbus", "submit", "--jsonl", "-", input='{"script": "", "hold": true}\n' * 12_000
    ).stdout.split()
    assert [line.split()[0] for line in own_cluster.run("qstat").stdout.splitlines()[2:]] == ids
    async with own_cluster.client() as client:
        assert [job.id async for job in client.jobs()] == ids
        for text in (await client.lml(), own_cluster.run("batchbus", "lml").stdout):
            assert len(etree.fromstring(text.encode()).findall("objects/object[@type='job']")) == len(ids)
    own_cluster.run("qdel", *ids)
    assert own_cluster.run("qstat").stdout == ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "already running"),
        (["--node", "a b"], "cannot name a node"),
        (["--node", "a", "--node", "a"], "given twice"),
        (["--site", "nosuch.toml"], "cannot read nosuch.toml"),
        (["--site", str(ROOT / "deploy/site.toml"), "--node", "a:ncpu=2"], "did you mean ncpus?"),
    ],
)
def test_up_refuses_what_cannot_work(cluster, words, message):
    assert message in cluster.run("batchbus", "up", *words, status=1).stderr


def test_with_no_cluster_a_command_says_how_to_start_one(cluster, tmp_path):
    assert "start one with batchbus up" in cluster.run("qstat", env={"BATCHBUS_DIR": str(tmp_path)}, status=1).stderr
