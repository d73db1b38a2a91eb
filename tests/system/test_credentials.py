"""What each kind of credential can do on the bus, and what it cannot."""

import asyncio
import json
import math
import socket
import ssl
import stat
from contextlib import contextmanager
from urllib.parse import urlsplit

import msgspec
import pytest

from batchbus import Client, Refused, api, limits
from batchbus.messages import subjects
from batchbus.messages.credential import Credential
from batchbus.paths import SocketAddress
from tests.cluster import ME, Cluster, until


class Raw:
    """The NATS protocol on a bare socket."""

    def __init__(self, credential):
        address = urlsplit(credential.servers[0])
        plain = socket.create_connection((address.hostname, address.port), timeout=20)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.makefile("rb").readline()
        self.socket = ssl.create_default_context(cadata=credential.ca).wrap_socket(
            plain, server_hostname=address.hostname
        )
        self.lines = self.socket.makefile("rb")
        login = {"user": credential.user, "pass": credential.password, "verbose": False, "headers": True}
        self.greeting = self.send(b"CONNECT %b\r\n" % json.dumps(login).encode())

    def send(self, data):
        """Gives all that the server says before it has dealt with this."""
        self.socket.sendall(data + b"PING\r\n")
        return b"".join(iter(lambda: self.lines.readline().replace(b"PONG\r\n", b""), b"")).decode()

    def publish(self, subject, payload=b"", reply=b""):
        return self.send(b"PUB %b %b %d\r\n%b\r\n" % (subject.encode(), reply, len(payload), payload))

    def subscribe(self, subject):
        return self.send(f"SUB {subject} {abs(hash(subject))}\r\n".encode())

    def ask(self, subject, inbox, message):
        self.subscribe(inbox)
        payload = json.dumps(message).encode()
        self.socket.sendall(b"PUB %b %b %d\r\n%b\r\n" % (subject.encode(), inbox.encode(), len(payload), payload))
        while not self.lines.readline().startswith(b"MSG"):
            pass
        return json.loads(self.lines.readline())


@contextmanager
def raw(credential):
    connection = Raw(credential)
    with connection.socket, connection.lines:
        yield connection


def issue(cluster, *words):
    return Credential.read(cluster.work / cluster.run("batchbus", "credentials", "issue", *words).stdout.strip())


