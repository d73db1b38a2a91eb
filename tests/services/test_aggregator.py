import re

import msgspec
import pytest
from lxml import etree

from batchbus import JobRequest, limits
from batchbus_aggregator.lml import raw_lml
from tests.cluster import ROOT
from tests.pipeline import Pipeline

SCHEMA = ROOT.parent / "shared/outside/lml-schema/lgui.xsd"
ODD_NAME = 'a<b>&"c" <!-- é='


@pytest.mark.parametrize("by_id", [False, True])
def test_pages_stay_under_the_limit_and_list_every_job_once(by_id):
    site = Pipeline()
    before, array, after = site.qsub(), site.qsub("-J", "1-4000"), site.qsub()
    query = {"ids": [str(before), "99", f"{array}[]", str(after)]} if by_id else {}
    pages = [site.page(members=True, full=True, **query)]
    while pages[-1].next:
        pages.append(site.page(members=True, full=True, after=pages[-1].next, **query))
    assert len(pages) > 1 and all(len(msgspec.json.encode(page)) <= limits.REPLY_BYTES for page in pages)
    ids = [job.id.partition(".")[0] for page in pages for job in page.jobs]
    assert ids == ["1", "2[]", *(f"2[{index}]" for index in range(1, 4001)), "3"]
    assert sum(len(page.refusals) for page in pages) == by_id


def test_another_user_sees_a_job_but_not_its_command_or_environment():
    site = Pipeline()
    site.submit([JobRequest(command=["login", "hunter2"], variables={"TOKEN": "hunter2"}, submit_arguments="hunter2")])
    assert "hunter2" in repr(site.page("alice", full=True))
    assert "hunter2" not in repr(site.page("bob", full=True)) + raw_lml(site.picture)


@pytest.fixture
def document():
    site = Pipeline(nodes=["gpu1:ncpus=8:ngpus=1", "n2:ncpus=8"])
    site.end(site.qsub(), status=1)
    site.qsub("-l", "select=3:ncpus=4", "-N", ODD_NAME)
    site.qsub("-J", "1-5%2")
    site.qsub("-h")
    return raw_lml(site.picture)


def test_lml_is_valid_against_its_schema(document):
    if not SCHEMA.exists():
        pytest.skip("the LML schema is not beside the project")
    etree.XMLSchema(file=str(SCHEMA)).assertValid(etree.fromstring(document.encode()))


def test_lml_keeps_to_the_lines_that_llview_reads(document):
    element = r'</?(objects|information|info|lml:lgui)>|<info oid="\w+" type="short">'
    patterns = (
        element,
        r'<object id="(?!gpu)\w+" name="[^\s"]+" type="\w+"/>',
        r' <data key="\w+" value="[^">]*(?<!=)"/>',
    )
    assert [line for line in document.splitlines()[2:] if not re.fullmatch("|".join(patterns), line)] == []
    assert "!--" not in document


def test_lml_says_what_runs_where(document):
    infos = [
        {data.get("key"): data.get("value") for data in info}
        for info in etree.fromstring(document.encode()).iter("info")
    ]
    jobs = {info["step"]: info for info in infos if "step" in info}
    assert (jobs["2"]["name"], jobs["2"]["vnodelist"], jobs["2"]["totalcores"]) == (ODD_NAME, "(gpu1,8)(n2,4)", "12")
    states = {step: (job["state"], job["reason"]) for step, job in jobs.items()}
    assert states == {
        "1": ("Failed", "None"),
        "2": ("Running", "None"),
        "30000000001": ("Running", "None"),
        "30000000002": ("Running", "None"),
        "3": ("Pending", "JobArrayTaskLimit"),
        "4": ("Pending", "JobHeldUser"),
    }
