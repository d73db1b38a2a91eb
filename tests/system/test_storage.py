"""Snapshots and trimming, damage, a full disk, and backups."""

import asyncio
import gzip
import json
import os
import shutil
import zlib
from contextlib import suppress

import msgspec
import psutil
import pytest

from batchbus import JobRequest
from batchbus.bus.jetstream import call, stream_info
from batchbus.bus.snapshots import Positions, drop_snapshot, list_snapshots, store_snapshot
from batchbus.messages import subjects
from batchbus.messages.formats import FORMAT
from tests.cluster import ROOT, Cluster, connected, until
from tests.stores.make import contents

OFTEN = {"BATCHBUS_SNAPSHOT_EVENTS": "50"}
QUIET = {"command": ["true"], "stdout": "/dev/null", "stderr": "/dev/null"}
LAST = json.dumps(QUIET | {"resources": {"ncpus": 99}})  # It waits, however fast the others are.
WAITS = "until [ -e go ]; do sleep 0.02; done; exit 5"


def on_bus(cluster, work):
    async def run():
        async with connected(cluster.credential("backup")) as bus:
            return await work(bus)

    return asyncio.run(run())


def extent(cluster, name):
    return on_bus(cluster, lambda bus: stream_info(bus, name)).state


def churn(cluster, past=0):
    """Runs jobs until DECIDED has been trimmed beyond that position."""
    while extent(cluster, subjects.DECIDED).first_seq <= past + 1:
        ids = cluster.run("batchbus", "submit", "--jsonl", "-", input=f"{json.dumps(QUIET)}\n" * 100).stdout.split()
        cluster.run("batchbus", "wait", *ids)


def furnish(cluster):
    """Gives ids: of a job that failed, of an array that is under way, and of a held job that depends on both."""
    failed = cluster.shell("exit 3")
    array = cluster.shell(f'[ "$PBS_ARRAY_INDEX" = 1 ] && exit; {WAITS}', "-J", "1-4%2", "-v", "KEPT=yes")
    held = cluster.qsub("-h", "-W", f"depend=afternotok:{failed},afterany:{array}", script="echo kept\n")
    cluster.run("qalter", "-N", "renamed", held)
    cluster.run("pbs_rsub", "-R", "203601010000", "-D", "3600", "-l", "ncpus=2")
    cluster.run("batchbus", "wait", failed, array.replace("[]", "[1]"), status=1)
    return failed, array, held


def everything(cluster, held):
    jobs = json.loads(cluster.run("qstat", "-x", "-t", "-f", "-F", "json").stdout)["Jobs"]
    for job in jobs.values():
        if job["job_state"] in "RQB":
            for name in ("resources_used", "session_id", "comment"):
                job.pop(name, None)
    commands = ["pbs_rstat", "-f"], ["batchbus", "site", "history"], ["batchbus", "explain", held]
    return jobs, [cluster.run(*command).stdout for command in commands]


def keyed_submit(cluster):
    async def submit():
        async with cluster.client() as client:
            return await client.submit(JobRequest(script="", hold=True), key="once", workdir="/")

    return asyncio.run(submit())


def test_a_cluster_that_has_trimmed_its_streams_starts_again_with_all_that_it_knew(tmp_path):
    with Cluster(tmp_path, **OFTEN) as cluster:
        (_, array, held), keyed = furnish(cluster), keyed_submit(cluster)
        churn(cluster, extent(cluster, subjects.DECIDED).last_seq)
        until(lambda: len(on_bus(cluster, list_snapshots)) == 2)
        assert min(extent(cluster, name).first_seq for name in (subjects.ADMITTED, subjects.PLANNED)) > 5
        before = everything(cluster, held)
        cluster.kill()
        shutil.rmtree(cluster.folder / "history")
        cluster.start()
        assert everything(cluster, held) == before and keyed_submit(cluster) == keyed
        assert cluster.qsub("-h") == f"{sum('[' not in name or '[]' in name for name in before[0]) + 1}.test"
        (cluster.work / "go").touch()
        cluster.run("qrls", held)
        assert [cluster.finished(job)["Exit_status"] for job in (array, held)] == [1, 0]


def test_a_damaged_snapshot_is_passed_over_and_with_none_left_the_hole_is_named(tmp_path):
    with Cluster(tmp_path, **OFTEN) as cluster:
        held = furnish(cluster)[2]
        churn(cluster, 10)
        before = everything(cluster, held)
        for service in ("aggregator", "router"):
            cluster.stop_service(service)

        async def damage(bus):
            await bus.jetstream((await list_snapshots(bus))[0].subject, bytes(4) + b"rot")

        on_bus(cluster, damage)
        cluster.serve("aggregator", BATCHBUS_SNAPSHOT_EVENTS="99999")
        assert everything(cluster, held) == before
        assert any("snapshot is damaged" in line["event"] for line in cluster.log("aggregator-2"))

        async def lose_all(bus):
            for stored in await list_snapshots(bus):
                await drop_snapshot(bus, stored)

        on_bus(cluster, lose_all)
        assert "stream DECIDED has a hole from 1 to" in cluster.run("batchbus", "serve", "router", status=1).stderr


