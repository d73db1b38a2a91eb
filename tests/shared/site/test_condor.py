import json

import pytest

from batchbus import JobRequest, Refused
from batchbus.model.resources import BUILT_IN
from batchbus.site.condor import Config, start_requirements
from tests.cluster import CASES, ROOT
from tests.pipeline import Pipeline

SITE = 'condor_config = "quotas.conf"'
SEED = ROOT.parent / "shared/seeds/htcondor-user-quotas.txt"
OURS = """
NEGOTIATOR_MATCHLIST_CACHING = False
MAX_RUNNING_JOBS_PER_NORMAL_USER = 1
MAX_RUNNING_JOBS_PER_POWER_USER = 24
room = SubmitterUserResourcesInUse + 1
APPEND_REQUIREMENTS = $(ROOM) <= $(MAX_RUNNING_JOBS_PER_NORMAL_USER) || \\
    stringListMember(Owner, "$(POWER_USERS)") && $(ROOM) <= $(MAX_RUNNING_JOBS_PER_POWER_USER)
"""


def cases(name):
    return pytest.mark.parametrize("case", json.loads((CASES / name).read_text())["cases"], ids=lambda c: c["name"])


@pytest.fixture(params=["ours", "published"])
def config(request):
    if request.param == "ours":
        return OURS
    if not SEED.exists():
        pytest.skip("the published config is not beside the project")
    text = SEED.read_text()
    return text[text.index("#") : text.index("Contains information")]


@cases("condor/macros.json")
def test_macros_expand_as_in_htcondor(case):
    try:
        value = Config(case["config"]).value(case["query"])
    except Refused as refused:
        assert (case.get("may_refuse") or case["status"] == "error") and str(refused).startswith("line ")
    else:
        assert case["status"] in ("ok", "not_defined") and value == case["value"]


@cases("condor/quotas.json")
def test_an_imported_quota_runs_what_htcondor_ran(config, case):
    site = Pipeline(nodes=[f"n{number}:ncpus={node['cpus']}" for number, node in enumerate(case["nodes"])])
    site.apply(SITE, f"{config}\nPOWER_USERS = patricia, samantha\n{case['config_after_seed']}")
    for step in case["steps"]:
        if step["op"] == "submit":
            site.submit([JobRequest(script="", resources={"ncpus": step["cpus"]})] * step["count"], step["user"])
        elif step["op"] == "observe":
            for user, want in step["running"].items():
                cpus = [job.request.usage["ncpus"] for job in site.state.running.values() if job.origin.user == user]
                assert {"jobs": len(cpus), "cpus": sum(cpus)} == want
        elif step["argv"][0] != "condor_q":
            # There is no preemption, so deleting stands in for holding a job that runs.
            site.control("delete", 1 + int(step["argv"][1].partition(".")[2]), force=True)


def test_a_changed_limit_applies_to_jobs_that_already_wait(config):
    site = Pipeline()
    site.apply(SITE, config)
    jobs = site.submit([JobRequest(script="")] * 5)
    assert "APPEND_REQUIREMENTS does not hold, with alice using 1 cores" in site.job(jobs[1]).comment
    site.apply(SITE, config + "\nMAX_RUNNING_JOBS_PER_NORMAL_USER = 3")
    assert site.running == jobs[:3]


def test_the_check_says_what_is_ignored_and_what_is_counted(config):
    notes = "\n".join(start_requirements(config, BUILT_IN).notes)
    assert "NEGOTIATOR_MATCHLIST_CACHING is ignored: it is not needed" in notes and "counts cores" in notes
    assert "MAX_RUNNING" not in notes


def test_it_may_choose_nodes_and_its_backslashes_are_kept():
    site = Pipeline(nodes=["login:ncpus=8", "n12:ncpus=1"])
    site.apply(SITE, r'APPEND_REQUIREMENTS = regexp("^n\d+$", TARGET.Machine)')
    first, second = site.qsub(), site.qsub()
    assert (site.running, site.where(first)) == ([first], ["n12"])
    site.end(first)
    assert site.where(second) == ["n12"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A = 1", "sets no APPEND_REQUIREMENTS"),
        ("APPEND_REQUIREMENTS = stringListMembr(Owner, 1)", "did you mean stringlistmember"),
        ("APPEND_REQUIREMENTS = 1 < $(UNSET)", "APPEND_REQUIREMENTS: "),
        (
            "\n".join(f"A{n} = $(A{n + 1})$(A{n + 1})" for n in range(20)) + "\nAPPEND_REQUIREMENTS = $(A0)",
            "the limit is",
        ),
        ("APPEND_REQUIREMENTS = " + "$(" * 5000 + ")" * 5000, "the limit is"),
        ("A = x\n" + "A = $(A)$(A)\n" * 40, "the limit is"),
    ],
    ids=range(6),
)
def test_a_faulty_config_is_refused(text, message):
    with pytest.raises(Refused, match=message):
        Pipeline().apply(SITE, text)
