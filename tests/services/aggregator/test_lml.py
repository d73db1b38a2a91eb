import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from batchbus.lml.drop import FILES, READY, write_folder
from batchbus.lml.filters import Filter
from batchbus.lml.layout import requested_layout, usual_layout
from batchbus.lml.markup import document
from batchbus.lml.merging import SCHEMA_TYPES, merge, read_clusters
from batchbus.lml.sheets import FOREIGN_JOBS, SYSTEM_TIME, Rows, pack, unpack
from batchbus.lml.views import full_lml
from batchbus.refusal import Refused, printable
from batchbus_aggregator.lml.jobs import JobRows, member_number
from batchbus_aggregator.lml.raw import snapshot
from tests.cluster import CASES, ROOT
from tests.pipeline import Pipeline

OUTSIDE = ROOT.parent / "shared"
ODD_NAME = 'a<b>&"c" <!-- é='
ADAPTER = [CASES / "lml/adapter-nodes.xml", CASES / "lml/adapter-jobs.xml"]
REQUEST = CASES / "lml/request.xml"
LINES = (
    r'</?(objects|information|info|lml:lgui)>|<info oid="\w+" type="short">',
    r'<object id="(?!gpu)\w+" name="[^\s"]+" type="\w+"/>',
    r' <data key="\w+" value="(?! )[^">]+(?<!=)"/>',
)


@pytest.fixture
def site():
    site = Pipeline(nodes=["gpu1:ncpus=8:ngpus=1", "n2:ncpus=8"])
    site.end(site.qsub(), status=3)
    site.qsub("-l", "select=3:ncpus=4", "-l", "walltime=100", "-N", ODD_NAME)
    site.qsub("-J", "1-3%2", "-l", "walltime=100")
    site.qsub("-h", user="bob")
    site.reserve(("select=2:ncpus=3", 600), arrival=1000, name="a demo")
    return site


def outside(path):
    if not (OUTSIDE / path).exists():
        pytest.skip("the LML schema and samples are not beside the project")
    return OUTSIDE / path


def sheets_of(site, accounts=False):
    return unpack(pack(snapshot(site.model, JobRows(), accounts).text()))


def merged(site, paths, **options):
    return merge(sheets_of(site), read_clusters(list(map(str, paths))), SCHEMA_TYPES, **options)


def views(sheets, request=None):
    layout = requested_layout(str(request)) if request else usual_layout()
    if not request:
        layout.add_totals()
    return "".join(full_lml(sheets, layout))


def tree(text):
    return etree.fromstring("".join(text).encode())


def objects(text, kind):
    root = tree(text)
    infos = {info.get("oid"): {data.get("key"): data.get("value") for data in info} for info in root.iter("info")}
    found = [item for item in root.iter("object") if item.get("type") == kind]
    by_name = {item.get("name"): infos[item.get("id")] for item in found}
    assert len(by_name) == len(found)
    return by_name


def rows(text, table):
    return [[cell.get("value") for cell in row] for row in tree(text).find(f"table[@id='{table}']").iter("row")]


def drawn(text):
    """Each node's cores, as a client works them out from the display."""
    root, names, nodes = tree(text), {}, {}
    jobs = {item.get("id"): item.get("name") for item in root.iter("object")} | {"empty": None}

    def span(element):
        return range(int(element.get("min")), int(element.get("max")) + 1)

    for series in root.find("nodedisplay/scheme"):
        for place, index in enumerate(span(series)):
            assert index not in names
            name = series.get("mask") % index if series.get("mask") else series.get("map").split(",")[place]
            names[index] = name, len(span(series[0]))
    for element in root.find("nodedisplay/data"):
        for name, count in map(names.get, span(element)):
            nodes[name] = [jobs[element.get("oid")]] * count
            for part in element.iter("el2"):
                for core in span(part):
                    nodes[name][core] = jobs[part.get("oid")]
    return nodes


def odd_lines(text):
    return [line for line in text.split("\n")[2:-1] if "!--" in line or not re.fullmatch("|".join(LINES), line)]


@pytest.mark.parametrize(
    "make",
    [
        lambda site: site.lml(),
        lambda site: views(sheets_of(site)),
        lambda site: views(sheets_of(Pipeline(nodes=()))),
        lambda site: views(sheets_of(site), REQUEST),
        lambda site: views(sheets_of(site), outside("outside/lml-samples/layout_default.xml")),
        lambda site: views(sheets_of(site), outside("outside/lml-samples/request_with_arguments.xml")),
        lambda site: views(merged(site, [*ADAPTER, *ADAPTER, *sorted(outside("cases/lml").iterdir())])),
    ],
    ids=["raw", "views", "empty", "request", "ptp_layout", "ptp_arguments", "merged"],
)
def test_lml_is_valid_against_its_schema(site, make):
    etree.XMLSchema(file=str(outside("outside/lml-schema/lgui.xsd"))).assertValid(tree(make(site)))


