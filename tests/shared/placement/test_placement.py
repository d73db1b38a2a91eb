from itertools import product
from random import Random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from batchbus.feasibility.backfill import fit_now
from batchbus.messages import events
from batchbus.placement.first_fit import free_room, place
from tests.pipeline import Pipeline

SITE = """
[resources.fabric]
type = "string"
scope = "chunk"
[resources.caps]
type = "string_array"
scope = "chunk"
[resources.fast]
type = "boolean"
scope = "chunk"
[resources.gpu_mem]
type = "size"
scope = "chunk"
[resources.licence]
type = "long"
consumable = true
available = 3
"""
NODES = (
    "a:ncpus=4:mem=8gb:fabric=x",
    "b:ncpus=8:mem=8gb:fabric=y:fast:caps=sm80,sm90",
    "c:ncpus=8:mem=32gb:fabric=y:ngpus=2:gpu_mem=40gb",
)


@pytest.mark.parametrize(
    ("resources", "nodes"),
    [
        ("select=3:ncpus=4", "abb"),
        ("select=2:ncpus=4,place=pack", "bb"),
        ("select=3:ncpus=1,place=scatter", "abc"),
        ("select=2:ncpus=4,place=scatter:group=fabric", "bc"),
        ("select=1:mem=9gb", "c"),
        ("select=1:ngpus=1", "c"),
        ("select=1:gpu_mem=24gb", "c"),
        ("select=1:vmem=1pb", "a"),
        ("select=1:fast=true", "b"),
        ("select=1:fast=false:ncpus=8", "c"),
        ("select=1:fabric=^x:host=^b", "c"),
        ('select=1:caps="sm70,sm90"', "b"),
        ("select=1:host=C.example.org", "c"),
        ("nodes=c+1:fast", "cb"),
        ("select=1:ncpus=1+1:host=a:ncpus=4+1:ngpus=1,place=scatter", "bac"),
        ("select=1:ncpus=4+2:ncpus=8", "abc"),
    ],
)
def test_chunks_go_where_they_fit(resources, nodes):
    site = Pipeline(SITE, NODES)
    assert "".join(site.where(site.qsub("-l", resources))) == nodes


def test_an_exclusive_job_neither_joins_others_nor_is_joined():
    site = Pipeline(SITE, NODES)
    jobs = [site.qsub("-l", resources) for resources in ("ncpus=1", "select=1,place=excl", "ncpus=4")]
    assert [site.where(job) for job in jobs] == [["a"], ["b"], ["c"]]


def test_a_licence_is_shared_by_the_whole_site():
    site = Pipeline(SITE, NODES)
    first, second = site.qsub("-l", "licence=2"), site.qsub("-l", "licence=2")
    assert "licence (it needs 2, and 1 of 3 are free)" in site.job(second).comment
    site.end(first)
    assert site.running == [second]


@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ("ncpus=200", "ncpus (it needs 200 on a node, and 3 nodes have at most 8)"),
        ("select=6:ncpus=4", "room for 5 of its 6 chunks"),
        ("select=4,place=scatter", "Not enough nodes available (room for 3 of its 4 chunks)"),
        ("select=3:ncpus=4,place=pack", "ncpus (it needs 12 on a node"),
        ("select=1:fabric=z", "no node has fabric=z"),
        ("licence=4", "it needs 4, and 3 of 3 are free"),
    ],
)
def test_a_job_that_can_never_fit_says_so_at_submit_and_blocks_nobody(resources, cause):
    site = Pipeline(SITE, NODES)
    job = site.qsub("-l", resources)
    assert site.notes == [site.job(job).comment]
    assert site.notes[0].startswith("Can Never Run") and cause in site.notes[0]
    assert [site.qsub()] == site.running


PAIRS = st.tuples(st.integers(1, 9), st.integers(1, 4))


@given(st.lists(PAIRS, min_size=1, max_size=3), st.lists(PAIRS, min_size=1, max_size=5), st.booleans())
@example([(8, 4), (8, 4)], [(6, 1)] * 2 + [(5, 1)] * 4, False)
@example([(8, 4), (8, 4)], [(7, 1)] * 2 + [(5, 1)] * 2 + [(4, 1)] * 2, False)
def test_a_job_starts_on_idle_nodes_if_there_is_any_way_to_place_it(nodes, chunks, scatter):
    def works(choice):
        loads = [[chunk for chunk, at in zip(chunks, choice, strict=True) if at == n] for n in range(len(nodes))]
        return all(
            sum(c for c, _ in load) <= 2 * cpus and sum(m for _, m in load) <= 2 * mem and not (scatter and load[1:])
            for load, (cpus, mem) in zip(loads, nodes, strict=True)
        )

    site = Pipeline(nodes=[f"n{n}:ncpus={2 * cpus}:mem={2 * mem}gb" for n, (cpus, mem) in enumerate(nodes)])
    select = "+".join(f"1:ncpus={cpus}:mem={mem}gb" for cpus, mem in chunks)
    site.qsub("-l", f"select={select},place={'scatter' if scatter else 'free'}")
    assert bool(site.running) == any(map(works, product(range(len(nodes)), repeat=len(chunks))))


@pytest.mark.parametrize("seed", range(2))
def test_on_many_nodes_no_job_waits_that_a_look_at_every_node_would_place(seed):
    choose = Random(seed).choice
    site = Pipeline(nodes=[f"n{n}:ncpus=8:mem={choose([4, 8])}gb" for n in range(60)])
    state, waited = site.negotiator.state, 0
    for _ in range(90):
        select = f"{choose([1, 1, 3, 9])}:ncpus={choose([1, 2])}:mem={choose([1, 3, 5])}gb"
        site.qsub("-l", f"select={select},place={choose(['free', 'scatter', 'pack'])},walltime=60", "-J", "1-2")
        site.end_all([job for job in site.state.running.values() if choose(range(60)) == 0])
        site.round([events.MarkNodes(site.origin("root"), [choose(list(site.nodes))], choose([False, False, True]))])
        for job in state.jobs.values():
            anywhere = place(job.request, state.nodes.values(), free_room(job.request))
            assert bool(fit_now(state, job)) == bool(anywhere)
            waited += not anywhere and len(state.open_nodes) > 32
    assert waited > 100
