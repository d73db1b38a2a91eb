"""Usage, from daily totals that outlast the history window."""

import datetime
import os
import time
from random import Random

import msgspec
import pytest

from batchbus import api
from batchbus.bus.snapshots import Positions, Snapshot
from batchbus.state.image import StateImage
from batchbus_aggregator.accounting import usage
from batchbus_aggregator.archive import Archive
from batchbus_aggregator.read_model import ReadModel
from batchbus_cli.usage.daily_log import days_to_write
from tests.pipeline import Pipeline

HOUR, DAY = 3600, 86400


@pytest.fixture(params=["UTC", "Europe/Berlin", "Australia/Lord_Howe"])
def zone(request, monkeypatch):
    monkeypatch.setenv("TZ", request.param)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def midnight(*day):
    return datetime.datetime(*day).timestamp()


@pytest.fixture
def used(zone):
    """A hundred days from the middle of January, with the runs as (start, end, cpus, failed)."""
    site, random, runs = Pipeline(nodes=["n1:ncpus=1000"]), Random(1), []
    until = site.now + 100 * DAY
    while site.now < until:
        site.qsub("-l", f"ncpus={random.randint(1, 4)}")
        site.advance(random.randint(1, 20 * HOUR))
        for job in list(site.state.running.values()):
            if random.random() < 0.3:
                site.end(job.id, status=(failed := random.randint(0, 1)))
                runs.append((job.run.started, site.now, job.run.usage["ncpus"], failed))
    runs += [(job.run.started, site.now, job.run.usage["ncpus"], 0) for job in site.state.running.values()]
    site.model.archive.expire(site.now - site.state.catalog.history)
    while site.model.archive.query("SELECT 1 FROM pages WHERE ended < :at", {"at": site.model.kept_since}):
        site.model.archive.expire(site.model.kept_since)
    return site, runs


async def assert_true_to_its_heading(model, runs, since, until):
    found = await usage(model, api.UsageQuery(since=since, until=until))
    within = [run for run in runs if run[1] >= found.since and run[0] < found.until]
    seconds = sum(cpus * (min(end, found.until) - max(start, found.since)) for start, end, cpus, _ in within)
    (row,) = found.rows
    assert (row.jobs, row.failed) == (len(within), sum(run[3] for run in within))
    assert row.cpu_hours == pytest.approx(seconds / HOUR)
    return found


async def test_a_month_that_has_left_history_in_part_or_whole_is_still_all_there(used):
    site, runs = used
    for month in (2, 3):
        period = midnight(2027, month, 1), midnight(2027, month + 1, 1)
        found = await assert_true_to_its_heading(site.model, runs, *period)
        assert (found.since, found.until) == period and found.since < found.kept_since


async def test_any_period_has_the_totals_of_the_period_that_it_names(used):
    (site, runs), random = used, Random(2)
    for _ in range(150):
        since = site.now - random.uniform(HOUR, 98 * DAY)
        until = random.choice([0, since + HOUR, since + random.uniform(1, 60 * DAY)])
        found = await assert_true_to_its_heading(site.model, runs, since, until)
        assert abs(found.since - since) <= (0 if since >= found.kept_since else 25 * HOUR)


async def test_totals_are_in_snapshots_and_an_older_snapshot_begins_them_with_what_history_has(used):
    site, runs = used
    image, at = msgspec.msgpack.encode(StateImage.of(site.state)), Positions(site.model.position)
    fresh = ReadModel(Archive(), site.now, Snapshot(at=at, state_image=image, views=site.model.views_image()))
    await assert_true_to_its_heading(fresh, runs, midnight(2027, 2, 1), midnight(2027, 3, 1))
    assert fresh.kept_since == site.model.kept_since
    upgraded = ReadModel(site.model.archive, site.now, Snapshot(format=1, at=at, state_image=image))
    found = await assert_true_to_its_heading(upgraded, runs, midnight(2027, 2, 1), 0)
    assert found.since == site.now - 30 * DAY


async def test_a_longer_window_does_not_claim_what_the_shorter_let_go(used):
    site, _ = used
    site.apply('history = "365d"')
    assert (await usage(site.model, api.UsageQuery())).kept_since == site.now - 30 * DAY


@pytest.mark.parametrize("since", [None, midnight(2027, 1, 19)])
def test_the_accounting_log_catches_up_with_every_day_that_is_missing_or_unfinished(tmp_path, since):
    written = {"20270103": (1, 4, 1), "20270104": (1, 5, 1), "20270105": (1, 5, 9), "20270107": (1, 8, 1)}
    for name, when in (written | {"20270108": (1, 20, 0)}).items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (midnight(2027, *when),) * 2)
    days = days_to_write(tmp_path, since, midnight(2027, 1, 20, 12), midnight(2027, 1, 3, 12))
    assert [day.day for day in days] == [5, 6, *range(8, 21)]


def test_a_large_sum_needs_no_temporary_folder(tmp_path):
    assert Archive(str(tmp_path / "index")).query("PRAGMA temp_store", {}) == [(2,)]
