import re

import pytest
from lxml import etree

from batchbus_aggregator.lml.raw import raw_lml
from tests.cluster import ROOT
from tests.pipeline import Pipeline

SCHEMA = ROOT.parent / "shared/outside/lml-schema/lgui.xsd"
ODD_NAME = 'a<b>&"c" <!-- é='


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
