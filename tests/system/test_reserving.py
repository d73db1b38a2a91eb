"""Reservations on a real cluster."""

import asyncio
import json
import re
import time

import pytest

from batchbus import JobRequest, Refused, api
from tests.cluster import ME, ROOT, Cluster, until

RECORDED = ROOT.parent / "shared/cases/pbs/output/reservations.txt"
WHOLE_NODE = [api.StageRequest(resources={"ncpus": 8}, duration=30)]


async def test_a_reservation_starts_on_time_on_a_cluster_that_a_stream_of_jobs_keeps_full(own_cluster):
    """Some of the stream ignores SIGTERM and runs to its walltime, right up to the reservation."""
    quiet = {"stdout": "/dev/null", "stderr": "/dev/null"}
    stream = [
        JobRequest(command=["sh", "-c", line], resources={"walltime": limit}, array="1-5000", max_running=4, **quiet)
        for line, limit in (("sleep 0.1", 1), ("trap '' TERM; sleep 100", 2))
    ]
    async with own_cluster.client() as client:
        start = int(time.time()) + 5
        reserved = await client.reserve(api.Reserve(stages=WHOLE_NODE, arrival=start))
        short, _ = (await client.submit_many(stream)).ids
        job = JobRequest(command=["date", "+%s.%N"], queue=reserved.id, resources={"ncpus": 8}, stdout="started")
        await client.wait(await client.submit(job, workdir=str(own_cluster.work)))
        assert (await client.job(short)).detail.array.finished > 20
    assert 0 <= float((own_cluster.work / "started").read_text()) - start < 1


async def test_the_plan_comes_back_whole_after_sigkill_and_is_repaired_when_a_node_goes(tmp_path):
    with Cluster(tmp_path, "[reservations]\ngrace = 10", ["a:ncpus=8", "b:ncpus=8"]) as cluster:
        async with cluster.client() as client:
            request = api.Reserve(stages=WHOLE_NODE, arrival=int(time.time()) + 9999, recurrence="FREQ=DAILY;COUNT=3")
            replies = await asyncio.gather(*(client.reserve(request) for _ in range(3)))
            assert sorted(reply.granted for reply in replies) == [False, True, True]
            before = await client.reservations()
        cluster.kill()
        cluster.start()
        async with cluster.client() as client:
            assert await client.reservations() == before and not (await client.reserve(request)).granted
        # Either node may have joined first, and so have been booked first.
        lost, left = "ab" if "resv_nodes = (a:" in cluster.run("pbs_rstat", "-f", "R1").stdout else "ba"
        cluster.run("pbsnodes", "-o", lost)
        until(lambda: "given up" in cluster.run("batchbus", "reservations", "R2").stdout)
        assert f"resv_nodes = ({left}:ncpus=8)" in cluster.run("pbs_rstat", "-f", "R1").stdout
        told = cluster.run("pbs_rstat", "-f", "R2").stdout
        assert f"the older R1 needs its room, as node {lost} is offline" in told


async def test_the_client_deletes_a_reservation_and_frees_its_room(own_cluster):
    request = api.Reserve(stages=WHOLE_NODE, arrival=int(time.time()) + 9999)
    async with own_cluster.client() as client:
        reserved = await client.reserve(request)
        assert not (await client.reserve(request)).granted
        await client.unreserve(reserved.id)
        assert (await client.reserve(request)).granted
        with pytest.raises(Refused, match="R99"):
            await client.unreserve("R99")


@pytest.fixture(scope="module")
def booked(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("booked"), 'name = "pbs1"', ["pbs1:ncpus=64"]) as cluster:
        words = ["-N", "myresv", "-R", "203501021500", "-D", "01:00:00", "-l", "select=1:ncpus=8"]
        assert cluster.run("pbs_rsub", *words).stdout == "R1.pbs1 CONFIRMED\n"
        yield cluster


