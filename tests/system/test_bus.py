"""The streams and the public subjects, on a real server."""

import asyncio
import json
import math
import os
import re
import socket
import subprocess
import sys
import time

import pytest
import pytest_asyncio
from msgspec.structs import replace

from batchbus import JobRequest, Refused, limits
from batchbus.bus.catalog_kv import read_catalog
from batchbus.bus.event_log import Batch, Stream
from batchbus.bus.jetstream import create_stream
from batchbus.bus.snapshots import Snapshot
from batchbus.client.node_requests import NodeRequests
from batchbus.messages.events import CatalogChanged, Submitted
from batchbus.messages.formats import BrokenStore
from batchbus.messages.job_batch import Packer
from batchbus.messages.verbs import VERBS
from batchbus.model.job import Origin, Spec
from batchbus.model.request import Request
from batchbus.paths import SocketAddress
from batchbus.service.health import Vitals
from batchbus.site.compiler import compile_site
from batchbus_admin.launcher.server_binary import find_server
from batchbus_router.commit_log import CommitLog
from batchbus_router.disk import Disk
from tests.cluster import ME, ROOT, connected, until


@pytest_asyncio.fixture
async def bare(cluster, tmp_path):
    """A server of its own with no permissions and tiny messages, and a stream on it."""
    config = json.loads((cluster.folder / "nats/nats.conf").read_text())
    config |= {"port": -1, "ports_file_dir": str(tmp_path), "max_payload": 4096}
    del config["accounts"], config["system_account"]
    config["jetstream"]["store_dir"] = str(tmp_path)
    (tmp_path / "nats.conf").write_text(json.dumps(config))
    with subprocess.Popen(
        [find_server(), "-c", tmp_path / "nats.conf"], cwd=cluster.folder / "nats", stderr=subprocess.DEVNULL
    ) as server:
        try:
            ports = json.loads(until(lambda: "".join(path.read_text() for path in tmp_path.glob("*.ports"))))
            async with connected(replace(cluster.credential("router"), servers=ports["nats"])) as bus:
                await create_stream(bus, "S", deny_delete=False)
                yield bus
        finally:
            server.kill()


async def read_all(bus):
    events = []
    stream = Stream(bus, "S", str, lambda batch: events.extend(batch.events))
    async with asyncio.TaskGroup() as group:
        following = group.create_task(stream.follow())
        await stream.catch_up()
        following.cancel()
    return events


async def test_of_two_writers_at_one_position_only_one_gets_in(bare):
    writers = [Stream(bare, "S", str, lambda batch: None) for _ in range(2)]
    following = [asyncio.create_task(writer.follow()) for writer in writers]
    stored = await asyncio.gather(
        *(writer.append(Batch(0, [name])) for writer, name in zip(writers, "ab", strict=True))
    )
    assert sorted(stored) == [False, True] and await read_all(bare) == ["ab"[stored.index(True)]]
    for task in following:
        task.cancel()


async def test_a_batch_larger_than_a_message_is_whole_or_absent(bare):
    writer = Stream(bare, "S", str, lambda batch: None)
    assert await writer.append(Batch(0, ["a" * 20_000]))
    cut_short = asyncio.create_task(writer.append(Batch(0, ["b" * 2_000_000])))
    await writer.reach(writer.position + 2)
    cut_short.cancel()
    following = asyncio.create_task(writer.follow())
    while not await writer.append(Batch(0, ["c"])):
        pass
    following.cancel()
    assert await read_all(bare) == ["a" * 20_000, "c"]


async def test_a_hole_stops_the_reader(bare):
    writer = Stream(bare, "S", str, lambda batch: None)
    for name in "abc":
        await writer.append(Batch(0, [name]))
    await bare.jetstream("$JS.API.STREAM.MSG.DELETE.S", b'{"seq": 2}')
    with pytest.raises(BrokenStore, match="has a hole from 2 to 2"):
        await Stream(bare, "S", str, lambda batch: None).follow()


async def test_submits_that_arrive_together_share_an_append(cluster):
    async with connected(cluster.credential("router")) as bus, cluster.client() as client:
        before = await bus.jetstream("$JS.API.STREAM.INFO.ADMITTED")
        ids = await asyncio.gather(*(client.submit(JobRequest(script="", hold=True)) for _ in range(200)))
        after = await bus.jetstream("$JS.API.STREAM.INFO.ADMITTED")
        await client.delete(*ids)
    assert after["state"]["last_seq"] - before["state"]["last_seq"] < 100


async def test_the_catalog_is_in_the_bucket(cluster):
    async with connected(cluster.credential("planner")) as bus:
        catalog = await read_catalog(bus, 1)
    assert (catalog.name, len(catalog.resources), catalog.resources["mem"].type) == ("test", 50, "size")


def test_the_server_syncs_every_write_listens_on_loopback_and_demands_tls(cluster):
    assert json.loads((cluster.folder / "nats/nats.conf").read_text())["jetstream"]["sync_interval"] == "always"
    (listening,) = [c.laddr for c in cluster.process("nats-server").net_connections() if c.status == "LISTEN"]
    assert listening.ip == "127.0.0.1"
    with socket.create_connection(listening) as connection:
        info = json.loads(connection.makefile().readline().removeprefix("INFO"))
    assert info["tls_required"] and info["auth_required"]
    secrets = [
        cluster.folder,
        cluster.folder / "nats/nats.conf",
        cluster.folder / "gate.sock",
        *cluster.folder.glob("credentials/router*"),
    ]
    assert [path for path in secrets if path.stat().st_mode & 0o077] == []


