"""The planner's core alone: 1,024 cpus on 100 nodes, offered 80% of their time, with a day of slack."""

import time
from random import Random
from statistics import median

from batchbus.messages import events
from batchbus_planner.search.proposing import proposal_for
from tests.benchmarks.figures import Row
from tests.pipeline import Pipeline

DAY = 86400


def rate(count, seed):
    """Each is proposed and then put in the plan. One that is denied, with its earliest time, counts as work only."""
    random = Random(seed)
    site = Pipeline('[reservations]\nusers = ["*"]', [f"n{n}:ncpus={10 + (n < 24)}:mem=64gb" for n in range(100)])
    asks = [(random.randint(1, 64), random.randint(600, 7200)) for _ in range(count)]
    span = int(sum(cpus * seconds for cpus, seconds in asks) / (1024 * 0.8))
    commands = []
    for cpus, seconds in asks:
        arrival, user = random.randrange(span), f"user{random.randrange(50)}"
        stage = f"select={cpus}:ncpus=1:mem=1gb", seconds
        commands.append(site.reservation_command(stage, user=user, arrival=arrival, deadline=arrival + seconds + DAY))
    started = time.perf_counter()
    for number, command in enumerate(commands, 1):
        if (planned := proposal_for(site.state, site.now, command)).bookings:
            site.state.apply(events.Booked(number, planned.origin, planned.definition, planned.bookings), site.now)
    return len(site.state.calendar.live) / (time.perf_counter() - started)


def measure():
    small, large = (median(rate(count, seed) for seed in range(3)) for count in (1000, 10_000))
    yield Row("placing 1,000 reservations on 100 nodes", small, "a second")
    yield Row("placing 10,000 reservations on 100 nodes", large, "a second", large / small, "the rate at 1,000")
