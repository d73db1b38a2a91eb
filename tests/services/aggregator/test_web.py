"""What the page is sent, by a real server, about a cluster whose clock the test moves."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from batchbus import JobRequest
from batchbus.api import Health
from batchbus.refusal import Refused
from batchbus_aggregator.explaining import LookAhead
from batchbus_aggregator.settings import AggregatorSettings
from batchbus_aggregator.web import cpu_budget, feeds, forecast
from batchbus_aggregator.web.address import bound_url, given_url
from batchbus_aggregator.web.server import serving_web
from tests.pipeline import Pipeline


class Viewer:
    def __init__(self, session, url):
        self.session, self.url = session, url

    async def events(self, **query):
        async with self.session.get("/live", params=query) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"event: "):
                    yield line[7:].strip().decode(), (await response.content.readline())[6:]

    async def panel(self, name, until=lambda panel: True, **query):
        events = self.events(**query)
        try:
            return await next_panel(events, name, until)
        finally:
            await events.aclose()

    async def ids(self, **query):
        return [row["id"] for row in (await self.panel("jobs", view="jobs", **query))["rows"]]


async def next_panel(events, name, until=lambda panel: True):
    async with asyncio.timeout(90):
        async for event, data in events:
            if event == name and until(panel := json.loads(data)):
                return panel
    raise AssertionError("the stream ended")


@asynccontextmanager
async def viewing(site, trouble=""):
    async def current():
        return site.model

    vitals, credential = SimpleNamespace(trouble=trouble, role="active"), SimpleNamespace(password="password")
    async with serving_web(
        SimpleNamespace(current=current),
        None,
        SimpleNamespace(latest=Health()),
        vitals,
        credential,
        AggregatorSettings.read(),
    ) as url:
        base, _, token = url.partition("/?token=")
        headers, connector = {"Authorization": f"Bearer {token}"}, aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(base, headers=headers, connector=connector, read_bufsize=1 << 23) as session:
            yield Viewer(session, url)


def estimated(panel):
    return all(row.get("estimate") != "pending" for row in panel["rows"])


@pytest.fixture
def site():
    return Pipeline('[queues.workq]\n[queues.other]\n[[quotas]]\nname = "cap"\nrunning = { ncpus = 6 }', ["n1:ncpus=8"])


@pytest.fixture
async def viewer(site):
    async with viewing(site) as viewer:
        yield viewer


async def test_the_queue_has_the_reasons_and_starts_that_explain_gives(site, viewer):
    for n in range(12):
        site.qsub("-l", f"ncpus={n % 5 + 1},walltime={100 + 7 * n}", user=f"u{n % 2}")
    site.qsub("-h"), site.qsub("-l", "ncpus=7"), site.qsub("-J", "1-3", "-l", "ncpus=6,walltime=9")
    rows = (await viewer.panel("jobs", estimated, view="jobs", state="waiting"))["rows"]
    explained = [site.explain(row["id"]) for row in rows]
    assert [(row["note"], row.get("start")) for row in rows] == [(e.job.comment, e.estimated_start) for e in explained]
    assert sum(row["estimate"] == "at" for row in rows) >= 8 and sum(row["estimate"] == "none" for row in rows) == 2


async def test_viewers_share_one_look_ahead_and_there_is_none_for_other_views(site, viewer, monkeypatch):
    made = []
    monkeypatch.setattr(forecast, "LookAhead", lambda model: made.append(model) or LookAhead(model))
    site.submit([JobRequest(script="", resources={"ncpus": 6, "walltime": 60})] * 3)
    await viewer.panel("quotas", view="quotas")
    assert not made
    await asyncio.gather(*(viewer.panel("jobs", estimated, view="jobs", q="alice"[:n]) for n in range(5)))
    assert len(made) == 1


async def test_an_update_is_worked_out_once_for_all_viewers(site, viewer, monkeypatch):
    streams = [viewer.events(view="quotas") for _ in range(10)]
    await asyncio.gather(*(next_panel(stream, "quotas") for stream in streams))
    encoded, event = [], feeds.event
    monkeypatch.setattr(feeds, "event", lambda name, data: encoded.append(name) or event(name, data))
    site.qsub()
    await asyncio.gather(*(next_panel(stream, "quotas", lambda panel: panel["users"]) for stream in streams))
    await asyncio.gather(*(stream.aclose() for stream in streams))
    assert encoded.count("quotas") == 1


async def test_a_look_ahead_that_is_cut_short_says_only_what_it_knows(site, viewer, monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_SECONDS", -1)
    site.submit([JobRequest(script="", resources={"ncpus": 6, "walltime": 60})] * 2)
    (row,) = (await viewer.panel("jobs", estimated, view="jobs", state="waiting"))["rows"]
    assert (row["estimate"], row["start"]) == ("after", site.now)


async def test_search_filters_and_pages(site, viewer):
    site.submit([JobRequest(script="", name=f"Fold-{n}") for n in range(1, 121)])
    site.qsub("-h", "-q", "other", "-N", "mesh", user="bob")
    site.end(1), site.end(2, status=3)
    assert await viewer.ids(page=2) == [str(n) for n in range(53, 103)]
    assert await viewer.ids(page=99) == [str(n) for n in range(103, 122)]
    assert (await viewer.ids(sort="newest"))[:2] == ["121", "120"]
    assert await viewer.ids(state="running") == [str(n) for n in range(3, 9)]
    assert await viewer.ids(q="fold-120 ALICE") == ["120"]
    for query in ({"user": "bob"}, {"queue": "other"}, {"state": "held"}):
        assert await viewer.ids(**query) == ["121"]
    assert await viewer.ids(state="finished") == ["2", "1"]
    assert await viewer.ids(state="failed") == await viewer.ids(state="finished", q="fold-2") == ["2"]
    assert await viewer.ids(state="finished", user="bob") == []


async def test_utilisation_is_the_mean_in_each_bucket_of_finished_and_running_jobs(site, viewer):
    start = site.now
    site.advance(15)
    first = site.qsub("-l", "ncpus=4")
    site.advance(60)
    site.qsub("-l", "ncpus=2")
    site.advance(30)
    site.end(first)
    site.advance(25)
    panel = await viewer.panel("utilisation", span="1h")
    assert panel["since"] + 115 * panel["width"] == start and panel["capacity"] == 8
    assert panel["means"] == [0] * 115 + [2, 4, 5, 4, 2]


async def test_the_map_quotas_and_timeline(site, viewer):
    site.join("n10:ncpus=2"), site.join("n2:ncpus=2")
    site.advance(60, silent=["n10"])
    site.qsub("-N", "wide", "-l", "select=ncpus=4:host=n1+ncpus=1:host=n2,walltime=60"), site.qsub("-l", "ncpus=2")
    site.reserve(("ncpus=2", 600), arrival=3600, name="course")
    assert await viewer.panel("nodes") == {
        "holders": [["alice", "1", "wide"]],
        "nodes": [["n1", "", 8, [[0, 4]]], ["n2", "", 2, [[0, 1]]], ["n10", "down", 2, []]],
    }
    (alice,) = (await viewer.panel("quotas", view="quotas"))["users"]
    assert (alice["running"], alice["waiting"], alice["limits"][0]["text"]) == (1, 1, "5 of 6")
    timeline = await viewer.panel("timeline", view="timeline")
    assert [(row["started"], row["walltime"]) for row in timeline["rows"]] == [(site.now, 60)]
    assert timeline["reservations"][0]["periods"] == [[site.now + 3600, site.now + 4200, 1]]


async def test_a_crowded_node_has_a_stripe_for_each_user(site, viewer):
    site.apply("")
    site.join("n1:ncpus=80")
    site.submit([JobRequest(script="")] * 70), site.submit([JobRequest(script="")] * 3, "bob")
    assert await viewer.panel("nodes") == {
        "holders": [["alice", "", ""], ["bob", "", ""]],
        "nodes": [["n1", "", 80, [[0, 70], [1, 3]]]],
    }


async def test_an_array_lists_its_members_and_each_has_a_page(site, viewer):
    site.qsub("-J", "1-70", "-l", "ncpus=6,walltime=10")
    site.end(1, 1, status=2)
    members = (await viewer.panel("job", view="job", id="1[]"))["members"]
    assert members["total"] == 70 and [row["state"] for row in members["rows"][:3]] == ["X", "R", "Q"]
    history = (await viewer.panel("job", view="job", id="1[1]"))["explanation"]["history"]
    assert history[-1]["text"] == "failed with exit status 2"
    last = await viewer.panel("job", lambda page: page["explanation"]["estimate"], view="job", id="1[70]")
    assert last["explanation"]["estimated_start"] == site.now + 680
    assert "Unknown Job Id" in (await viewer.panel("job", view="job", id="9"))["error"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("state=asleep", 'state cannot be "asleep"; it is one of live, running'),
        ("page=0", 'page cannot be "0"'),
        ("page=two", 'page cannot be "two"'),
        ("usr=bob", "did you mean user?"),
        ("q=a&q=b", "q is given twice"),
        ("q=" + "x" * 300, "q is longer than 256"),
        ("view=job", "view=job needs an id"),
    ],
)
async def test_a_bad_parameter_is_named(viewer, query, cause):
    for path in ("/", "/live"):
        async with viewer.session.get(f"{path}?{query}") as response:
            assert response.status == 400 and cause in await response.text()


async def test_trouble_fails_the_health_check(site):
    async with viewing(site, "the bus is not reachable") as viewer, viewer.session.get("/healthz") as response:
        assert (response.status, await response.text()) == (503, "the bus is not reachable\n")


async def test_an_address_in_use_is_refused_with_the_fix(site, viewer, monkeypatch):
    monkeypatch.setenv("BATCHBUS_WEB", viewer.url.split("/")[2])
    with pytest.raises(Refused, match=r"cannot listen at 127.0.0.1:\d+: Address already in use; set BATCHBUS_WEB"):
        async with viewing(site):
            pass


def test_the_address_is_one_that_users_can_reach():
    assert bound_url("0.0.0.0", 80) == bound_url("::", 80) == f"http://{socket.gethostname()}:80/"
    assert bound_url("::1", 80) == "http://[::1]:80/"
    assert given_url("https://hpc.example.org/batchbus") == "https://hpc.example.org/batchbus/"
    with pytest.raises(Refused, match="BATCHBUS_WEB_URL"):
        given_url("hpc.example.org")


async def test_a_given_address_is_the_one_announced(site, monkeypatch):
    monkeypatch.setenv("BATCHBUS_WEB_URL", "https://hpc.example.org")
    async with viewing(site) as viewer:
        assert viewer.url.startswith("https://hpc.example.org/?token=")


async def test_work_waits_until_what_was_overspent_has_been_earned(monkeypatch):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(cpu_budget, "time", SimpleNamespace(monotonic=lambda: sum(slept)))
    monkeypatch.setattr(cpu_budget, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    budget = cpu_budget.CpuBudget(share=0.5, most_saved=1)
    budget.spend(6)
    async with budget.stint(urgent=True):
        assert sum(slept) == 10