MALFORMED = [
    b"{",
    b"[]",
    b"\xff\xfe",
    b'{"jobs": 3}',
    b'{"nosuch": 1}',
    b'{"ids": ["\xff"]}',
    b"[" * 100_000,
    b" " * (limits.REQUEST_BYTES + 1),
]


@pytest.mark.parametrize("verb", VERBS)
async def test_a_malformed_message_gets_an_answer_that_names_the_cause(cluster, verb):
    async with connected(cluster.credential(f"user-{ME}")) as bus:
        to_nodes = NodeRequests(bus)
        for message in MALFORMED:
            if verb == "channel":
                reply = await to_nodes.request(bus.credential.requests, "n1", message, 30)
            else:
                reply = await bus.request(f"{bus.credential.requests}.{verb}", message, 30)
            error = json.loads(reply)["error"]
            assert error["code"] in ("bad_message", "too_large") and error["message"]


@pytest.mark.parametrize("fields", [{"priority": 10**30}, {"resources": {"ncpus": 10**30}}, {"start_after": 10**30}])
async def test_a_huge_number_is_refused_by_name(cluster, fields):
    async with cluster.client() as client:
        with pytest.raises(Refused, match=str(10**30)):
            await client.submit(JobRequest(script="", **fields))


def test_the_gate_answers_any_line(cluster):
    with socket.socket(socket.AF_UNIX) as connection, SocketAddress(str(cluster.folder / "gate.sock")) as address:
        connection.connect(address)
        file = connection.makefile("rwb")
        for line, code in [
            (b"", "bad_message"),
            (b"\xff {}", "bad_message"),
            (b"jobs " + b"x" * (9 << 20), "too_large"),
            (b"jobs", None),
        ]:
            file.write(line + b"\n")
            file.flush()
            assert json.loads(file.readline()).get("error", {}).get("code") == code


@pytest.mark.parametrize("heading", ["With nats-py and json", "With batchbus.Client"])
def test_the_examples_in_the_docs_submit_a_job_and_hear_that_it_finished(cluster, heading):
    section = (ROOT / "docs/api.md").read_text().partition(f"## {heading}\n")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    assert "batchbus" in heading or ("import batchbus" not in example and "from batchbus" not in example)
    credential = os.fspath(cluster.folder / f"credentials/user-{ME}.json")
    printed = cluster.run(sys.executable, "-c", example, credential).stdout
    assert re.fullmatch(r"\d+\.test finished with exit status 0\n", printed)
    assert (cluster.work / "hello.out").read_text().endswith(f"hello from {printed.split()[0]}\n")


@pytest_asyncio.fixture
async def routers(bare, monkeypatch):
    """Two recorders, each with the task that commits for it. The first has just written."""
    await create_stream(bare, "ADMITTED")
    commit_logs = [CommitLog(bare, Snapshot(), Vitals(bare), Disk()) for _ in range(2)]
    tasks = [asyncio.create_task(work) for r in commit_logs for work in (r.commit(), r.admitted.follow())]
    await commit_logs[1].admitted.catch_up()
    await commit_logs[0].store(one_job("first"))
    await commit_logs[1].admitted.reach(1)
    monkeypatch.setattr("batchbus.bus.event_log._LATELY_SECONDS", math.inf)  # However slow the machine is.
    yield commit_logs, tasks[::2]
    for task in tasks:
        task.cancel()


def one_job(key):
    packer = Packer()
    packer.add(Spec(key), Request("workq", []), None, b"{}")
    return Submitted(Origin(ME, key, time.time()), 0, packer.bundle, 0)


async def test_a_router_has_its_commands_written_by_the_last_writer_and_each_only_once(routers):
    (writer, other), _ = routers
    asked = [(other, "a"), (other, "b"), (writer, "b"), (other, "first")]
    a, b, again, first = await asyncio.gather(*(router.store(one_job(key)) for router, key in asked))
    assert (first.first, {a.first, b.first}, again.first, other.ledger.last_id) == (1, {2, 3}, b.first, 3)
    assert other.admitted.rival() == writer.admitted.writer


async def test_a_router_writes_for_itself_when_the_last_writer_has_stopped(routers):
    (_, other), (writing, _) = routers
    assert other.admitted.rival()
    writing.cancel()
    assert (await other.store(one_job("a"))).first == 2
    assert other.admitted.rival() is None


async def test_a_router_that_catches_up_after_the_retry_window_does_not_store_a_request_again(routers):
    (writer, paused), (_, committing) = routers
    committing.cancel()
    storing = asyncio.create_task(paused.store(one_job("a")))
    await asyncio.sleep(0)
    later = replace(job := one_job("b"), first=3, origin=replace(job.origin, time=time.time() + 86400))
    assert await writer.admitted.append(Batch(time.time(), [replace(one_job("a"), first=2), later]))
    assert (await asyncio.wait_for(storing, 10)).first == 2


def cap_waiting_jobs(commit_log, most):
    site = compile_site(f'[[quotas]]\nname = "cap"\nwaiting = {most}')
    commit_log.state.apply(CatalogChanged(site, ME), 0)


async def test_a_submit_under_a_cap_is_not_handed_over(routers):
    (_, other), _ = routers
    cap_waiting_jobs(other, 2)
    assert (await other.store(one_job("a"))).first == 2 and other.admitted.rival() is None
    with pytest.raises(Refused, match="2 waiting jobs"):
        await other.store(one_job("b"))


async def test_a_submit_that_the_other_router_may_yet_store_is_not_refused(routers):
    (writer, other), (writing, _) = routers
    writing.cancel()
    storing = asyncio.create_task(other.store(one_job("a")))
    writer._work.clear()
    await writer._work.wait()
    cap_waiting_jobs(other, 0)
    assert (await storing).first == 2