def test_a_denial_exits_non_zero_with_a_time_that_would_work(booked):
    result = booked.run(
        "pbs_rsub", "-I", "5", "-R", "203501021500", "-E", "203501021600", "-l", "select=1:ncpus=60", status=1
    )
    assert (
        re.fullmatch(r"R\d+\.pbs1 DENIED\n", result.stdout)
        and "would work is Tue Jan 02 16:00:00 2035" in result.stderr
    )


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("pbs_rsub -R 200001010000 -D 600", 238, "is in the past"),
        ("pbs_rsub -R 203501021500 -D 0", 238, "the duration is zero"),
        ("pbs_rsub -R 203501021500", 238, "give a duration"),
        ("pbs_rsub -R 203501021500 -D 60 -l ncpus=65", 1, "it needs 65 on a node"),
        ("pbs_rsub -R 203501021500 -D 60 --hosts nosuch", 1, "there is no node nosuch"),
        ("pbs_rsub -R 203501021500 -D 60 -G staff", 2, "there is no option -G"),
        ("pbs_rsub -R 203501021500 -D 60 -- stray", 2, "usage:"),
        ("pbs_rstat R999", 0, "Unknown Reservation Id"),
        ("pbs_rdel R999999", 236, "pbs_rdel: Unknown Reservation Id R999999.pbs1"),
        ("batchbus reserve --stage ncpus=1,duration=1h --start tomorrow", 1, "is not a time"),
        ("batchbus reserve --stage duration=1h --start 2035-01-02 --timezone Europe", 1, "there is no time zone"),
        ("batchbus reserve --stage duration=1h --start 2035-01-02 --timezone /UTC", 1, "there is no time zone"),
    ],
)
def test_refusals(booked, command, status, message):
    assert message in booked.run(*command.split(), status=status).stderr


@pytest.mark.skipif(not RECORDED.exists(), reason="the recordings of OpenPBS are not beside the project")
def test_listings_are_those_of_openpbs(booked):
    def theirs(command):
        text = RECORDED.read_text().partition(f"$ {command}\n")[2].partition("[exit")[0]
        return text.replace("R32.pbs1 ", "R1.pbs1  ").replace("R32 ", "R1  ").replace("R32", "R1").splitlines()

    ours = booked.run("pbs_rstat").stdout.splitlines()
    assert [ours[0], ours[1], ours[2][:20] + ours[2][28:]] == [
        *theirs("pbs_rstat")[:2],
        theirs("pbs_rstat")[2].replace("alice@pb", ""),
    ]
    varying = ("alice", "time = Sat", "Submit_Host", "partition")
    ours = booked.run("pbs_rstat", "-f", "R1").stdout.splitlines()
    assert [
        line
        for line in theirs("pbs_rstat -f R1.pbs1".replace("R1", "R32"))
        if line not in ours and not any(word in line for word in varying)
    ] == []


def test_a_reservation_is_tried_made_updated_used_and_deleted(booked):
    def reserve(*words, status=0):
        window = ["--start", "2036-01-01T00:00", "--deadline", "2036-01-02T00:00", "--order", "ordered", "--json"]
        stages = ["--stage", "select=2:ncpus=32,duration=1h,count=4", "--stage", "ncpus=1,duration=30m"]
        return json.loads(booked.run("batchbus", "reserve", *window, *stages, *words, status=status).stdout)

    before = booked.run("pbs_rstat", "-B").stdout
    tried = reserve("--dry-run")
    assert [booking["end"] - booking["start"] for booking in tried["bookings"]] == [3600, 3600, 1800]
    assert booked.run("pbs_rstat", "-B").stdout == before
    made = reserve()
    assert made["bookings"] == tried["bookings"]
    assert not reserve("--update", made["id"], "--stage", "ncpus=65,duration=1h", status=1)["granted"]
    assert reserve("--update", made["id"], "--prefer", "latest")["bookings"][0]["start"] > made["bookings"][0]["start"]
    job_id = booked.qsub("-q", queue := made["id"].partition(".")[0])
    assert re.search(rf"(?m)^{queue} +0 +1 yes  no +1 ", booked.run("qstat", "-Q").stdout)
    booked.run("pbs_rdel", made["id"])
    assert f"was deleted by the end of {queue}" in booked.finished(job_id)["comment"]
    assert f"deleted by {ME}" in booked.run("batchbus", "reservations", queue).stdout
