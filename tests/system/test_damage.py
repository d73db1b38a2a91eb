"""Files of the store that are cut short, spoilt or put back, and a disk that fails."""

import json
import os
import shutil
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest

from batchbus.bus.snapshots import list_snapshots
from batchbus.messages import subjects
from tests.cluster import Cluster, until
from tests.system.test_storage import OFTEN, churn, everything, extent, furnish, on_bus


def newest_block(cluster, stream):
    return max(cluster.folder.glob(f"store/**/{stream}/msgs/*.blk"), key=lambda path: int(path.stem))


def spoil(path, change):
    path.write_bytes(change(path.read_bytes()))


def bad_bytes(at):
    return lambda data: data[: at(data)] + b"\xa5" * 8 + data[at(data) + 8 :]


def run_marked(cluster, count):
    for _ in range(count):
        cluster.finished(cluster.shell('echo "$PBS_JOBID" >> marks'))


def assert_recovers_and_repeats_nothing(cluster):
    before = (cluster.work / "marks").read_text()
    said = cluster.run("batchbus", "recover").stdout
    cluster.start()
    assert cluster.finished(new := cluster.shell("true"))["Exit_status"] == 0 and new == "2000001.test"
    assert (cluster.work / "marks").read_text() == before and max(Counter(before.split()).values()) == 1
    held = cluster.run("qselect", "-s", "H").stdout.split()
    assert all("it may have run since" in cluster.job(job)["comment"] for job in held)
    assert ("batchbus release --cause restore" in said) == bool(held)
    return held


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize(
    ("stream", "change"),
    [
        ("DECIDED", lambda data: data[: len(data) // 2]),
        ("DECIDED", bad_bytes(lambda data: len(data) // 2)),
        ("DECIDED", lambda data: b""),
        ("PLANNED", lambda data: data[:-10]),
        ("ADMITTED", lambda data: data[:-10]),
    ],
    ids=["half", "spoilt", "empty", "planned", "admitted"],
)
def test_a_stream_that_has_lost_data_is_named_at_every_start_until_it_is_recovered(own_cluster, end, stream, change):
    cluster = own_cluster
    run_marked(cluster, 6)
    getattr(cluster, end)()
    spoil(newest_block(cluster, stream), change)
    for _ in range(2):
        said = cluster.fails_to_start()
        assert "the store has lost data" in said and stream in said and "batchbus recover" in said
    held = assert_recovers_and_repeats_nothing(cluster)
    assert bool(held) == (stream == "DECIDED")
    assert len(cluster.run("qstat", "-x").stdout.splitlines()) == 2 + 6 + 1


@pytest.mark.parametrize(("witness", "gone"), [("was read", "nodes"), ("node n1 has", "history")])
def test_a_whole_store_that_is_put_back_is_found_out_by_history_or_by_a_node(own_cluster, tmp_path, witness, gone):
    cluster = own_cluster
    cluster.stop_service("agent")
    job = cluster.shell('echo "$PBS_JOBID" >> marks')
    cluster.stop()
    shutil.copytree(cluster.folder / "store", tmp_path / "earlier")
    cluster.start().finished(job)
    run_marked(cluster, 2)
    cluster.stop()
    until(lambda: not cluster.keepers())
    for name in ("store", gone):
        shutil.rmtree(cluster.folder / name)
    shutil.copytree(tmp_path / "earlier", cluster.folder / "store")
    assert all(witness in cluster.fails_to_start() for _ in range(2))
    assert assert_recovers_and_repeats_nothing(cluster) == [job]


def test_recover_leaves_a_running_cluster_alone(cluster):
    assert "stop them first" in cluster.run("batchbus", "recover", status=1).stderr


@pytest.mark.parametrize("stream", ["SNAPSHOTS", "KV_CATALOG"])
def test_bad_bytes_in_a_copy_cost_nothing(tmp_path, stream):
    with Cluster(tmp_path, **OFTEN) as cluster:
        held = furnish(cluster)[2]
        churn(cluster, 10)
        until(lambda: len(on_bus(cluster, list_snapshots)) == 2)
        before = everything(cluster, held)
        cluster.stop()
        for block in cluster.folder.glob(f"store/**/{stream}/msgs/*.blk"):
            if stream == "SNAPSHOTS" and block == newest_block(cluster, stream):
                spoil(block, bad_bytes(lambda data: data.rindex(b"batchbus.stream.SNAPSHOTS.", 0) + 200))
            elif b"default_queue" in block.read_bytes():
                spoil(block, bad_bytes(lambda data: data.rindex(b"default_queue")))
        cluster.start()
        assert everything(cluster, held) == before
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0
        assert stream != "SNAPSHOTS" or any("snapshot is damaged" in line["event"] for line in cluster.log("router"))
        # Nor later, once the streams have been trimmed behind newer ones and the server has had to check its files.
        for _ in range(2):
            churn(cluster, extent(cluster, subjects.DECIDED).last_seq)
        before = cluster.run("qstat", "-x").stdout
        cluster.kill()
        assert cluster.start().run("qstat", "-x").stdout == before
        assert "ritical write error" not in (cluster.folder / "logs/nats-server.log").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data[:-16384] + b"\xa5" * 16384,
        lambda data: data.replace(b"x\x01", b"x\x02"),
        lambda data: data.replace(b"CREATE TABLE records", b"CREATE TABLE rec0rds"),
    ],
    ids=["half", "zeros", "tail", "pages", "schema"],
)
def test_a_damaged_history_index_is_built_again(tmp_path, change):
    with Cluster(tmp_path, **OFTEN) as cluster:
        churn(cluster, 10)
        before = cluster.run("qstat", "-x").stdout
        cluster.stop()
        spoil(cluster.folder / "history/1.sqlite", change)
        cluster.start()
        assert cluster.run("qstat", "-x").stdout == before
        assert any("is damaged" in json.dumps(line) for line in cluster.log("aggregator"))


@contextmanager
def failing_syncs(server):
    if os.getuid() != 0 or not shutil.which("strace"):
        pytest.skip("it needs root and strace")
    command = ["strace", "-f", "-o/dev/null", "-e", "inject=fsync,fdatasync:error=EIO", "-p", str(server.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        assert "attached" in tracer.stderr.readline()
        try:
            yield
        finally:
            tracer.terminate()


def test_a_write_whose_sync_fails_is_not_acknowledged_by_that_server_and_the_cluster_recovers(own_cluster):
    cluster, server = own_cluster, own_cluster.process("nats-server")
    with failing_syncs(server):
        job = cluster.shell("true")
        assert cluster.process("nats-server").pid != server.pid
    assert "ritical write error" in (cluster.folder / "logs/nats-server.log").read_text()
    assert job == "1.test" and cluster.finished(job)["Exit_status"] == 0


def test_a_store_that_is_larger_than_the_room_left_comes_up(tmp_path, small_disk):
    with Cluster(small_disk) as cluster:
        cluster.work = tmp_path
        while extent(cluster, subjects.ADMITTED).bytes < 18 << 20:
            job = cluster.qsub("-h", script=f"#{os.urandom(1 << 20).hex()}\n")
        cluster.job(job)
        cluster.stop()
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - (30 << 20)))
        cluster.start()
        until(lambda: "new jobs are refused" in "".join(cluster.alerts("disk")))
        cluster.run("qdel", job)
        (small_disk / "filler").unlink()
        assert cluster.finished(cluster.shell("true"))["Exit_status"] == 0


def test_a_restore_holds_what_may_have_run_and_its_release_keeps_dependencies_and_holds(own_cluster, tmp_path):
    cluster, copy = own_cluster, Cluster(tmp_path / "elsewhere", nodes=["n2:ncpus=8"])
    cluster.stop_service("agent")
    first = cluster.shell("until [ -e go ]; do sleep 0.02; done")
    second, own = cluster.shell("true", "-W", f"depend=afterok:{first}"), cluster.qsub("-h")
    cluster.run("pbs_rsub", "-R", "203601010000", "-D", "60", status=None)
    cluster.stop_service("planner")
    undecided = cluster.shell("true")
    cluster.run("sh", "-c", "umask 022; batchbus backup - > copy.backup")
    assert (cluster.work / "copy.backup").stat().st_mode & 0o777 == 0o600
    assert "4 in all, are held" in copy.run("batchbus", "restore", cluster.work / "copy.backup").stdout
    with copy:
        assert [copy.job(job)["Hold_Types"] for job in (first, second, own, undecided)] == ["s", "s", "us", "s"]
        assert copy.run("pbs_rsub", "-R", "203601010000", "-D", "60").stdout.startswith("R2001.")
        assert "Unknown Job Id" in copy.run("qsub", "-W", "depend=afterany:5", status=153).stderr
        copy.run("batchbus", "release", "--cause", "restore")
        assert copy.finished(undecided)["Exit_status"] == 0
        assert [copy.job(job)["job_state"] for job in (first, second, own)] == ["R", "H", "H"]
        (cluster.work / "go").touch()
        assert copy.finished(second)["Exit_status"] == 0
