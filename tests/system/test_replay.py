"""The commands that need no cluster, and explain."""

import gzip
import json

import pytest

from tests.cluster import CASES, ROOT, Cluster

KTH = ROOT.parent / "shared/outside/traces/KTH-SP2.swf"
# submit, run, cpus and walltime. The last two are dropped: one is too wide, and one never ran.
JOBS = [(0, 100, 3, 100), (10, 50, 4, 50), (20, 500, 1, 30), (30, 5, 5, 10), (40, 0, 1, 10)]
TRACE = "; A comment\n" + "".join(f"1 {s} 0 {r} {c} -1 -1 -1 {w} -1 1 7 1 -1 -1 -1 -1 -1\n" for s, r, c, w in JOBS)


@pytest.fixture
def commands(tmp_path):
    commands = Cluster(tmp_path)
    (commands.work / "trace").write_text(TRACE)
    return commands


def replay(commands, *words):
    return json.loads(commands.run("batchbus", "replay", "--json", *words).stdout)


@pytest.mark.parametrize(
    "saved",
    [TRACE.encode(), gzip.compress(TRACE.encode()), TRACE.replace("\n", "\t9 extra\r\n\r\n").encode("utf-8-sig")],
    ids=["plain", "gzipped", "windows with extra columns"],
)
def test_a_small_trace_gives_the_figures_worked_out_by_hand(commands, saved):
    (commands.work / "trace").write_bytes(saved)
    both = replay(commands, "trace", "--cpus", "4", "--policy", "easy", "--policy", "fcfs")
    assert [both["easy"][name] for name in ("jobs", "dropped", "mean_wait_s", "max_wait_s")] == [3, 2, 30, 90]
    assert both["easy"]["mean_bounded_slowdown"] == pytest.approx((1 + 140 / 50 + 1) / 3)
    assert both["fcfs"]["max_wait_s"] == 130


def test_a_site_file_applies_its_policy_limits_and_quotas_and_the_result_is_drawn(commands):
    site = 'policy = "easy"\n[queues.q]\nmax = { ncpus = 3 }\n[[quotas]]\nname = "q"\nrunning = { jobs = 1 }'
    commands.site.write_text(site)
    figures = replay(commands, "trace", "--cpus", "4", "--site", str(commands.site), "--plot", "waits.png")
    assert [figures[name] for name in ("policy", "jobs", "refused", "max_wait_s")] == ["easy", 2, 1, 80]
    assert (commands.work / "waits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"1 2 3", "line 1"),
        (TRACE.replace(" 50 4", " soon 4").encode(), 'line 3: column 4 is "soon"'),
        (gzip.compress(TRACE.encode())[:-20], "ended before"),
        (b"", "has no job"),
    ],
    ids=range(4),
)
def test_a_faulty_trace_is_refused_with_the_line(commands, saved, message):
    (commands.work / "trace").write_bytes(saved)
    assert message in commands.run("batchbus", "replay", "trace", "--cpus", "4", status=1).stderr


def test_a_trace_may_come_down_a_pipe_and_have_unknown_submit_times(commands):
    piped = TRACE * 100 + "1 -1 0 10 1 -1 -1 1 10 -1 1 1\n"
    figures = json.loads(commands.run("batchbus", "replay", "/dev/stdin", "--cpus", "4", "--json", input=piped).stdout)
    assert (figures["jobs"], figures["dropped"]) == (300, 201)


@pytest.mark.skipif(not KTH.exists(), reason="the KTH trace is not beside the project")
def test_easy_matches_the_published_figure_and_the_default_halves_it(commands):
    easy, ours = replay(commands, str(KTH), "--cpus", "100", "--policy", "easy", "--policy", "default").values()
    assert easy["jobs"] == ours["jobs"] == 28481 and easy["mean_bounded_slowdown"] == pytest.approx(92.58, rel=0.01)
    assert ours["mean_bounded_slowdown"] <= 52 and ours["mean_wait_s"] < easy["mean_wait_s"]
    assert ours["max_wait_s"] <= 1.25 * easy["max_wait_s"]


@pytest.mark.parametrize(
    "case", json.loads((CASES / "condor/classad.json").read_text())["cases"][::12], ids=lambda c: c["expr"][:20]
)
def test_eval(commands, case):
    ads = ["--my", case["my_ad"], *(["--target", case["target_ad"]] if case["target_ad"] else [])]
    result = commands.run("batchbus", "eval", case["expr"], *ads, "--json", status=int(case["type"] == "syntax_error"))
    assert json.loads(result.stdout) == {"type": case["type"], "value": case["value"]}


def test_eval_prints_a_string_that_it_can_read_back(commands):
    assert commands.run("batchbus", "eval", '"café\\n"').stdout == '"café\\n"\n'


def test_a_cluster_caps_waiting_jobs_reads_a_condor_config_and_explains(tmp_path):
    (tmp_path / "quotas.conf").write_text(
        "CONSUMPTION_POLICY = True\nAPPEND_REQUIREMENTS = SubmitterUserResourcesInUse < 1\n"
    )
    with Cluster(tmp_path, 'condor_config = "quotas.conf"\n[[quotas]]\nname = "few"\nwaiting = 3') as cluster:
        assert "CONSUMPTION_POLICY is ignored" in cluster.run("batchbus", "site", "check", str(cluster.site)).stdout
        first, second = (cluster.shell("sleep 100", "-l", "walltime=500") for _ in range(2))
        assert "3 waiting jobs: 1 wait, and this adds 3" in cluster.run("qsub", "-J", "1-3", status=188).stderr
        cluster.qsub("-h", "-J", "1-2")
        cluster.run("qsub", status=188)
        started = json.loads(cluster.run("batchbus", "explain", first, "--json").stdout)["history"][-1]["time"]
        explanation = json.loads(cluster.run("batchbus", "explain", second, "--json").stdout)
        assert explanation["estimated_start"] == started + 500
        assert explanation["job"]["comment"] == cluster.job(second)["comment"]
        cluster.run("qdel", "all")
        cluster.finished(first)
        assert "terminated by" in cluster.run("batchbus", "explain", first).stdout
