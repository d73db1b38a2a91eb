"""batchbus logs shows a job's output at any time, to its owner alone."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from contextlib import aclosing, contextmanager, suppress
from subprocess import PIPE

import psutil
import pytest

from batchbus import Refused, api
from batchbus.messages import subjects
from batchbus.refusal import Code
from batchbus_agent.channel.serving import CHANNELS_PER_USER
from tests.cluster import ME, Cluster, alive, connected, until

MIB = 1 << 20


def after(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


def logs(cluster, *words, **more):
    return cluster.run("batchbus", "logs", *words, **more)


@contextmanager
def reading(cluster, *words, **env):
    with subprocess.Popen(["batchbus", "logs", *words], env=cluster.env | env, stdout=PIPE, stderr=PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def readers(cluster):
    found = []
    for process in psutil.Process(cluster.launcher.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "batchbus_agent.channel.output_reader" in process.cmdline():
                found.append(process)
    return found


def finished(cluster, line, *options):
    job_id = cluster.shell(line, *options)
    cluster.finished(job_id)
    return job_id


def test_a_job_is_shown_while_it_waits_runs_and_has_finished(cluster):
    job_id = cluster.shell(f"echo one; echo bad >&2; touch began; {after('go')}; echo two", "-h")
    waiting = logs(cluster, job_id)
    assert waiting.stdout == "" and "is waiting" in waiting.stderr and "held" in waiting.stderr.lower()
    cluster.run("qrls", job_id)
    until((cluster.work / "began").exists)
    assert len(list(cluster.work.glob("*.running"))) == 2
    assert (logs(cluster, job_id).stdout, logs(cluster, "--stderr", job_id).stdout) == ("one\n", "bad\n")
    (cluster.work / "go").touch()
    cluster.finished(job_id)
    assert logs(cluster, job_id).stdout == logs(cluster, "-f", job_id).stdout == "one\ntwo\n"
    until(lambda: not readers(cluster))


@pytest.mark.parametrize("options", [[], ["-k", "d"], ["-R", "oe"]], ids=" ".join)
def test_following_waits_for_the_start_and_shows_nothing_of_an_earlier_job(cluster, options):
    (cluster.work / "out").write_text("of an earlier job\n")
    job_id = cluster.shell(f"echo one; {after('go')}; echo two", "-h", "-o", "out", *options)
    with reading(cluster, "-f", job_id) as process:
        assert b"is waiting" in process.stderr.readline()
        cluster.run("qrls", job_id)
        assert process.stdout.readline() == b"one\n"
        (cluster.work / "go").touch()
        assert (process.stdout.read(), process.stderr.read(), process.wait()) == (b"two\n", b"", 0)


def test_following_goes_on_across_a_rerun_on_another_node(tmp_path):
    with Cluster(tmp_path, nodes=("n1:ncpus=1", "n2:ncpus=1")) as cluster:
        job_id = cluster.shell(f"cat $PBS_NODEFILE; {after('go')}; echo end", "-o", "out")
        with reading(cluster, "-f", job_id) as process:
            shown = first = process.stdout.readline()
            cluster.run("pbsnodes", "-o", first.decode().strip())
            cluster.run("qrerun", job_id)
            (second,) = {b"n1\n", b"n2\n"} - {first}
            while not shown.endswith(second):
                line = process.stdout.readline()
                assert line, process.stderr.read()
                shown += line
            (cluster.work / "go").touch()
            shown += process.stdout.read()
            assert process.wait() == 0
        assert shown == (cluster.work / "out").read_bytes() and shown.endswith(b"end\n")


def test_a_file_that_is_written_afresh_is_shown_from_its_start(cluster):
    job_id = cluster.shell(f"echo old; {after('go')}; echo a longer new one > /dev/stdout")
    with reading(cluster, "-f", job_id) as process:
        assert process.stdout.readline() == b"old\n"
        (cluster.work / "go").touch()
        assert process.stdout.read() == b"a longer new one\n" and b"has been replaced" in process.stderr.read()


@pytest.mark.parametrize("through_gate", [True, False], ids=["gate", "credential"])
def test_following_loses_and_repeats_no_byte_whatever_is_killed(own_cluster, tmp_path, through_gate):
    cluster = own_cluster
    count = "import itertools, os, time\nfor n in itertools.count():\n print(n, flush=True); time.sleep(0.002)\n"
    job_id = cluster.qsub("-d", ".", "-o", "out", "--", sys.executable, "-c", count + " if os.path.exists('go'): break")
    credential = str(cluster.folder / f"credentials/user-{ME}.json")
    env = {} if through_gate else {"BATCHBUS_DIR": str(tmp_path / "laptop"), "BATCHBUS_CREDENTIAL": credential}
    with reading(cluster, "-f", job_id, **env) as process:
        shown = process.stdout.readline()
        for name in ("agent", "nats-server", "aggregator", "gate", "reader"):
            victim = until(lambda: readers(cluster))[0] if name == "reader" else cluster.process(name)
            victim.kill()
            until(lambda victim=victim: not alive(victim))
            # Up to a line that was written after the kill.
            (path,) = cluster.work.glob("out*")
            size = path.stat().st_size
            while len(shown) <= size:
                line = process.stdout.readline()
                assert line, process.stderr.read()
                shown += line
        (cluster.work / "go").touch()
        shown += process.stdout.read()
        assert process.wait() == 0
    assert shown == (cluster.work / "out").read_bytes()


def test_each_member_of_an_array_has_its_own_output(cluster):
    array = finished(cluster, "echo member $PBS_ARRAY_INDEX", "-J", "3-4")
    assert [logs(cluster, array.replace("[]", f"[{n}]")).stdout for n in (3, 4)] == ["member 3\n", "member 4\n"]
    for several in (array, array.replace("[]", "[3-4]")):
        assert f"name one member, like {array.replace('[]', '[3]')}" in logs(cluster, several, status=1).stderr
    assert "Unknown Job Id" in logs(cluster, array.replace("[]", "[5]"), status=1).stderr


def test_members_that_share_a_path_show_the_whole_file(cluster):
    array = finished(cluster, "echo member $PBS_ARRAY_INDEX", "-J", "1-2", "-o", "all")
    assert sorted(logs(cluster, array.replace("[]", "[1]")).stdout.splitlines()) == ["member 1", "member 2"]


@pytest.mark.parametrize("join", ["oe", "eo"])
def test_joined_streams_are_one_output(cluster, join):
    job_id = finished(cluster, "echo out; echo err >&2", "-j", join)
    assert logs(cluster, job_id).stdout == logs(cluster, "--stderr", job_id).stdout == "out\nerr\n"


async def test_a_path_that_only_the_node_knows_to_be_a_folder(cluster):
    (cluster.work / "folder").mkdir()
    job = {"command": ["echo", "inside"], "stdout": "folder"}
    async with cluster.client() as client:
        accepted = await client.request("submit", {"workdir": str(cluster.work), "jobs": [job]}, api.Accepted)
        await client.wait(*accepted.ids)
        assert [data async for data in client.logs(accepted.ids[0])] == [b"inside\n"]


def test_it_says_why_there_is_nothing_to_show(cluster):
    os.mkfifo(cluster.work / "pipe")
    gone, piped = finished(cluster, "echo x", "-o", "gone"), finished(cluster, "true", "-o", "piped")
    (cluster.work / "gone").unlink()
    os.replace(cluster.work / "pipe", cluster.work / "piped")
    deleted = cluster.shell("true", "-h")
    cluster.run("qdel", deleted)
    reasons = {
        gone: f"is gone: its node has no {cluster.work}/",
        piped: "is not a regular file",
        deleted: "Job never ran",
        finished(cluster, "echo x", "-R", "oe"): "-R removes it",
        finished(cluster, "true", "-o", "/dev/null"): "it goes to /dev/null",
        finished(cluster, "true", "-o", "/dev/zero"): "is not a regular file",
        "999999": "Unknown Job Id",
    }
    for job_id, reason in reasons.items():
        result = logs(cluster, "-f", job_id, status=1)
        assert result.stdout == "" and reason in result.stderr


def test_it_names_a_node_that_is_away(tmp_path):
    with Cluster(tmp_path) as cluster:
        job_id = finished(cluster, "echo x")
        cluster.stop_service("agent")
        until(lambda: "n1" in cluster.run("pbsnodes", "-l").stdout)
        assert "node n1, which is away" in logs(cluster, job_id, status=1).stderr
        result = logs(cluster, "-f", job_id, status=1, env={"BATCHBUS_TIMEOUT": "1"})
        assert "node n1 does not answer" in result.stderr


def large_output(cluster, size):
    """Gives a finished job, and what it wrote."""
    content = random.Random(size).randbytes(size)
    (cluster.work / "content").write_bytes(content)
    return finished(cluster, "cat content"), content


def test_a_reader_that_has_stalled_holds_up_nobody_and_gets_every_byte_in_the_end(cluster):
    job_id, content = large_output(cluster, 40 * MIB)
    with reading(cluster, job_id) as stalled:
        first = stalled.stdout.read(10)
        (reader,) = readers(cluster)
        with reading(cluster, job_id) as other:
            assert other.stdout.read() == content
        assert reader.io_counters().write_chars < 5 * MIB
        assert first + stalled.stdout.read() == content


def test_a_node_that_cannot_read_the_file_is_given_up_on_and_still_runs_jobs(cluster):
    job_id, _ = large_output(cluster, 20 * MIB)
    with reading(cluster, job_id, BATCHBUS_TIMEOUT="2") as process:
        process.stdout.read(10)
        (reader,) = readers(cluster)
        reader.send_signal(signal.SIGSTOP)
        node = cluster.job(job_id)["exec_host"].partition("/")[0]
        assert logs(cluster, finished(cluster, "echo fine", "-l", f"host={node}")).stdout == "fine\n"
        process.stdout.read()
        assert process.wait() == 1 and f"hangs on node {node}" in process.stderr.read().decode()
    until(lambda: not alive(reader))


def test_a_closed_pipe_ends_it_quietly_even_if_the_job_writes_no_more(cluster):
    large, _ = large_output(cluster, 5 * MIB)
    quiet = cluster.shell(f"echo ready; {after('go')}")
    for words in ([large], ["-f", quiet]):
        with reading(cluster, *words) as process:
            process.stdout.read(6)
            process.stdout.close()
            assert process.wait() == 0 and b"Error" not in process.stderr.read()
        until(lambda: not readers(cluster), seconds=10)
    (cluster.work / "go").touch()
    cluster.finished(quiet)


async def test_the_client_follows_a_job_and_closes_the_channel_when_it_is_left(cluster):
    job_id, notes = cluster.shell(f"echo one; {after('go')}; echo two", "-h"), []
    async with cluster.client() as client:
        assert [data async for data in client.logs(job_id, note=notes.append)] == [] and "is waiting" in notes[0]
        await client.release(job_id)
        async with aclosing(client.logs(job_id, follow=True)) as output:
            assert await anext(output) == b"one\n"
        until(lambda: not readers(cluster), seconds=10)
        (cluster.work / "go").touch()
        assert b"".join([data async for data in client.logs(job_id, follow=True)]) == b"one\ntwo\n"


async def exchange(client, source, **fields):
    return await client.request(source.verb, api.Exchange(channel=source.channel, **fields), api.Exchanged)


async def test_an_exchange_may_be_repeated_and_a_bad_one_is_refused(cluster):
    job_id = finished(cluster, "echo 0123456789")
    async with cluster.client() as client:
        source = await client.request("logs", api.LogQuery(id=job_id), api.LogSource)
        for _ in range(2):
            assert await exchange(client, source, data=b'{"offset"') == api.Exchanged(b"", 9, ended=False)
        while not (reply := await exchange(client, source, sent=7, data=b't": 0}\n', end=True)).data:
            pass
        assert reply == await exchange(client, source) == api.Exchanged(b"0123456789\n", 14, ended=False)
        assert (await exchange(client, source, received=4)).data == b"456789\n"
        for bad in ({"received": 3}, {"received": 12}, {"received": 4, "sent": 15}):
            with pytest.raises(Refused, match="but the channel"):
                await exchange(client, source, **bad)
        while not (await exchange(client, source, received=11)).ended:
            pass
        await exchange(client, source, close=True)
        with pytest.raises(Refused, match="open another"):
            await exchange(client, source, received=11)

        source = await client.request("logs", api.LogQuery(id=job_id), api.LogSource)
        with pytest.raises(Refused, match="bad position"):
            while True:
                await exchange(client, source, data=b'{"path": "/etc/passwd"}\n')
        await exchange(client, source, close=True)


async def test_only_the_owner_is_granted_a_channel_and_nobody_else_can_use_it(cluster):
    job_id = finished(cluster, "echo secret")
    async with cluster.client() as owner, cluster.client("stranger") as stranger:
        with pytest.raises(Refused, match="only its owner"):
            await anext(stranger.logs(job_id))
        source = await owner.request("logs", api.LogQuery(id=job_id), api.LogSource)
        with pytest.raises(Refused, match="no such channel for stranger"):
            await exchange(stranger, source, end=True)
        await exchange(stranger, source, close=True)
        while not (reply := await exchange(owner, source, end=True)).data:
            pass
        assert reply.data == b"secret\n"
        await exchange(owner, source, close=True)


async def test_a_user_has_a_limited_number_of_channels_on_a_node(cluster):
    job_id = finished(cluster, "true")
    async with cluster.client(timeout=0) as client:
        query = api.LogQuery(id=job_id)
        *sources, last = [await client.request("logs", query, api.LogSource) for _ in range(CHANNELS_PER_USER + 1)]
        for source in sources:
            await exchange(client, source, end=True)
        with pytest.raises(Refused, match=f"has {CHANNELS_PER_USER} channels open") as caught:
            await exchange(client, last, end=True)
        assert caught.value.code == Code.UNAVAILABLE
        for source in (*sources, last):
            await exchange(client, source, close=True)
    assert logs(cluster, job_id).stderr == ""


async def test_a_node_cannot_answer_the_next_request_on_a_connection_to_the_gate(cluster):
    cluster.run("batchbus", "credentials", "issue", "node", "talkative")
    async with connected(cluster.credential("node-talkative")) as node:
        asked = asyncio.Queue()
        for pattern in subjects.request_patterns(subjects.channel_verb("talkative")):
            await node.subscribe(pattern, asked.put_nowait)
        reader, writer = await asyncio.open_unix_connection(cluster.folder / "gate.sock")
        while asked.empty():
            writer.write(b"channel.talkative {}\n")
            reply = asyncio.create_task(reader.readline())
            while asked.empty() and not reply.done():
                await asyncio.sleep(0.01)
        await node.publish(asked.get_nowait().reply, b'{}\n{"server": "forged"}')
        assert await reply == b"{}\n"
        writer.write(b"channel {}\n")
        assert b"needs a node" in await reader.readline()
        writer.close()


def test_on_a_shared_cluster_the_file_is_read_as_its_owner_and_for_nobody_else(lab, people):
    alice = people.alice
    job_id = alice.shell(lab, "echo secret", "-o", "out", "-W", "block=true")
    assert alice.run(lab, "batchbus", "logs", job_id).stdout == "secret\n"
    for result in (
        people.bob.run(lab, "batchbus", "logs", job_id, status=1),
        people.carol.run(lab, "batchbus", "logs", job_id, status=1),
        logs(lab, job_id, status=1),
    ):
        assert result.stdout == "" and "only its owner" in result.stderr
    folder = people.public_folder()
    for mode, reason in ((0o600, "Permission denied"), (0o644, "is not the job's output")):
        (folder / "roots").write_text("not hers")
        (folder / "roots").chmod(mode)
        alice.run(None, "ln", "-sf", folder / "roots", "out")
        result = alice.run(lab, "batchbus", "logs", job_id, status=1)
        assert result.stdout == "" and reason in result.stderr


@pytest.mark.skipif(ME != "root", reason="it needs a job of root's")
def test_a_gate_that_does_not_vouch_for_root_shows_no_job_of_roots(cluster, tmp_path):
    job_id, kiosk = finished(cluster, "echo secret"), {"BATCHBUS_DIR": str(tmp_path / "kiosk")}
    cluster.run("batchbus", "credentials", "issue", "gate", "lobby")
    gate = cluster.serve("gate", BATCHBUS_CREDENTIAL=str(cluster.folder / "credentials/gate-lobby.json"), **kiosk)
    until((tmp_path / "kiosk/gate.sock").exists)
    assert "does not vouch for root" in logs(cluster, job_id, env=kiosk, status=1).stderr
    gate.terminate()
