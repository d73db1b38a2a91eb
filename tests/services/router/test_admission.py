import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchbus import JobRequest, Refused, limits
from batchbus.model.resources import BUILT_IN
from batchbus.refusal import Code
from batchbus.site.select_parser import Piece, format_select, parse_nodes, parse_place, parse_select
from tests.cluster import CASES, EXAMPLE_SITE
from tests.pipeline import Pipeline

UV_SITE = EXAMPLE_SITE.partition("[allocation]")[0].replace('name = "demo"', 'name = "pbs1"')
UV_CONFIGS = {
    None: UV_SITE,
    "set server default_queue=uv": UV_SITE.replace('default_queue = "workq"', 'default_queue = "uv"'),
    "set queue uv default_chunk.ncpus=64": UV_SITE.replace('{ mem = "400mb" }', '{ mem = "400mb", ncpus = 64 }'),
}
QUEUES = """
default_queue = "route"
[queues.route]
route_to = ["staff", "closed", "short", "long"]
[queues.staff]
users = ["sam"]
[queues.closed]
enabled = false
[queues.short]
max = { walltime = "01:00:00", mem = "1000mb" }
default = { walltime = "10:00" }
[queues.long]
min = { ncpus = 2 }
max = { walltime = "48:00:00" }
[allocation]
minimum = { mem = "256mb" }
maximum = { ncpus = 64 }
"""


@pytest.mark.parametrize("case", json.loads((CASES / "pbs/uvsize.json").read_text())["cases"], ids=lambda c: c["id"])
def test_uvsize_follows_the_intent_of_the_hook(case):
    request = case["request"]
    site = Pipeline(UV_CONFIGS[request.get("config")], nodes=())
    job = site.qsub(*request["qsub"])
    try:
        if "qalter" in request:
            site.qalter(job, *request["qalter"])
        if "qmove" in request:
            site.qalter(job, "-q", *request["qmove"])
    except Refused:
        result = "reject"
    else:
        result = "accept" if "qmove" in request else site.totals(job).get("uvsize", "unset")
    assert result == case["want"]


def test_a_job_is_classed_when_a_routing_queue_sends_it_on_and_its_owner_cannot_class_it():
    site = Pipeline(UV_SITE)
    job = site.qsub("-q", "route", "-l", "select=200")
    assert (site.job(job).queue, site.totals(job)["uvsize"]) == ("uv", "large")
    with pytest.raises(Refused, match="uvsize is set by the site's rules"):
        site.qsub("-q", "uv", "-l", "uvsize=small", user="root")


@pytest.mark.parametrize(
    ("user", "resources", "queue", "walltime"),
    [
        ("sam", "ncpus=1", "staff", None),
        ("alice", "ncpus=1", "short", 600),
        ("alice", "ncpus=2,walltime=2:00:00", "long", 7200),
        ("alice", "ncpus=2,mem=900mb", "long", 48 * 3600),
    ],
)
def test_a_routing_queue_picks_the_first_queue_that_takes_the_rounded_job(user, resources, queue, walltime):
    site = Pipeline(QUEUES)
    job = site.qsub("-l", resources, user=user)
    assert (site.job(job).queue, site.totals(job).get("walltime")) == (queue, walltime)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-q staff", "alice may not use queue staff"),
        ("-q closed", "queue closed is not taking jobs"),
        ("-q shrot", "did you mean short?"),
        ("-q short -l mem=900mb", "mem=1gb once rounded up, and queue short takes at most 1000mb"),
        ("-q short -l min_walltime=2:00:00", "takes at most 01:00:00"),
        ("-q long", "ncpus=1, and queue long takes at least 2"),
        ("-l walltime=99:00:00", "long: "),
        ("-q long -l ncpus=65", "the most for one chunk is 64"),
        ("-l ncpu=2", "did you mean ncpus?"),
        ("-l mem=60", "did you mean 60gb?"),
        ("-l select=1:ppn=4", "write ncpus=4"),
        ("-l nodes=1:pnn=4", "use ppn"),
        ("-l nodes=1,ppn=4", "like nodes=2:ppn=4"),
        ("-l select=1:walltime=1:00:00", "put a comma before walltime"),
        ("-l select=2:mem=4gb:ncpus=4,mem=8gb", "select=2:ncpus=4:mem=8gb"),
        ("-u bob", "cannot run as"),
        ("-I", "interactive jobs are not supported"),
        ("-W stagein=a@h:b", "files are not staged"),
    ],
)
def test_a_refusal_names_the_cause(words, message):
    with pytest.raises(Refused) as refusal:
        Pipeline(QUEUES).qsub(*words.split())
    assert message in str(refusal.value)


