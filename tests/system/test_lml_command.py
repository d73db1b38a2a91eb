import json
import os
import subprocess

from lxml import etree

from batchbus import JobRequest
from tests.cluster import CASES, until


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


async def test_a_document_of_many_pages_reaches_the_command_and_the_client(own_cluster):
    # Names that do not compress fill more than one packed page.
    jobs = [JobRequest(script="", name=os.urandom(110).hex(), hold=True) for _ in range(7000)]
    async with own_cluster.client() as client:
        await client.submit_many(jobs)
        texts = await client.lml(), own_cluster.run("batchbus", "lml").stdout
    for text in texts:
        assert etree.fromstring(text.encode()).xpath("//data[@key='name']/@value")[:-1] == [job.name for job in jobs]


def test_the_drop_folder_outlasts_an_outage(own_cluster):
    folder, errors = own_cluster.work / "drop", own_cluster.work / "errors"
    command = ["batchbus", "lml", "--llview", folder, "--every", "1"]
    with open(errors, "w") as file:
        writer = subprocess.Popen(command, env=own_cluster.env | {"BATCHBUS_TIMEOUT": "0.2"}, stderr=file)
    try:
        until((folder / "datafiles.xml.ready").exists)
        own_cluster.stop()
        until(lambda: "will be tried again" in errors.read_text())
        own_cluster.start(again=True).qsub("-h", script="true")
        until(lambda: names((folder / "jobs_LML.xml").read_text(), "job") == ["1"])
    finally:
        writer.kill()
        writer.wait()