def test_lml_keeps_to_the_lines_that_llview_reads(site):
    assert odd_lines(site.lml()) == odd_lines("".join(document(merged(site, ADAPTER)))) == []


@given(st.text(st.characters() | st.sampled_from('<>&"!-=\n\t %\0\ufffe\ud800'), min_size=1))
def test_any_text_stays_text(text):
    sheet = Rows()
    sheet.add("job", "j1", text, {"name": text})
    lml = "".join(document(unpack(pack(sheet.text()))))
    assert odd_lines(lml) == []
    assert list(objects(lml, "job").values()) == [{"name": printable(text)}]


def test_lml_says_what_runs_where(site):
    jobs = objects(site.lml(), "job")
    assert (jobs["2"]["name"], jobs["2"]["vnodelist"], jobs["2"]["totalcores"]) == (ODD_NAME, "(gpu1,8)(n2,4)", "12")
    assert {job["step"]: (job["state"], job["reason"]) for job in jobs.values()} == {
        "1": ("Failed", "None"),
        "2": ("Running", "None"),
        "30000000001": ("Running", "None"),
        "30000000002": ("Running", "None"),
        "3": ("Pending", "JobArrayTaskLimit"),
        "4": ("Pending", "JobHeldUser"),
    }
    assert jobs["2"]["starttime"] == f"{datetime.fromtimestamp(site.now):%Y-%m-%d %H:%M:%S}"


def test_past_so_many_kinds_of_job_the_nodes_are_not_looked_at(monkeypatch):
    monkeypatch.setattr("batchbus_aggregator.lml.reasons._NODE_LOOKS", 10)
    site = Pipeline('[[quotas]]\nname = "few"\nusers = ["bob"]\nrunning = { ncpus = 4 }', nodes=())
    for user, cores in (("alice", 8), ("alice", 7), ("alice", 8), ("bob", 4)):
        site.qsub("-l", f"select=ncpus={cores}", user=user)
    site.qsub("-l", "select=ncpus=5", user="bob")
    reasons = [job["reason"] for job in objects(site.lml(), "job").values()]
    assert reasons == ["NodeDown", "Resources", "NodeDown", "Resources", "QOSResourceLimit"]


def test_reservations_and_classes_are_listed(site):
    reservation = objects(site.lml(), "reservation")["R1"]
    assert [reservation[key] for key in ("resname", "state", "wall", "corecnt")] == ["a demo", "INACTIVE", "600", "6"]
    assert list(objects(site.lml(), "class")) == ["workq"]
    site.end_all(list(site.state.running.values()))
    site.end(3, 3)
    site.advance(1001)
    assert objects(site.lml(), "node")[reservation["nodelist"].split(",")[0]]["state"] == "Reserved"


def test_a_large_array_waits_as_one_job_and_counts_as_many(site):
    site.qsub("-h", "-J", "1-5000", user="carol")
    assert objects(site.lml(), "job")["5"]["members"] == "5000"
    assert rows(views(sheets_of(site)), "users")[2] == ["carol", "0", "5000", "5000", "0", "5000"]


@given(st.integers(1, 10**15), st.integers(0, 2**31 - 1))
def test_members_ids_are_above_jobs_and_below_other_clusters(job, index):
    assert 10**10 <= member_number(job, index) < FOREIGN_JOBS


def test_what_is_kept_between_snapshots_never_shows(site):
    kept = JobRows()
    for change in (
        lambda: site.advance(7),
        lambda: site.qalter(4, "-N", "renamed", user="bob"),
        lambda: site.control("release", 4, user="bob"),
        lambda: site.qsub("-W", "depend=afterany:2", "-l", "select=2:ncpus=8"),
        lambda: site.end(3, 1),
        lambda: site.end(2),
        lambda: site.end_all(list(site.state.running.values())),
        lambda: site.advance(2000),
    ):
        snapshot(site.model, kept)
        change()
        assert snapshot(site.model, kept) == snapshot(site.model, JobRows())
    assert "1" not in objects(site.lml(), "job")


def test_views_have_tables_and_totals(site):
    text = views(sheets_of(site))
    active, other = (rows(text, f"org.eclipse.ptp.rm.lml.ui.{view}JobsView") for view in ("Active", "Inactive"))
    assert [row[0] for row in active] == ["2", "30000000001", "30000000002"]
    assert [(row[0], row[5] == "?") for row in other] == [("1", False), ("3", True), ("4", True)]
    assert rows(text, "users") == [["alice", "3", "1", "0", "14", "1"], ["bob", "0", "1", "1", "0", "1"]]
    assert rows(text, "queues") == [["workq", "3", "2", "1", "14", "2"]]