def test_a_job_that_can_shrink_cannot_outlast_its_queue():
    site = Pipeline(QUEUES)
    site.qsub("-q", "short", "-l", "min_walltime=5:00")
    assert site.orders[0][1].launches[0].terms.walltime == 3600


@pytest.mark.parametrize(
    ("directives", "line"),
    [
        ("#PBS -N a\n#PBS -l select=1:ncpu=2", 3),
        ("#PBS -l select=1:ncpus=65\n#PBS -q long", 2),
        ("\n#PBS -q nosuch", 3),
        ("#PBS -l select=1\n#PBS -l mem=1gb", 3),
        ("#PBS -J 4-1", 2),
        ("#PBS -N a\n#PBS -W depend=afterok:99", 3),
        ("#PBS -p 5000", 2),
        ("#PBS -v MISSING", 2),
        ("#PBS -a 99", 2),
    ],
)
def test_a_refusal_names_the_line(directives, line):
    with pytest.raises(Refused, match=f"^line {line}: "):
        Pipeline(QUEUES).qsub(script=f"#!/bin/sh\n{directives}\ntrue\n")


def test_the_script_is_not_blamed_for_what_the_command_line_said():
    with pytest.raises(Refused) as refusal:
        Pipeline().qsub("-l", "walltime=soon", script="#PBS -l walltime=10\n")
    assert refusal.value.line == 0


def test_what_is_ignored_earns_a_note():
    site = Pipeline()
    site.qsub(
        "-m", "abe", "-c", "s", script="#pbs -q x\n#PBS -l ncpus=2\n#PBS -l ncpus=3\n#PBS -M a@b\ntrue\n#PBS -h\n"
    )
    starts = [
        "line 1: this is a comment",
        "line 3: ncpus ignored",
        "line 6: directive ignored",
        "-m has",
        "-M has",
        "-c has",
    ]
    assert [note[: len(start)] for note, start in zip(site.notes, starts, strict=True)] == starts


@pytest.mark.parametrize(
    ("words", "path", "warns"),
    [
        ("-t 1-3", "/work/STDIN.o1-2", False),
        ("-t 1-3 -o log", "/work/log-2", False),
        ("-t 1-3 -o logs/", "/work/logs/1[2].server.OU", False),
        ("-t 1-3 -o /dev/null", "/dev/null", False),
        ("-J 1-3", "/work/STDIN.o1.2", False),
        ("-J 1-3 -o log.^array_index^", "/work/log.2", False),
        ("-J 1-3 -j oe -e unused", "/work/STDIN.o1.2", False),
        ("-J 1-3 -o log", "/work/log", True),
    ],
)
def test_each_member_has_its_own_output_or_its_owner_is_told(words, path, warns):
    site = Pipeline('name = "server"')
    site.qsub(*words.split())
    assert site.job("1[2]").detail.stdout == path
    assert any("every member adds to" in note for note in site.notes) == warns


def test_one_bad_job_refuses_its_whole_request():
    site = Pipeline()
    with pytest.raises(Refused) as refusal:
        site.submit([JobRequest(command=["true"]), JobRequest(command=["true"], queue="nosuch")])
    assert (refusal.value.job, site.state.last_id) == (1, 0)