def test_a_service_that_was_away_while_the_streams_were_trimmed_starts_again_from_a_snapshot(tmp_path):
    with Cluster(tmp_path, **OFTEN) as cluster:
        away = cluster.process("planner")
        other = cluster.serve("planner")
        away.suspend()

        async def forget_readers(bus):
            """As the server does once they have been idle for a while."""
            for name in (subjects.ADMITTED, subjects.PLANNED, subjects.DECIDED):
                for consumer in (await call(bus, f"CONSUMER.NAMES.{name}"))["consumers"]:
                    await call(bus, f"CONSUMER.DELETE.{name}.{consumer}")

        on_bus(cluster, forget_readers)
        churn(cluster, extent(cluster, subjects.DECIDED).last_seq + 5)
        other.kill()
        away.resume()
        until(lambda: any("starting again from a snapshot" in line["event"] for line in cluster.log("planner")))
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0


@pytest.mark.parametrize("what", ["stream ADMITTED", "the snapshot", "the catalog"])
def test_a_newer_format_is_refused_by_name(own_cluster, what):
    newer = msgspec.msgpack.encode([FORMAT + 1, "anything"])

    async def store(bus):
        if what == "the snapshot":
            await store_snapshot(bus, Positions(1, 1, 1), zlib.compress(newer))
        elif what == "the catalog":
            await bus.jetstream("$KV.CATALOG.site", b'{"format": %d, "catalog": []}' % (FORMAT + 1))
        else:
            await bus.jetstream(subjects.stream(subjects.ADMITTED), newer)

    own_cluster.stop_service("negotiator")

    async def run():
        async with connected(own_cluster.credential("negotiator" if what == "the catalog" else "backup")) as bus:
            await store(bus)

    asyncio.run(run())
    said = own_cluster.run("batchbus", "serve", "negotiator" if what == "the catalog" else "router", status=1).stderr
    assert f"{what} has format {FORMAT + 1}, and this batchbus reads up to format {FORMAT}" in said


def test_history_leaves_the_store_once_its_window_has_passed(tmp_path):
    with Cluster(tmp_path, "history = 2", **OFTEN) as cluster:
        while extent(cluster, subjects.HISTORY).first_seq < 2:
            churn(cluster, extent(cluster, subjects.DECIDED).last_seq)
        assert "history no longer has it" in cluster.run("qstat", "-x", "1", status=153).stderr