def test_a_job_keeps_its_colour(site):
    def colours():
        return {item.get("name"): item.get("color") for item in tree(views(sheets_of(site))).iter("object")}

    before = colours()
    site.end(2)
    site.qsub()
    assert before.items() <= colours().items()
    assert len({before[name] for name in ("2", "4", "30000000001", "Empty_job")}) == 4


def test_the_display_joins_neighbours_and_takes_any_host_name():
    names = [*(f"cn{n:02}" for n in range(8, 12)), "n9", "n10", "login", "r1.a-b", "007", "big.mem"]
    site = Pipeline(nodes=[f"{name}:ncpus=4" for name in names])
    site.qsub("-l", "select=" + "+".join(f"ncpus=4:host={name}" for name in names[:3]))
    site.qsub("-l", "select=ncpus=1:host=login+ncpus=4:host=n10")
    site.qsub("-l", "select=ncpus=2:host=login")
    text = views(sheets_of(site))
    busy = dict.fromkeys(names[:3], ["1"] * 4) | {"n10": ["2"] * 4, "login": ["2", "3", "3", None]}
    assert drawn(text) == dict.fromkeys(names, [None] * 4) | busy
    assert len(tree(text).findall("nodedisplay/data/el1[@oid='j1']")) == 1


def test_a_request_chooses_columns_rows_and_order(site):
    text = views(sheets_of(site), REQUEST)
    assert rows(text, "busy") == [["alice", f"3000000000{index}", "RUNNING", "?"] for index in (2, 1)]
    assert dict(tree(text).find("nodedisplaylayout[@gid='machine']/el0").attrib) == {"rows": "2"}
    assert tree(text).xpath("splitlayout//@gid") == ["busy", "machine"]
    assert "made" not in text


@pytest.mark.parametrize(
    ("relation", "value", "passing"),
    [
        ("=", "9.0", ["9"]),
        ("!=", "9", ["10", "abc", "?"]),
        ("gt", "9", ["10"]),
        ("le", "9", ["9"]),
        ("ge", "a", ["abc"]),
        ("lt", "b", ["9", "10", "abc"]),
        ("!~", "^[0-9]", ["abc", "?"]),
    ],
)
def test_filters(relation, value, passing):
    assert list(filter(Filter(relation, value).passes, ["9", "10", "abc", "?"])) == passing


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("(a+)+", "(?=a)", "bad pattern"),
        ('rel="lt"', 'rel="near"', 'relation "near"'),
        ('key="step"', 'key="a b"', 'key "a b"'),
        ("<request>", "<request>" + " " * 2**20, "limit is 1,048,576 bytes"),
        ("<pattern>", "<pattern>" + '<select value="a"/>' * 50, "limit is 50"),
    ],
    ids=["pattern", "relation", "key", "size", "filters"],
)
def test_a_bad_request_is_refused(tmp_path, old, new, words):
    (path := tmp_path / "request.xml").write_text(REQUEST.read_text().replace(old, new))
    with pytest.raises(Refused, match=words):
        requested_layout(str(path))


def test_merging_keeps_jobs_and_nodes_apart(site):
    text = views(merged(site, ADAPTER))
    jobs = objects(text, "job")
    theirs = {job.get("originalid", name): name for name, job in jobs.items() if job.get("cluster") == "far"}
    assert jobs["2"]["name"] == ODD_NAME
    assert jobs[theirs["2"]]["name"] == "R&D <café> &copy; &#1; &"
    assert jobs["900"]["dependency"] == f"afterok:{theirs['2']}(unfulfilled)"
    assert all(0 < int(name) < 2**63 for name in theirs.values())
    nodes = drawn(text)
    assert nodes["n2"][:4] == ["2"] * 4
    assert nodes["far.n2"] == [theirs["2"]] * 8
    assert nodes["far9"] == [theirs["2"]] * 3 + [theirs["700_1"]] * 2 + [None] * 3
    assert list(objects(text, "system")) == [site.state.catalog.name]


def test_a_cluster_can_be_merged_with_itself_twice(site, tmp_path):
    (path := tmp_path / "ours.xml").write_text(site.lml())
    text = "".join(document(merged(site, [path, path])))
    assert [len(objects(text, kind)) for kind in ("job", "node", "reservation", "class")] == [18, 6, 3, 3]
    assert len(set(ids := tree(text).xpath("//object/@id"))) == len(ids)


def test_ids_for_a_database_do_not_depend_on_a_clash(site):
    def theirs(site):
        jobs = objects(document(merged(site, ADAPTER, move_all_jobs=True)), "job")
        return {name for name, job in jobs.items() if "cluster" in job}

    assert theirs(site) == theirs(Pipeline())


