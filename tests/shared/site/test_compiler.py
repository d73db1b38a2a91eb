import re

import pytest

from batchbus import JobRequest, Refused
from batchbus.site.compiler import compile_site
from tests.cluster import EXAMPLE_SITE, ROOT
from tests.pipeline import Pipeline

RULE = '[[rules]]\nname = "r"\n'


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("name = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ('nmae = "x"', 'no key "nmae"; did you mean name?'),
        ("name = 3", "Expected `str`"),
        ('name = "a b"', "cannot end a job id"),
        ('default_queue = "x"', 'default_queue: Unknown queue "x"'),
        ("[queues.a]\ndefaults = {}", 'queues.a: there is no key "defaults"'),
        ('[queues.a]\nmax = { waltime = "1:00" }', "did you mean walltime?"),
        ("[queues.a]\nmax = { mem = 64 }", "did you mean 64gb?"),
        ('[queues.a]\nmax = { arch = "x" }', "arch is not an amount"),
        ('[queues.a]\ndefault = { select = "1:foo=1" }', 'no resource "foo"'),
        ("[queues.a]\ndefault = { ncpus = 4 }\nmax = { ncpus = 2 }", "default is above max"),
        ("[queues.a]\ndefault_chunk = { walltime = 5 }", "not a resource of chunks"),
        ('[queues.a]\nroute_to = ["b"]', 'no queue "b"'),
        ('[queues.a]\nroute_to = ["b"]\n[queues.b]\nroute_to = ["a"]', "route in a loop"),
        ('[resources.x]\ntype = "int"', "resources.x: Invalid enum value 'int'"),
        ('[resources.mem]\ntype = "long"', "already defined"),
        ('[resources.queue]\ntype = "long"', "use this name for something else"),
        ('[resources.x]\ntype = "string"\nconsumable = true', "only a long or a size"),
        ('[resources.x]\ntype = "long"\nconsumable = true', "available"),
        (RULE, 'rule "r": it does nothing'),
        (RULE + 'when = "ncpu > 1"\nrefuse = "no"', "did you mean ncpus?"),
        (RULE + 'when = "byts(1)"\nrefuse = "no"', "did you mean bytes?"),
        (RULE + 'when = "ncpus >"\nrefuse = "no"', 'rule "r": when: '),
        (RULE + 'refuse = "{nosuch}"', 'refuse: there is no resource or fact "nosuch"'),
        (RULE + 'set = { software = "matlab" }', "to mean the text, quote it"),
        (RULE + 'set = { ncpus = "1" }', "use set_chunk"),
        (RULE + "route = '\"nosuch\"'", 'Unknown queue "nosuch"'),
        (RULE + 'on = ["run"]\nrefuse = "no"', "Invalid enum value 'run'"),
        ((RULE + 'refuse = "no"\n') * 2, "defined twice"),
        ("[allocation]\nminimum = { ncpus = 4 }\nmaximum = { ncpus = 2 }", "minimum is above maximum"),
        ('[[quotas]]\nname = "q"\nrunning = { job = 1 }', "did you mean jobs?"),
        ('[[quotas]]\nname = "q"\nrunning = { jobs = -1 }', "is negative"),
        ('[[quotas]]\nname = "q"\nrunning = { walltime = 1 }', "not consumable"),
    ],
)
def test_a_faulty_site_file_is_refused_with_the_place_and_the_cause(site, message):
    with pytest.raises(Refused, match=re.escape(message)):
        compile_site(site)


def test_a_site_file_saved_on_windows_means_the_same():
    clean, saved = compile_site(EXAMPLE_SITE), compile_site("\ufeff" + EXAMPLE_SITE.replace("\n", "\r\n"))
    assert (saved.queues, saved.rules, saved.quotas) == (clean.queues, clean.rules, clean.quotas)


def test_a_walltime_may_be_written_as_a_toml_time():
    assert compile_site("[queues.a]\nmax = { walltime = 12:30:00 }").queues["a"].max == {"walltime": 45000}


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("[queues.uv]", "[queues.uw]", None),
        ('name = "demo"', 'name = "other"', "would change every job's id"),
        ('type = "size"', 'type = "long"', "resource scratch_local would be removed or redefined"),
    ],
)
def test_a_change_that_would_orphan_a_live_job_changes_nothing_until_the_job_has_gone(before, after, message):
    site = Pipeline(EXAMPLE_SITE)
    job = site.qsub("-h", "-q", "uv", "-l", "scratch_local=1gb")
    changed = EXAMPLE_SITE.replace(before, after).replace('["uv"]', '["workq"]')
    with pytest.raises(Refused, match=message or "queue uv would no longer run jobs"):
        site.apply(changed)
    assert site.state.catalog.version == 1
    site.control("delete", job)
    site.apply(changed)
    assert site.state.catalog.version == 2


