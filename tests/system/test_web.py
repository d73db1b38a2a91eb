"""The web page of a real cluster: its token, and what Chromium shows."""

import os
import re
from contextlib import asynccontextmanager

import aiohttp
import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.cluster import ME, Cluster

CHROMIUM = "/usr/bin/chromium"
NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=document.title=1>"
SITE = 'name = "test"\n[[quotas]]\nname = "cap"\nrunning = { ncpus = 6 }'
pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Job 1 runs, and job 2 waits for it."""
    with Cluster(tmp_path_factory.mktemp("web"), SITE, ("n1:ncpus=8", "n2:ncpus=2")) as cluster:
        cluster.url = cluster.run("batchbus", "web").stdout.strip()
        cluster.base, _, cluster.token = cluster.url.partition("?token=")
        wide = "-l", "ncpus=4,walltime=1:00:00"
        cluster.shell("sleep 600 # hush-command", "-N", "first", "-v", "KEY=hush-variable", *wide)
        cluster.qsub("-N", "second", *wide, script="echo hush-script")
        yield cluster


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not os.path.exists(CHROMIUM):
        pytest.skip(f"there is no {CHROMIUM}; install Debian's chromium")
    async with async_playwright() as playwright:
        yield (launched := await playwright.chromium.launch(executable_path=CHROMIUM, args=NO_NETWORK))
        await launched.close()


@asynccontextmanager
async def browsing(browser, site, query="", **options):
    """It fails on any error of a script, any breach of the page's policy, and any request to another server."""
    async with await browser.new_page(**options) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(site.base) or faults.append(request.url))
        await page.goto(site.url + query)
        yield page
    assert not faults


async def test_all_but_health_needs_the_token(site):
    assert site.url in site.ready_line and site.base.startswith("http://127.0.0.1:")
    async with aiohttp.ClientSession(site.base) as session:
        for path in ("/", "/live", "/metrics", "/static/main.js", "/nothing", "/?token=wrong", "/?token=é"):
            async with session.get(path, headers={"Authorization": "Bearer wrong"}) as response:
                assert response.status == 401 and "batchbus web" in await response.text()
        async with session.get("/healthz") as response:
            assert (response.status, await response.text()) == (200, "active\n")
        session.headers["Authorization"] = f"Bearer {site.token}"
        async with session.get("/metrics") as response:
            assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
            assert "batchbus_jobs{" in await response.text()
        async with session.post("/") as response:
            assert response.status == 405
        async with session.get("/") as response:
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]


async def test_the_token_moves_from_the_link_to_a_cookie(site):
    async with aiohttp.ClientSession() as session, session.get(f"{site.url}&q=a+b", allow_redirects=False) as response:
        cookie = response.cookies[f"batchbus-{response.url.port}"]
        assert (response.status, response.headers["Location"]) == (303, "./?q=a+b")
        assert cookie["httponly"] and cookie["samesite"] == "Lax"


async def test_no_command_script_or_variable_is_sent(site):
    async with aiohttp.ClientSession(site.base, headers={"Authorization": f"Bearer {site.token}"}) as session:
        for number, name in ((1, b"first"), (2, b"second")):
            async with session.get(f"/live?view=job&id={number}") as response:
                sent = await response.content.readuntil(b"event: job\n") + await response.content.readline()
                assert name in sent and b"hush" not in sent


async def test_a_tour_by_keyboard_with_links_that_can_be_shared(browser, site):
    async with browsing(browser, site) as page:
        await expect(page.get_by_role("img", name="of today's 10 CPUs")).to_be_visible()
        await page.locator("canvas").press("Home")
        await expect(page.locator(".tip")).to_contain_text(f"1 first {ME}, 4 CPUs")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="n1")).to_be_visible()
        await page.keyboard.press("3")
        await expect(page.locator(".lane")).to_contain_text("1 first")
        await page.keyboard.press("4")
        await expect(page.locator(".limit")).to_contain_text("4 of 6")
        for key in "2/second":
            await page.keyboard.press(key)
        await expect(page).to_have_url(f"{site.base}?view=jobs&q=second")
        await expect(page.get_by_role("searchbox")).to_be_focused()
        await page.reload()
        await expect(page.get_by_role("searchbox")).to_have_value("second")
        await expect(page.locator("tbody .reason")).to_contain_text('quota "cap" limits')
        await expect(page.locator("tbody .start")).to_contain_text(re.compile(r"in (1h|5\dm)"))
        await page.get_by_role("link", name="2", exact=True).press("Enter")
        await expect(page.locator(".history li")).to_contain_text([f"submitted by {ME}", "expected to start"])
        await page.go_back()
        await page.get_by_label("Queue").select_option("workq")
        await expect(page).to_have_url(f"{site.base}?view=jobs&q=second&queue=workq")


async def test_the_map_is_painted_by_user_or_job_in_either_theme_on_a_narrow_screen(browser, site):
    async def pixel(height):
        await page.evaluate("new Promise(requestAnimationFrame)")
        read = "(c, y) => [...c.getContext('2d').getImageData(20, y, 1, 1).data].slice(0, 3)"
        return await page.locator("canvas").evaluate(read, height)

    async with browsing(browser, site, viewport={"width": 360, "height": 700}, color_scheme="light") as page:
        await expect(page.locator("tbody tr")).to_have_count(1)
        idle, by_user = await pixel(8), await pixel(90)
        await page.get_by_role("link", name="By job").click()
        assert await pixel(8) == idle != by_user != await pixel(90)
        await page.keyboard.press("t")
        assert max(await pixel(8)) < 100 < min(idle)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360


async def test_users_text_stays_text(browser, site):
    job = site.qsub("-h", "-N", MARKUP, "-A", MARKUP)
    site.run("pbsnodes", "-C", MARKUP, "n2")
    async with browsing(browser, site) as page:
        for query, times in (("view=jobs", 1), (f"view=job&id={job}", 3), ("view=node&id=n2", 1)):
            await page.goto(f"{site.base}?{query}")
            await expect(page.get_by_text(MARKUP).nth(times - 1)).to_be_visible()
            await expect(page.locator("main img")).to_have_count(0)
    site.run("qdel", job)


async def test_it_is_live_and_outlasts_a_restart_of_the_aggregator(browser, site):
    async with browsing(browser, site, "&view=jobs&q=later") as page:
        await expect(page.get_by_text("No job matches")).to_be_visible()
        job = site.qsub("-h", "-N", "later")
        await expect(page.locator("tbody .badge")).to_have_text("Held")
        site.stop_service("aggregator")
        await expect(page.get_by_role("alert")).to_contain_text("The connection is lost")
        site.run("qdel", job)
        site.serve("aggregator", BATCHBUS_WEB=site.base.split("/")[2])
        await expect(page.get_by_text("No job matches")).to_be_visible()
        await expect(page.locator("#connection")).to_have_text("Live")
        await page.get_by_role("link", name="Look among finished jobs").click()
        await expect(page.locator("tbody .reason")).to_contain_text("was deleted")