def test_a_file_may_have_a_byte_order_mark_and_windows_line_ends(site, tmp_path):
    (path := tmp_path / ADAPTER[1].name).write_text(ADAPTER[1].read_text(), "utf-8-sig", newline="\r\n")
    assert merged(site, [path]) == merged(site, ADAPTER[1:])


def test_bytes_that_are_not_utf_8_are_spelt_out(site, tmp_path):
    (path := tmp_path / "jobs.xml").write_bytes(ADAPTER[1].read_bytes().replace(b'"after"', b'"caf\xe9"'))
    assert objects(document(merged(site, [path])), "job")["900"]["name"] == r"caf\xe9"


def test_a_file_in_utf_16_is_refused_with_the_fix(tmp_path):
    (path := tmp_path / "jobs.xml").write_text(ADAPTER[1].read_text(), "utf-16")
    with pytest.raises(Refused, match="give LML in UTF-8"):
        read_clusters([str(path)])


def written(path, *found):
    """Each object is its type, its id, and one key with its value."""
    listed = "".join(f'<object id="{oid}" type="{kind}"/>' for kind, oid, _ in found)
    infos = "".join(f'<info oid="{oid}"><data key="{key}" value="{value}"/></info>' for _, oid, (key, value) in found)
    path.write_text(f"<lgui><objects>{listed}</objects><information>{infos}</information></lgui>")
    return path


def test_a_file_that_reports_a_failure_is_refused_with_its_message(tmp_path):
    path = written(tmp_path / "far.xml", ("node", "nd1", ("id", "n1")), ("system", "sys1", ("errormsg", "no qstat")))
    with pytest.raises(Refused, match='it reports a failure: "no qstat"'):
        read_clusters([str(path)])


def test_an_empty_reference_is_not_renamed(site, tmp_path):
    path = written(tmp_path / "far.xml", ("job", "77", ("ArrayJobId", "")))
    assert "ArrayJobId" not in objects(document(merged(site, [path])), "job")["77"]


def test_control_characters_in_a_merged_file_are_spelt_out(site, tmp_path):
    (path := tmp_path / "jobs.xml").write_text(ADAPTER[1].read_text().replace('"after"', '"a\x1b\ufffe&#10;"'))
    assert objects(document(merged(site, [path])), "job")["900"]["name"] == r"a\x1b\ufffe\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE lgui [<!ENTITY a SYSTEM "beside.txt">]><lgui>&a;</lgui>', "entities are never resolved"),
        ('<!DOCTYPE lgui [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><lgui>&b;</lgui>', "entities are never resolved"),
        ("<lgui>" + "<a>" * 100_000, "limit is 32"),
        ('<lgui a="' + "x" * 9 * 2**20 + '"/>', "limit is 8,388,608"),
        ("<html/>", "not LML"),
        ("<lgui>\n<objects>", "line 2 is not XML"),
        ("", "is not XML"),
    ],
    ids=["external", "entities", "deep", "long", "html", "cut", "empty"],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, words):
    (path := tmp_path / "bad.xml").write_text(text)
    with pytest.raises(Refused, match=f"bad.xml: .*{words}"):
        read_clusters([str(path)])


def test_the_drop_folder_has_every_file_with_ids_unique_across_them(site, tmp_path):
    write_folder(tmp_path, sheets_of(site, accounts=True))
    assert {path.name for path in tmp_path.iterdir()} == {*FILES.values(), READY}
    texts = {kind: (tmp_path / name).read_text() for kind, name in FILES.items()}
    ids = [oid for text in texts.values() for oid in tree(text).xpath("//object/@id")]
    assert len(set(ids)) == len(ids) == sum(len(objects(text, kind)) for kind, text in texts.items())
    assert [line for text in texts.values() for line in odd_lines(text)] == []
    step = objects(texts["step"], "step")["1"]
    assert (step["rc"], step["state"], datetime.fromisoformat(step["end"]).timestamp()) == ("3", "FAILED", site.now)
    assert list(objects(texts["usermap"], "usermap")) == ["alice", "bob"]


def test_system_time_advances_though_the_clock_does_not(site, tmp_path):
    times = []
    for seconds in (0, 0, -3600, 7200):
        site.model.now += seconds
        write_folder(tmp_path, sheets_of(site))
        (system,) = objects((tmp_path / FILES["system"]).read_text(), "system").values()
        times.append(datetime.strptime(system["system_time"], SYSTEM_TIME).timestamp() - site.now)
    assert times == [0, 1, 2, 3600]


def test_a_failed_write_leaves_the_folder_as_it_was(site, tmp_path):
    write_folder(tmp_path, sheets := sheets_of(site, accounts=True))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    sheets[-1].rows[-1] += "\ud800"
    with pytest.raises(UnicodeError):
        write_folder(tmp_path, sheets)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