@pytest.mark.parametrize(
    "rule", ['when = "ncpus / 0 > 1"\nrefuse = "no"', "set = { nice = '\"high\"' }", 'route = "5"']
)
def test_a_rule_that_gives_an_error_refuses_the_job_and_names_itself(rule):
    with pytest.raises(Refused, match='site rule "r" gives'):
        Pipeline(RULE + rule).qsub()


def test_rules_that_route_in_a_circle_refuse_the_job():
    site = Pipeline("[queues.a]\n[queues.b]\n" + RULE + 'route = \'queue == "a" ? "b" : "a"\'')
    with pytest.raises(Refused, match="a > b > a"):
        site.qsub()


def test_an_alter_does_not_shed_what_a_rule_set_at_submit():
    site = Pipeline(RULE + 'on = ["submit"]\nset = { nice = 5 }', nodes=())
    job = site.qsub()
    site.qalter(job, "-N", "renamed")
    assert site.totals(job)["nice"] == 5


def recipe(title):
    """The site file under a heading of docs/rules.md."""
    section = (ROOT / "docs/rules.md").read_text().partition(f"### {title}\n")[2]
    return Pipeline(re.search(r"```toml\n(.*?)```", section, re.DOTALL)[1], nodes=())


def chunks(site, job):
    return [chunk.values for chunk in site.state.jobs[job].request.chunks]


def test_recipe_for_who_asks_from_where():
    site = recipe("Act on who asks, from where, and with what environment")
    assert site.totals(site.qsub("-v", "LAB=optics"))["software"] == "optics"
    with pytest.raises(Refused, match="login1"):
        site.qsub("-q", "secure")
    job = site.qsub()
    with pytest.raises(Refused, match="ask a manager"):
        site.qalter(job, "-q", "urgent")
    site.qalter(job, "-q", "urgent", user="root")
    assert site.job(job).queue == "urgent"


def test_recipe_for_arithmetic_on_chunks():
    site = recipe("Do arithmetic on totals and chunks")
    assert site.totals(site.qsub("-l", "select=1:ncpus=16:ngpus=2+1:ncpus=18"))["ncpus"] == 34
    with pytest.raises(Refused, match="8 cpus for each GPU"):
        site.qsub("-l", "select=1:ncpus=17:ngpus=2")
    with pytest.raises(Refused, match="multiple of 18"):
        site.qsub("-l", "select=4:ncpus=20")
    assert site.totals(site.qsub("-l", "select=4:ncpus=36"))["ncpus"] == 144


def test_recipe_for_presence_lists_and_prefixes():
    site = recipe("Test presence, lists and prefixes")
    for words, message in [
        ("-l select=1:vmem=1gb", "vmem"),
        ("-l software=ansys_2027", "licensed"),
        ("-l select=2:ngpus=1,place=scatter:excl", "whole nodes"),
    ]:
        with pytest.raises(Refused, match=message):
            site.qsub(*words.split())
    assert site.job(site.qsub("-l", "software=ansys_2027", user="patricia")).state == "Q"


def test_recipe_for_quoting_values():
    with pytest.raises(Refused, match=re.escape("alice asks for 96gb on 2 cpus, which is 48 GB a cpu")):
        recipe("Refuse with a message that quotes values").qsub("-l", "ncpus=2,mem=96gb")


def test_recipe_for_setting_resources():
    site = recipe("Set a job resource, add to every chunk, extend place")
    job = site.qsub("-l", "select=1:ncpus=99+1,place=scatter")
    assert (site.totals(job)["size_class"], site.totals(job)["place"]) == ("large", "scatter:group=cluster")
    assert [chunk["node_owner"] for chunk in chunks(site, job)] == ["everybody"] * 2


def test_recipe_for_chunk_defaults():
    site = recipe("Work out defaults for each chunk")
    job = site.qsub("-l", "select=1:ncpus=16:ompthreads=4+1:ncpus=8+1:ncpus=8:mpiprocs=2")
    assert [chunk["mpiprocs"] for chunk in chunks(site, job)] == [4, 8, 2]


@pytest.mark.parametrize(
    ("resources", "queue"),
    [("mem=1tb,walltime=1:00", "bigmem"), ("walltime=1:00", "short"), ("walltime=9:00:00", "workq")],
)
def test_recipe_for_routing(resources, queue):
    site = recipe("Route by memory, walltime or interactivity")
    assert site.job(site.qsub("-l", resources)).queue == queue


def test_recipe_for_splitting_a_flat_request():
    site = recipe("Split a flat request over nodes")
    preview = site.admission([JobRequest(script="#PBS -l ncpus=96,mem=380gb")], site.origin("alice")).preview()
    assert preview.resource_list["select"] == "2:ncpus=48:mem=190gb"
    assert (preview.rules, preview.resource_list["place"]) == (["split-wide-jobs"], "free")