@pytest.mark.parametrize("router_sees_it", [True, False])
def test_a_full_disk_gives_refusals_and_the_cluster_goes_on_once_there_is_room(tmp_path, small_disk, router_sees_it):
    more = {} if router_sees_it else {"BATCHBUS_STORE": str(tmp_path)}
    with Cluster(small_disk, **more) as cluster:
        cluster.work = tmp_path
        running = cluster.shell(WAITS)
        until((tmp_path / "STDIN.o1.running").exists)
        with suppress(OSError), open(small_disk / "filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 16))
        (tmp_path / "go").touch()
        script = f"#{os.urandom(20_000).hex()}\n"
        refused = cluster.run("qsub", "-h", input=script, status=1, env={"BATCHBUS_TIMEOUT": "0"})
        assert not refused.stdout and ("disk is full" if router_sees_it else "may still take effect") in refused.stderr
        (small_disk / "filler").unlink()
        after = cluster.shell("true")
        assert [cluster.finished(job)["Exit_status"] for job in (running, after)] == [5, 0]
        assert after == "2.test" or not router_sees_it
        before = cluster.run("qstat", "-x").stdout
        cluster.kill()
        assert cluster.start().run("qstat", "-x").stdout == before


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_backup_of_a_running_cluster_comes_up_elsewhere(tmp_path, trimmed):
    copy = Cluster(tmp_path / "elsewhere", nodes=["n2:ncpus=8"])
    with Cluster(tmp_path, **OFTEN if trimmed else {}) as cluster:
        _, array, held = furnish(cluster)
        keyed = keyed_submit(cluster)
        if trimmed:
            churn(cluster, 10)
        before = everything(cluster, held)
        cluster.stop_service("planner")
        late = cluster.qsub("-h")
        cluster.run("batchbus", "backup", file := tmp_path / "copy.backup")
        assert file.stat().st_mode & 0o777 == 0o600
        assert "already has a store" in cluster.run("batchbus", "restore", file, status=1).stderr
    copy.run("batchbus", "restore", "--no-hold", file)
    with copy:
        after = everything(copy, held)
        assert after[0].pop(late)["job_state"] == "H" and keyed_submit(copy) == keyed
        assert (after[0].keys(), after[1][1:]) == (before[0].keys(), before[1][1:]) and "R1.test" in after[1][0]
        assert all(after[0][name] == job for name, job in before[0].items() if job["job_state"] in "FXH")
        assert copy.job(array)["Variable_List"]["KEPT"] == "yes"
        copy.run("qsub", "-W", "block=true", "--", "true")


def test_a_restore_onto_the_same_nodes_keeps_the_jobs_that_it_knows_and_confuses_no_others(own_cluster, tmp_path):
    cluster = own_cluster

    def lasting(name):
        job_id = cluster.shell(f"echo $$ >> {name}; until [ -e go-{name} ]; do sleep 0.02; done; exit 5")
        until(lambda: pids(name))
        return job_id

    def pids(name):
        return list(map(int, path.read_text().split())) if (path := cluster.work / name).exists() else []

    goes_on, altered, ends_unseen, ends_seen = map(lasting, ("on", "altered", "unseen", "seen"))
    cluster.run("batchbus", "backup", file := tmp_path / "copy.backup")
    (cluster.work / "go-seen").touch()
    cluster.finished(ends_seen)
    for walltime in ("1:00:00", "50:00", "40:00"):
        cluster.run("qalter", "-l", f"walltime={walltime}", altered)
    forgotten = [lasting("stranger"), lasting("result")]
    cluster.stop()
    for name in ("unseen", "result"):
        (cluster.work / f"go-{name}").touch()
        until(lambda name=name: not psutil.pid_exists(pids(name)[0]))
    shutil.rmtree(cluster.folder / "store")
    cluster.run("batchbus", "restore", "--hold", file)
    cluster.start()

    new = [cluster.shell(f"exit {status}") for status in (6, 7)]
    assert new == ["2000001.test", "2000002.test"]
    assert [cluster.finished(job)["Exit_status"] for job in (*new, ends_unseen)] == [6, 7, 5]
    assert all("Unknown Job Id" in cluster.run(verb, forgotten[0], status=153).stderr for verb in ("qstat", "qdel"))
    assert not psutil.pid_exists(pids("stranger")[0])
    assert [cluster.job(job)["job_state"] for job in (goes_on, ends_seen)] == ["R", "H"]
    assert "no longer had it after the restore" in cluster.run("batchbus", "explain", ends_seen).stdout
    cluster.run("qdel", altered)
    (cluster.work / "go-on").touch()
    assert [cluster.finished(job)["Exit_status"] for job in (goes_on, altered)] == [5, 271]
    assert [len(pids(name)) for name in ("on", "altered", "unseen", "seen")] == [1] * 4


def test_a_backup_under_load_has_every_job_that_was_acknowledged_before_it(tmp_path):
    copy, file = Cluster(tmp_path / "elsewhere", nodes=["n2:ncpus=8"]), tmp_path / "copy.backup"
    with Cluster(tmp_path, **OFTEN) as cluster:
        cluster.run("batchbus", "submit", "--jsonl", "-", input=f"{json.dumps(QUIET)}\n" * 1499 + LAST)
        cluster.run("batchbus", "wait", "300")
        cluster.run("batchbus", "backup", file)
    copy.run("batchbus", "restore", "--hold", file)
    with copy:
        rows = [line.split() for line in copy.run("qstat", "-x").stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == [f"{number}.test" for number in range(1, 1501)]
    assert {row[4] for row in rows[:250]} == {"F"} and "Q" not in {row[4] for row in rows} and rows[-1][4] == "H"


def test_a_stopped_cluster_can_be_backed_up_and_a_bad_file_is_refused_before_anything_is_made(own_cluster, tmp_path):
    own_cluster.qsub("-h")
    own_cluster.stop()
    own_cluster.run("batchbus", "backup", file := tmp_path / "copy.backup")
    whole, copy = file.read_bytes(), Cluster(tmp_path / "elsewhere", nodes=["n2:ncpus=8"])
    newer = gzip.decompress(whole).replace(bytes([0x93, FORMAT, 0xCB]), bytes([0x93, FORMAT + 1, 0xCB]), 1)
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for data, words in [
        (whole[:-9], "not a whole"),
        (flipped, "not a whole"),
        (b"", "not a whole"),
        (gzip.compress(newer), f"has format {FORMAT + 1}"),
    ]:
        file.write_bytes(data)
        assert words in copy.run("batchbus", "restore", file, status=1).stderr and not copy.folder.exists()


@pytest.mark.parametrize("kind", ["store.tar.gz", "sample.backup"])
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_the_sample_of_every_format_opens_whole(tmp_path, version, kind):
    sample, cluster = ROOT / f"tests/stores/format-{version}", Cluster(tmp_path)
    if kind == "sample.backup":
        cluster.run("batchbus", "restore", "--no-hold", sample / kind)
    else:
        shutil.unpack_archive(sample / kind, cluster.folder)
    expected = json.loads((sample / "contents.json").read_text())
    cluster.site.write_text(expected["site"])

    async def opened():
        async with cluster.client() as client:
            return await contents(client)

    with cluster:
        assert asyncio.run(opened()) == expected
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0
