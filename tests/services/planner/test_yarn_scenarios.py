"""The recorded YARN scenarios, on one node: its answer where it is right, and the right one where it is not."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from batchbus import Refused
from batchbus.messages import events
from batchbus.model.request import Chunk, Request, Slot
from batchbus.model.reservation import Booking, Definition, Stage
from tests.cluster import CASES
from tests.pipeline import Pipeline

SCENARIOS = json.loads((CASES / "yarn/reservations.json").read_text())["cases"]
NAMES, UNITS = ("mem", "ncpus", "ngpus"), (1 << 20, 1, 1)
ORDERS = {"R_ALL": "all", "R_ANY": "any", "R_ORDER": "ordered", "R_ORDER_NO_GAP": "no_gap"}
RULES = {3600: "FREQ=HOURLY", 604800: "FREQ=WEEKLY", 60: "FREQ=MINUTELY", 7: "FREQ=SECONDLY;INTERVAL=7"}


def accepted(*allocation):
    return {"accepted": True, "allocation": list(allocation)}


DENIED = {"accepted": False}
# What must differ from YARN's record: scenario -> step -> answer.
OURS = {
    # Each occurrence finds its own time, and weekly ones are allowed.
    "periodic": {1: {"accepted": True}, 2: {"committed": [0, 0]}, 3: accepted([10860, 10890, [51200, 50]])},
    "validation": {8: {"accepted": True}},
    # Nothing can be booked from before now.
    "recover_skips_admission_scales": None,
    "replan_evicts_bystander": {4: {"remaining": ["cpu1", "cpu2"]}},
    "replan_evicts_idle_window": {3: {"remaining": ["later"]}},
    "replan_over_evicts": {4: {"remaining": ["a", "small"]}},
    "replan_default_calc_blind": {2: {"remaining": []}, 3: {"committed": [0, 0]}},
    "replan_all_gpus_lost": {2: {"remaining": []}, 3: {"committed": [0, 0, 0]}},
    "replan_ignores_periodic": {0: {"accepted": True}, 2: {"remaining": []}, 3: {"committed": [0, 0]}},
    "future_shortage_not_replanned_blocks_admission": {2: {"remaining": []}, 3: accepted([0, 10, [1024, 1]])},
    "dominant_false_reject": {1: accepted([10, 20, [10240, 10]])},
    "gpu_false_reject": {1: accepted([10, 20, [1024, 1, 1]])},
    "gpu_false_reject_aligned": {1: accepted([15, 25, [1024, 1, 1]])},
    "greedy_self_overlap": {1: accepted([0, 5, [51200, 50]], [5, 15, [102400, 100]], [15, 20, [51200, 50]])},
    "no_gap_no_backtrack": {1: accepted([20, 40, [10240, 10]])},
    "books_the_past": {0: accepted([50, 60, [10240, 10]])},
    "arrival_not_snapped": {0: accepted([10, 20, [1024, 1]])},
    "over_max_accepted": {0: DENIED},
    "not_normalised": {0: accepted([0, 10, [20480, 10]])},
    "zero_duration": {0: DENIED},
    "quota_of_1_is_not_100_percent": {0: DENIED},
    "update_double_counted": {1: accepted([0, 40, [51200, 50]])},
    "average_ignores_gpus": {0: DENIED},
    "update_loses_seniority": {4: {"remaining": ["old"]}},
    "recovery_loses_gpus_and_age": {
        0: accepted([7, 57, [1024, 1, 4]]),
        1: {"recovered": {"r": [7, [[7, 57, [1024, 1, 4]]]]}},
    },
    "periodic_second_occurrence_empty": {
        0: {"accepted": True},
        2: {"held": [51200, 50]},
        4: {"remaining": ["p"], "entitlement": {"p": 0.5, "default": 0.5}},
        5: {"committed": [51200, 50]},
    },
}
# These move YARN's clock only to order their reservations, and book from before it.
CLOCK_STANDS = {"replan_newest_first", "update_loses_seniority", "replan_evicts_idle_window"}


def amounts(vector):
    return {name: value * unit for name, value, unit in zip(NAMES, vector, UNITS, strict=False)}


def listed(vector, separator=":"):
    return separator.join(f"{name}={value}{'b' * (name == 'mem')}" for name, value in amounts(vector).items())


class Scenario:
    def __init__(self, config):
        def table(vector):
            return "{" + listed(vector, ",").replace("mem=", 'mem="').replace("b,", 'b",') + "}"

        self.config, self.numbers, self.app = config, {}, None
        site = f"[allocation]\nminimum = {table(config['min'])}\nmaximum = {table(config['max'])}\n"
        site += f'calculator = "{"memory" if config["calculator"] == "default" else "dominant"}"\n'
        site += f'[reservations]\nusers = ["*"]\ngrace = 0\nstep = {config["step"]}\n'
        keys = {"inst_pct": "instant", "avg_pct": "average", "window": "window", "enforcement_window": "ahead"}
        site += "".join(f"{ours} = {config[theirs]}\n" for theirs, ours in keys.items() if theirs in config)
        self.site = Pipeline(site + 'move_to = "workq"' * config.get("move_on_expiry", False), nodes=())
        self.zero = int(self.site.now)
        self.set_capacity(config)

    def set_capacity(self, step):
        self.site.join(f"n1:{listed(step['capacity'])}")

    def vector(self, held):
        return [held.get(name, 0) // unit for name, unit in zip(NAMES, UNITS, strict=True)][
            : len(self.config["capacity"])
        ]

    def held(self, step):
        return {"held": self.vector(self.live()[step["id"]].held_at(self.zero + step["t"]).get("n1", {}))}

    def committed(self, step):
        held = (reservation.held_at(self.zero + step["t"]).get("n1", Counter()) for reservation in self.live().values())
        return {"committed": self.vector(sum(held, Counter()))}

    def live(self, state=None):
        live = (state or self.site.state).calendar.live
        return {name: live[number] for name, number in self.numbers.items() if number in live}

    def allocation(self, reservation):
        edges = sorted({edge for booking in reservation.bookings for edge in (booking.start, booking.end)})
        steps = []
        for start, end in pairwise(edges):
            if any(held := self.vector(reservation.held_at(start).get("n1", {}))):
                joins = steps and steps[-1][1:] == [start - self.zero, held]
                steps.append([steps.pop()[0] if joins else start - self.zero, end - self.zero, held])
        return steps

    def block(self, step):
        start, end, gang = (
            self.zero + step["start"],
            self.zero + step["end"],
            Request("", [Chunk(1, amounts(step["amount"]))]),
        )
        definition = Definition("", "workq", [(start, end)], [], [Stage(gang, 1, end - start)])
        number = self.numbers[step["id"]] = self.site.state.calendar.last_id + 1
        booking = Booking(start, end, {"n1": amounts(step["amount"])}, [Slot("n1", 0, 1)])
        self.site.negotiator._transaction.make(
            events.Booked(number, self.site.origin("blocker"), definition, [booking])
        )
        self.site.round()
        return {"accepted": True}

    def submit(self, step, **more):
        stages = [
            {
                "resources": {"select": f"{s['gang']}:{listed(s['size'])}"},
                "count": s["count"],
                "duration": s["duration"],
            }
            for s in step["stages"]
        ]
        prefer = (
            "spread" if self.config["agent"] == "aligned" else "earliest" if self.config["favor_early"] else "latest"
        )
        times = {edge: self.zero + step[edge] - int(self.site.now) for edge in ("arrival", "deadline")}
        more |= {"recurrence": f"{RULES[step['period']]};COUNT=30"} if "period" in step else {}
        order = ORDERS[step.get("interpreter", "R_ALL")]
        try:
            reply = self.site.reserve(
                stages=stages, order=order, prefer=prefer, user=step.get("user", "u1"), **times, **more
            )
        except Refused:
            return DENIED
        if not reply.granted:
            return DENIED
        self.numbers[step["id"]] = int(reply.id[1:].partition(".")[0])
        return accepted(*self.allocation(self.live()[step["id"]]))

    def update(self, step):
        return self.submit(step, id=f"R{self.numbers[step['id']]}")

    def delete(self, step):
        self.site.round([events.Unreserve(self.site.origin("root"), [self.numbers[step["id"]]])])
        return {"deleted": step["id"] not in self.live()}

    def add_app(self, step):
        self.app = self.site.qsub("-q", f"R{self.numbers[step['id']]}", user="u1")
        assert self.site.running == [self.app]

    def replan(self, step):
        self.site.watch()
        return {"remaining": list(self.live())}

    def follow(self, step):
        self.site.round()
        remaining = self.replan(step)
        shares = {
            name: self.held({"id": name, "t": self.site.now - self.zero})["held"][1] / 100 for name in self.live()
        }
        if self.app and not self.live():
            job = self.site.job(self.app)
            assert (job.state, job.queue) == (("R", "workq") if self.config["move_on_expiry"] else ("E", "R1"))
        return remaining | {"entitlement": shares | {"default": 1 - sum(shares.values())}}

    def recover(self, step):
        self.site.fail_over()
        live = self.live(self.site.negotiator.state)
        return {
            "recovered": {name: [item.origin.time - self.zero, self.allocation(item)] for name, item in live.items()}
        }


@pytest.mark.parametrize("case", [c for c in SCENARIOS if OURS.get(c["name"], {}) is not None], ids=lambda c: c["name"])
def test_scenario(case):
    assert case["verdict"] == "follow" or case["name"] in OURS
    scenario = Scenario(case["config"])
    for number, step in enumerate(case["steps"]):
        if "now" in step and case["name"] not in CLOCK_STANDS:
            scenario.site.now = scenario.zero + step["now"]
        ours, want = getattr(scenario, step["op"])(step), OURS.get(case["name"], {}).get(number, step.get("yarn", {}))
        want = {key: value for key, value in want.items() if key not in ("rejected_by", "error", "message", "events")}
        if "entitlement" in want:
            want["entitlement"] = {name: share for name, share in want["entitlement"].items() if share}
        assert {key: ours.get(key) for key in want} == want, f"step {number}"
