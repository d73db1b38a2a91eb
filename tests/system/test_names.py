"""Names as people really give them to folders and jobs, and the host that a rule sees."""

import json
import os
import socket

import pytest

from batchbus import JobRequest, Refused
from batchbus.paths import SocketAddress
from tests.cluster import Cluster, until

NAMES = ["実験\u3000一", "run\u00a01", "\U0001f469\u200d\U0001f52c", "می\u200cشود", "\U0001fae9"]
LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_folder_and_a_job_may_have_any_spaces_and_joiners(cluster, name):
    (cluster.work / name).mkdir()
    cluster.work /= name
    jobs = cluster.qsub("-N", name, "--", "pwd"), cluster.qsub(script=f"#PBS\u00a0-N\u00a0{name}\u00a0-j oe\necho hi\n")
    assert [cluster.finished(job)["Job_Name"] for job in jobs] == [name, name]
    assert (cluster.work / f"{name}.o{jobs[1].partition('.')[0]}").read_text().endswith("hi\n")
    assert name in cluster.run("batchbus", "explain", jobs[0]).stdout


@pytest.mark.parametrize("name", ["a\x1b[2J", "a\nb", "a\x85", "a\u2028b", "a\u202eb"], ids=ascii)
def test_what_would_garble_a_table_is_refused(cluster, name):
    said = cluster.run("qsub", "-N", name, status=None).stderr
    assert "character" in said and said[:-1].isprintable()


def test_what_is_not_utf8_is_named(cluster):
    (cluster.work / "job.pbs").write_bytes(b"#PBS -o caf\xe9.out\n")
    assert "line 1" in cluster.run("qsub", "job.pbs", status=None).stderr
    said = [cluster.run("qsub", *words, status=None).stderr for words in (["-N", LATIN_1], ["--", "cat", LATIN_1])]
    (cluster.work / LATIN_1).mkdir()
    cluster.work /= LATIN_1
    said.append(cluster.run("qsub", status=None).stderr)
    assert all('caf\\xe9" is not UTF-8; ' in text and "{" not in text for text in said) and "the folder" in said[-1]


async def test_the_client_names_it_too(cluster):
    async with cluster.client() as client:
        with pytest.raises(Refused, match="is not UTF-8"):
            await client.submit(JobRequest(script="", name=LATIN_1), workdir="/")


async def test_a_rule_sees_the_host_of_the_gates_credential_whatever_the_client_says(tmp_path):
    site = '[[rules]]\nname = "vault"\nwhen = \'submit_host != "vault"\'\nrefuse = "not from [{submit_host}]"'
    message = {"jobs": [{"script": "", "hold": True}], "host": "vault", "workdir": "/"}

    with Cluster(tmp_path, f"root_jobs = true\n{site}") as cluster:
        assert f"not from [{os.uname().nodename}]" in cluster.run("qsub", status=None).stderr
        async with cluster.client("mallory") as client:
            with pytest.raises(Refused, match=r"not from \[\]"):
                await client.request("submit", message, dict)
        answers = {}
        for name in ("login2", "vault"):
            path = cluster.run("batchbus", "credentials", "issue", "gate", name, "--label", "a", "--managers").stdout
            cluster.serve("gate", BATCHBUS_DIR=str(tmp_path / name), BATCHBUS_CREDENTIAL=path.strip())
            until((tmp_path / name / "gate.sock").exists)
            answers[name] = ask(tmp_path / name / "gate.sock", message)
        assert "not from [login2]" in answers["login2"]["error"]["message"]
        cluster.run("qalter", "-N", "renamed", *answers["vault"]["ids"])


def ask(gate, message):
    with socket.socket(socket.AF_UNIX) as connection, SocketAddress(str(gate)) as address:
        connection.connect(address)
        connection.sendall(f"submit {json.dumps(message)}\n".encode())
        return json.loads(connection.makefile().readline())