def test_a_credential_works_from_a_raw_socket_at_once_and_stops_working_once_revoked(tmp_path):
    with socket.create_server(("127.0.0.2", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    with Cluster(tmp_path, options=["--listen", address]) as cluster:
        before = cluster.children()
        credential = issue(cluster, "user", ME, "--label", "laptop", "--out", "copy.json")
        assert credential.servers == [f"tls://{address}"]
        assert stat.S_IMODE((cluster.work / "copy.json").stat().st_mode) == 0o600
        assert f"user-{ME}+laptop" in cluster.run("batchbus", "credentials", "list").stdout
        with raw(credential) as connection:
            job = {"workdir": str(cluster.work), "jobs": [{"command": ["true"]}]}
            (job_id,) = connection.ask(f"{credential.requests}.submit", f"{credential.inbox}.1", job)["ids"]
            assert cluster.finished(job_id)["Exit_status"] == 0
            cluster.run("batchbus", "credentials", "revoke", credential.user)
            assert b"MSG" not in connection.lines.read()  # Which returns once the server has hung up.
        with raw(credential) as connection:
            assert "Authorization Violation" in connection.greeting
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0 and cluster.children() == before
        assert "laptop" not in cluster.run("batchbus", "credentials", "list").stdout


def test_a_copy_of_a_credential_touches_no_other_file(cluster):
    (cluster.work / "copy.json.new").write_text("mine")
    issue(cluster, "user", "careful", "--out", "copy.json")
    assert sorted(path.name for path in cluster.work.iterdir()) == ["copy.json", "copy.json.new"]


async def test_a_client_says_so_when_its_credential_is_revoked(cluster):
    async with cluster.client("leaver") as client:
        await client.status()
        cluster.run("batchbus", "credentials", "revoke", "user-leaver")
        with pytest.raises(Refused, match="has been revoked"):
            await client.status()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["issue", "user", "../x"], "cannot name a credential"),
        (["issue", "user", ""], "cannot name a credential"),
        (["issue", "node", "n1"], "node-n1 exists"),
        (["issue", "user", "x", "--managers"], "is for a gate"),
        (["issue", "user", "x", "--out", "nosuch/x"], "no folder"),
        (["revoke", "node-n11"], "did you mean node-n1?"),
        (["revoke", "admin"], "cannot be revoked"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cluster, words, message):
    before = cluster.run("batchbus", "credentials", "list").stdout
    result = cluster.run("batchbus", "credentials", *words, status=None)
    assert result.returncode and message in result.stderr
    assert cluster.run("batchbus", "credentials", "list").stdout == before


def test_a_node_and_a_service_join_with_credentials_of_their_own(own_cluster, tmp_path):
    cluster, elsewhere = own_cluster, {"BATCHBUS_DIR": str(tmp_path / "cluster")}
    node, router = (
        cluster.folder / f"credentials/{issue(cluster, *w).user}.json" for w in (("node", "far"), ("router", "b"))
    )
    cluster.stop_service("router")
    cluster.serve("router", BATCHBUS_CREDENTIAL=str(router), **elsewhere)
    cluster.serve("agent", BATCHBUS_CREDENTIAL=str(node), **elsewhere)
    assert cluster.finished(cluster.shell("true", "-l", "host=far"))["exec_host"] == "far/0"
    for service, more, message in (
        ("agent", {"BATCHBUS_NODE": "n1"}, "credential of node far"),
        ("planner", {}, "for a node"),
    ):
        refused = cluster.run("batchbus", "serve", service, env={"BATCHBUS_CREDENTIAL": str(node)} | more, status=1)
        assert message in refused.stderr


PUBLISHING = [
    f"{subjects.requests('victim')}.submit",
    f"{subjects.gate_requests('gate', True)}.victim.submit",
    f"{subjects.gate_requests('gate-kiosk', True)}.root.apply",
    f"{subjects.user_inbox('victim')}.x",
    *(subjects.node("n1", kind) for kind in ("orders", "results", "heartbeat", "grants")),
    f"{subjects.requests('victim')}.{subjects.channel_verb('n1')}",
    f"{subjects.channel_inbox(subjects.user_inbox('victim'), 'n1')}.x",
    f"{subjects.channel_inbox(subjects.gate_inbox('gate'), 'n1')}.x",
    *map(subjects.stream, (subjects.ADMITTED, subjects.PLANNED, subjects.DECIDED)),
    *(f"$JS.API.{call}" for call in ("STREAM.MSG.GET.DECIDED", "CONSUMER.CREATE.ADMITTED.x", "STREAM.DELETE.DECIDED")),
    "$KV.CATALOG.site",
    "$SYS.REQ.SERVER.PING",
    subjects.ROLL_CALL,
]
SUBSCRIBING = [
    *(">", "batchbus.>", "$JS.>", "$KV.>", "batchbus.stream.*", "batchbus.api.>", "batchbus.inbox.*.>"),
    f"{subjects.user_inbox('victim')}.>",
    f"{subjects.gate_inbox('gate')}.>",
    f"{subjects.service_inbox('router')}.>",
    *(subjects.node(node, kind) for node in ("n1", "*") for kind in ("orders", "grants")),
    *subjects.request_patterns(subjects.channel_verb("n1")),
    f"{subjects.channel_inbox(subjects.user_inbox('victim'), 'rogue')}.>",
]


@pytest.mark.parametrize("words", [("user", "snoop"), ("node", "rogue"), ("gate", "kiosk")], ids=lambda words: words[0])
def test_a_credential_reaches_nothing_that_is_not_its_own(cluster, words):
    with raw(issue(cluster, *words)) as connection:
        assert [subject for subject in PUBLISHING if "Permissions Violation" not in connection.publish(subject)] == []
        assert [
            subject for subject in SUBSCRIBING if "Permissions Violation" not in connection.subscribe(subject)
        ] == []


def test_a_service_answers_only_into_the_senders_own_inbox(cluster):
    credential, before = issue(cluster, "user", "forger"), cluster.run("qselect", "-x").stdout
    replies = [f"{subjects.user_inbox('forger2')}.x", subjects.stream("ADMITTED"), subjects.node("n1", "orders"), ""]

    def ignored():
        return sum("not in the sender's inbox" in line["event"] for line in cluster.log("router"))

    count = ignored()
    with raw(credential) as connection:
        for reply in replies:
            connection.publish(f"{credential.requests}.submit", b'{"jobs": [{"command": ["true"]}]}', reply.encode())
    until(lambda: ignored() == count + len(replies))
    assert cluster.run("qselect", "-x").stdout == before


@pytest.mark.parametrize(("verb", "service"), [("check", "router"), ("status", "aggregator")])
def test_no_byte_in_a_reply_subject_or_header_deafens_a_service(cluster, verb, service):
    credential, before = issue(cluster, "user", f"noisy-{verb}"), len(cluster.log(service))
    subject, inbox = f"{credential.requests}.{verb}".encode(), credential.inbox.encode()
    tails = [b"a%cb" % byte for byte in range(256)] + [b"", b".", b">", b"*", b"\x0c7", b"\x0b", b"x" * 3900]
    headers = [
        b"xx",
        b"NATS/1.0 503\r\n\r\n",
        b"NATS/1.0\r\n\xff:\xff\r\n\r\n",
        b"NATS/1.0 \xff",
        b"NATS/1.0\r\n:\r\n\r\n",
    ]
    lines = [b"PUB %b %b.%b 0\r\n\r\n" % (subject, inbox, tail) for tail in tails]
    lines += [
        b"HPUB %b %b.%b %d %d\r\n%b\r\n" % (subject, inbox, r, len(h), len(h), h)
        for h in headers
        for r in (b"h", b"\x0c")
    ]
    for line in lines:
        with raw(credential) as connection:
            connection.send(line)
    with raw(credential) as connection:
        assert (
            connection.ask(subject.decode(), f"{credential.inbox}.1", {"nosuch": 1})["error"]["code"] == "bad_message"
        )
    assert {line["event"].partition(":")[0] for line in cluster.log(service)[before:]} == {"request ignored"}


def test_a_node_cannot_end_anothers_job_or_break_a_service_with_its_reports(own_cluster):
    cluster, credential = own_cluster, issue(own_cluster, "node", "rogue")
    job_id = cluster.shell("until [ -e go ]; do sleep 0.02; done; exit 5")
    until(lambda: cluster.job(job_id)["job_state"] == "R")
    before, attempt = cluster.children(), [int(job_id.partition(".")[0]), -1, 1]
    reports = [
        {"incarnation": "", "declared": {"ncpus": "0"}},
        {"incarnation": "other", "declared": {"ncpus": "-1"}},
        {"incarnation": "", "declared": {"ncpus": "0"}, "holding": [[attempt, 2**64 - 1]]},
        {"incarnation": "", "declared": {"ncpus": "0"}, "holding": [[attempt, 0, 0, math.nan]]},
        {"incarnation": "", "results": [[attempt, {"cause": "exit", "exit_status": 0, "fault": "x"}]]},
        {"incarnation": "", "leaving": True},
    ]
    with raw(credential) as connection:
        for payload in (b"\xc1", b"\x91" * 100_000, *map(msgspec.msgpack.encode, reports)):
            connection.publish(subjects.node("rogue", "heartbeat"), payload)
    until(lambda: "rogue" in cluster.run("pbsnodes", "-l").stdout)
    (cluster.work / "go").touch()
    assert cluster.finished(job_id)["Exit_status"] == 5 and cluster.children() == before


def test_a_gate_vouches_for_managers_only_if_it_was_issued_for_that(lab, people):
    job_id = people.alice.run(lab, "qsub", "-h", "-v", "TOKEN=SECRET", "--", "true").stdout.strip()
    for name, flags in (("kiosk", []), ("office", ["--managers"])):
        host = {"BATCHBUS_DIR": str(people.public_folder())}
        path = lab.folder / f"credentials/{issue(lab, 'gate', name, *flags).user}.json"
        gate = lab.serve("gate", BATCHBUS_CREDENTIAL=str(path), **host)
        until(lambda host=host: lab.run("qstat", env=host, status=None).returncode == 0)
        people.bob.run(None, "qsub", "-W", "block=true", "--", "true", env=host)
        assert ("SECRET" in lab.run("qstat", "-f", job_id, env=host).stdout) == bool(flags)
        lab.run("pbsnodes", "-r", "n1", env=host, status=0 if flags else 159)
        assert ("does not vouch" in lab.run("qalter", "-N", "x", "1", env=host, status=None).stderr) != bool(flags)
        people.carol.run(None, "qdel", job_id, env=host, status=0 if flags else 159)
        gate.terminate()


def test_a_gate_with_a_users_credential_gives_that_user_the_commands_on_another_host(cluster, tmp_path):
    laptop = {"BATCHBUS_DIR": str(tmp_path / "laptop")}
    gate = cluster.serve("gate", BATCHBUS_CREDENTIAL=str(cluster.folder / f"credentials/user-{ME}.json"), **laptop)
    until((tmp_path / "laptop/gate.sock").exists)
    cluster.run("qsub", "-W", "block=true", "--", "true", env=laptop)
    gate.terminate()


def test_qdel_all_takes_the_jobs_of_the_credentials_user_and_not_of_the_local_one(cluster, tmp_path):
    laptop, path = {"BATCHBUS_DIR": str(tmp_path)}, f"credentials/{issue(cluster, 'user', 'traveller').user}.json"
    gate = cluster.serve("gate", BATCHBUS_CREDENTIAL=str(cluster.folder / path), **laptop)
    until((tmp_path / "gate.sock").exists)
    local, own = cluster.qsub("-h"), cluster.run("qsub", "-h", env=laptop).stdout.strip()
    cluster.run("qdel", "all", env=laptop)
    assert [cluster.job(job)["job_state"] for job in (local, own)] == ["H", "F"]
    cluster.run("qdel", local)
    gate.terminate()


async def test_one_user_cannot_take_all_of_a_gates_connections_or_a_services_requests(lab, people):
    connections = [socket.socket(socket.AF_UNIX) for _ in range(limits.GATE_CONNECTIONS + 1)]
    with SocketAddress(str(lab.folder / "gate.sock")) as address:
        for connection in connections:
            connection.connect(address)
    assert "connections to the gate" in connections[-1].makefile().readline()
    job_id = people.alice.run(lab, "qsub", "-h", "--", "true").stdout.strip()
    for connection in connections:
        connection.close()
    async with Client(lab.folder / "credentials/user-root.json", timeout=0) as client:
        wait = "wait", api.Wait(ids=[job_id]), api.Waited
        waits = [asyncio.create_task(client.request(*wait)) for _ in range(limits.OPEN_REQUESTS + 1)]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        assert "requests open" in str(done.pop().exception())
        people.alice.run(lab, "qstat", job_id)
        people.alice.run(lab, "qdel", job_id)
        await asyncio.gather(*waits, return_exceptions=True)