@pytest.mark.parametrize(
    "jobs",
    [
        [JobRequest(script="#" * (limits.SCRIPT_BYTES + 1))],
        [JobRequest(script="", variables={"A": "x" * limits.VARIABLE_BYTES})],
        [JobRequest(script="", variables=dict.fromkeys("ABCDEF", "x" * 100_000))],
        [JobRequest(script="", resources={"select": str(limits.CHUNKS + 1)})],
        [JobRequest(script="", resources={"select": "+".join("1" * (limits.CHUNK_KINDS + 1))})],
        [JobRequest(script="", resources={"select": f"1:mpiprocs={limits.MPI_PROCESSES + 1}"})],
        [JobRequest(script="", array=f"0-{limits.ARRAY_MEMBERS}")],
        [JobRequest(command=["x" * limits.COMMAND_BYTES])],
        [JobRequest(script="")] * (limits.JOBS_PER_REQUEST + 1),
    ],
)
def test_input_past_a_limit_is_refused_with_the_limit(jobs):
    with pytest.raises(Refused, match="the limit is") as refusal:
        Pipeline().submit(jobs)
    assert refusal.value.code == Code.TOO_LARGE


def test_a_hundred_thousand_chunks_are_placed_as_one_slot():
    site = Pipeline(nodes=["big:ncpus=100000"])
    assert [(slot.node, slot.count) for slot in site.job(site.qsub("-l", "select=100000")).detail.slots] == [
        ("big", 100_000)
    ]


def test_equal_scripts_environments_and_requests_are_held_once():
    site = Pipeline(nodes=())
    first, second = (site.state.jobs[site.qsub("-l", "ncpus=2", script="echo same")] for _ in range(2))
    assert first.script is second.script and first.environment is second.environment and first.request is second.request


PIECES = st.builds(
    Piece,
    st.integers(1, 99),
    st.fixed_dictionaries(
        {},
        optional={
            "ncpus": st.integers(0, 999),
            "mem": st.integers(0, 1 << 50),
            "accelerator": st.booleans(),
            "arch": st.text("ab ,:+='", min_size=1),
        },
    ),
    st.fixed_dictionaries({}, optional={"host": st.lists(st.text("abc", min_size=1), min_size=1)}),
)


@given(st.lists(PIECES, min_size=1))
def test_a_select_survives_being_written_and_read(pieces):
    assert parse_select(format_select(pieces, BUILT_IN), BUILT_IN) == pieces


TOKENS = [
    "ncpus",
    "mem",
    "ppn",
    "gpus",
    "host",
    "group",
    "excl",
    "pack",
    "=",
    "=",
    ":",
    ":",
    "+",
    "#",
    '"',
    "^",
    " ",
    "²",
    "gb",
]
NEAR = st.lists(st.sampled_from(TOKENS) | st.integers(0, 10**30).map(str) | st.text(max_size=2)).map("".join)


@given(NEAR)
def test_any_text_gives_chunks_or_a_refusal(text):
    with suppress(Refused):
        assert parse_select(text, BUILT_IN)[0].count > 0
    with suppress(Refused):
        assert parse_nodes(text, BUILT_IN)[0][0].count > 0
    with suppress(Refused):
        assert parse_place(text, BUILT_IN)


@given(st.dictionaries(st.sampled_from([*BUILT_IN, "procs", "mppwidth", "mppnppn", ""]), NEAR, max_size=3), NEAR, NEAR)
def test_any_request_becomes_a_job_that_can_be_shown_or_is_refused(resources, array, depend):
    site = Pipeline(QUEUES)
    for fields in ({"resources": resources}, {"array": array}, {"depend": depend}, {"name": depend}):
        with suppress(Refused):
            assert site.job(site.qsub(**fields)).state in "QRB"
