"""The recorded qsub calls and job scripts, through the real commands."""

import grp
import json
import os
import shutil

import msgspec
import pytest

from batchbus import Refused, api
from batchbus.pbs.options import parse_options
from tests.cluster import CASES, Cluster

QSUB = json.loads((CASES / "pbs/qsub.json").read_text())["cases"]
SCRIPTS = json.loads((CASES / "pbs/scripts.json").read_text())["cases"]
MY_GROUP = grp.getgrgid(os.getgid()).gr_name
# What OpenPBS shows that is its own fault or habit, or that depends on the day.
NOT_COMPARED = {"Execution_Time", "depend", "sandbox", "Output_Path", "Error_Path", "group_list"}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Its queue takes jobs and starts none."""
    with Cluster(
        tmp_path_factory.mktemp("qsub"), 'name = "pbs1"\n[queues.workq]\nstarted = false', ["pbs1"]
    ) as cluster:
        (cluster.work / "sub").mkdir()
        held, other, array = cluster.qsub("-h"), cluster.qsub("-h"), cluster.qsub("-J", "1-3")
        cluster.names = {
            "{J}": held,
            "{K}": other,
            "{N}": held.partition(".")[0],
            "{A}": array,
            "{S}": array.replace("[]", "[1]"),
            "/home/alice": str(cluster.work),
            "group_list=alice": f"group_list={MY_GROUP}",
            "group_list=bob": "group_list=no-such-group",
        }
        yield cluster


def localised(text, cluster):
    for name, value in cluster.names.items():
        text = text.replace(name, value)
    return text


async def alter_as_plain_user(cluster, case):
    """The cluster's owner is a manager, so alice's job and her change go in under her own name."""
    async with cluster.client("alice") as alice:
        job = msgspec.convert(parse_options(case["argv"])[0] | {"script": "true"}, api.JobRequest)
        job_id = await alice.submit(job, workdir=str(cluster.work))
        try:
            await alice.alter(job_id, msgspec.convert(parse_options(case["then_qalter"])[0], api.Options))
        except Refused as refused:
            return job_id, str(refused)
        return job_id, None


@pytest.mark.parametrize("case", QSUB, ids=lambda case: case["id"])
async def test_qsub(stopped, case):
    script = localised(case.get("script", "#!/bin/sh\ntrue\n"), stopped)
    for name in ("job.sh", "my job.sh"):
        (stopped.work / name).write_bytes(script.encode())
    if case.get("qalter_as") == "owner":
        job_id, complaint = await alter_as_plain_user(stopped, case)
    else:
        words = [localised(word, stopped) for word in case["argv"]]
        env = {"HOME": str(stopped.work)} | case.get("env", {})
        result = stopped.run("qsub", *words, input=script, env=env, status=None)
        job_id = result.stdout.strip()
        assert bool(job_id) == (result.returncode == 0 and "-z" not in words)
        if "then_qalter" in case:
            result = stopped.run("qalter", *case["then_qalter"], job_id, status=None)
        complaint = result.stderr if result.returncode else None
    assert case["want"] in ("either", "accept" if complaint is None else "refuse"), complaint
    if complaint is not None:
        assert len(complaint) > 20 and "fault in batchbus" not in complaint
    elif job_id and case["want"] == "accept":
        async with stopped.client() as client:
            totals = (await client.job(job_id)).detail.resources
        assert {name: totals.get(name) for name in case.get("totals", {})} == case.get("totals", {})
        compare_with_openpbs(stopped, job_id, case)


def compare_with_openpbs(cluster, job_id, case):
    seen = case["openpbs"]
    if "quirk" in seen or not seen.keys() & {"attributes", "variables"}:
        return
    job, attributes = cluster.job(job_id), seen.get("attributes", {})
    assert {name: str(job.get(name)) for name in attributes.keys() - NOT_COMPARED} == {
        name: value for name, value in attributes.items() if name not in NOT_COMPARED
    }
    for name in attributes.keys() & {"Output_Path", "Error_Path"}:
        path = localised(attributes[name], cluster).replace("{SEQ}", job_id.partition(".")[0].removesuffix("[]"))
        if "$" not in path:
            assert job[name].partition(":")[2].startswith(path.partition(":")[2])
    if "variables" in seen:
        assert {n: v for n, v in job["Variable_List"].items() if not n.startswith("PBS_O_")} == seen["variables"]


@pytest.fixture(scope="module")
def big_site(tmp_path_factory):
    """Has every queue and resource that the scripts name, and nodes that can hold them all."""
    resources = {name: kind.split(":") for case in SCRIPTS for name, kind in case.get("site_resources", {}).items()}
    site = 'name = "sched.example.org"\n[queues.workq]\n'
    site += "".join(f"[queues.{name}]\n" for name in {case.get("queue") for case in SCRIPTS} - {None})
    site += "".join(
        f'[resources.{name}]\nscope = "{scope}"\ntype = "{kind}"\n' for name, (scope, kind) in resources.items()
    )
    has = "ncpus=160:mem=2tb:ngpus=2:scratch_local=1tb:gpu_cap=sm_80:gpu_mem=40gb"
    has += ":infiniband=a:model=mid:system=north:fast"
    with Cluster(tmp_path_factory.mktemp("scripts"), site, [f"node0{n}:{has}" for n in range(4, 8)]) as cluster:
        (cluster.work / "logs").mkdir()
        cluster.names = {
            "41[]": cluster.shell("true", "-J", "1-2"),
            "labshare": MY_GROUP,
            "#PBS -k oe\n": "#PBS -k oed\n",
        }
        yield cluster


OUTPUT = {
    "alcf_whole_nodes.pbs": "4\n",
    "array_step.pbs": "piece 3\n",
    "crlf.pbs": "windows\n",
    "csh_minutes_seconds.pbs": "finished\n",
    "group_and_umask.pbs": "0007\n",
    "torque_array.pbs": "seed 0\n",
    "torque_property.pbs": "48\n",
}
REFUSALS = {
    "cray_mpp.pbs": 'line 2: there is no resource "mppwidth"; write select=6:ncpus=16:mpiprocs=16',
    "select_plus_mem.pbs": "line 3: mem is given outside select; put it in the chunk",
    "memory_without_unit.pbs": "line 2: mem: 60 has no unit, so it means 60 bytes; did you mean 60gb?",
    "unfilled_template.pbs": 'line 3: walltime: "FILL_ME_IN" is not a duration',
}


@pytest.mark.parametrize("case", SCRIPTS, ids=lambda case: case["file"])
async def test_script(big_site, case):
    name = case["file"]
    text = localised((CASES / "pbs/scripts" / name).read_bytes().decode(), big_site)
    (big_site.work / name).write_bytes(text.encode())
    result = big_site.run("qsub", name, status=0 if case["accept"] else None)
    if not case["accept"]:
        assert result.returncode and REFUSALS[name] in result.stderr
        return
    assert ("directive ignored" in result.stderr) == ("warn" in case)
    async with big_site.client() as client:
        await client.wait(job_id := result.stdout.strip())
        job = await client.job(job_id)
        totals, array = job.detail.resources, case["array"]
        first = await client.job(job_id.replace("[]", f"[{array['start']}]")) if array else job
    want = [case[field] for field in ("ncpus", "mem_bytes", "walltime_s", "nodect")]
    assert [totals.get(name) for name in ("ncpus", "mem", "walltime", "nodect")] == want
    assert (job.queue, totals["place"]) == (case["queue"] or "workq", case.get("place", totals["place"]))
    assert not array or job.detail.array.finished == array["count"]
    if "csh" in text and not shutil.which("csh"):
        pytest.skip("there is no csh to run it")
    assert job.exit_status == 0, job.comment
    with open(first.detail.stdout) as output:
        assert output.read().endswith(OUTPUT.get(name, "\n"))
