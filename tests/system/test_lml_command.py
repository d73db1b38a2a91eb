import json
import os
import subprocess

import pytest
from lxml import etree

from batchbus import JobRequest
from batchbus.messages.api.lml import LmlPage
from tests.cluster import CASES, Cluster, until


@pytest.fixture(scope="module")
def lone_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("lml")) as cluster:
        yield cluster


def names(text, kind):
    return etree.fromstring(text.encode()).xpath(f"//object[@type='{kind}']/@name")


def test_a_request_comes_on_standard_input_and_runs_nothing(cluster):
    others = sorted((CASES / "lml").glob("adapter-*.xml"))
    request = (CASES / "lml/request.xml").read_text().replace("^(a+)+lice$", "zoe")
    text = cluster.run("batchbus", "lml", "--request", "-", "--merge", *others, input=request).stdout
    assert [row[0].get("value") for row in etree.fromstring(text.encode()).iter("row")] == ["zoe"]
    assert {"n1", "n2", "far.n2", "far9"} <= set(names(text, "node"))
    assert list(cluster.work.iterdir()) == []


def test_a_refused_request_is_answered_as_ptp_expects(cluster):
    result = cluster.run("batchbus", "lml", "--request", "-", input="<html/>", status=1)
    assert names(result.stdout, "system") == ["error"]
    assert "not LML" in result.stderr


def test_views_as_json(cluster):
    text = json.loads(cluster.run("batchbus", "lml", "--views", "--json").stdout)["lml"]
    assert etree.fromstring(text.encode()).xpath("table/@contenttype") == ["jobs", "jobs", "users", "queues"]


async def test_a_document_of_many_pages_reaches_the_command_and_the_client(lone_cluster):
    # Names that do not compress fill more than one packed page.
    jobs = [JobRequest(script="", name=os.urandom(110).hex(), hold=True) for _ in range(7000)]
    async with lone_cluster.client() as client:
        await client.submit_many(jobs)
        assert (await client.request("lml", {"packed": True}, LmlPage)).next
        texts = await client.lml(), lone_cluster.run("batchbus", "lml").stdout
    for text in texts:
        assert {job.name for job in jobs} <= set(etree.fromstring(text.encode()).xpath("//data[@key='name']/@value"))


def test_the_drop_folder_outlasts_an_outage(lone_cluster):
    folder, errors = lone_cluster.work / "drop", lone_cluster.work / "errors"
    command = ["batchbus", "lml", "--llview", folder, "--every", "1"]
    with open(errors, "w") as file:
        writer = subprocess.Popen(command, env=lone_cluster.env | {"BATCHBUS_TIMEOUT": "0.2"}, stderr=file)
    try:
        until((folder / "datafiles.xml.ready").exists)
        lone_cluster.stop()
        until(lambda: "will be tried again" in errors.read_text())
        job_id = lone_cluster.start(again=True).qsub("-h", script="true")
        until(lambda: job_id.partition(".")[0] in names((folder / "jobs_LML.xml").read_text(), "job"))
    finally:
        writer.kill()
        writer.wait()
