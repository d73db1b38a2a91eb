import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchbus.model.catalog import Allocation
from batchbus.model.normalise import above_maximum, normalise, share_of
from tests.cluster import CASES

NAMES = ("mem", "ncpus", "ngpus")
ALL = json.loads((CASES / "yarn/calculator.json").read_text())["cases"]


def named(vector):
    return dict(zip(NAMES, vector, strict=False))


@pytest.mark.parametrize("case", [case for case in ALL if case["op"] == "normalize"], ids=lambda case: case["id"])
def test_normalising_gives_yarns_answer_except_that_nothing_is_shrunk(case):
    calculator = "memory" if case["calculator"] == "default" else "dominant"
    allocation = Allocation(calculator, named(case["min"]), named(case.get("step", ())), named(case["max"]))
    ask = named(case["ask"])
    result = "refuse" if above_maximum(ask, allocation) else list(normalise(ask, allocation).values())
    assert result == case["want"]


@pytest.mark.parametrize("case", [case for case in ALL if case["op"] != "normalize"], ids=lambda case: case["id"])
def test_a_share_is_exact_and_rounded_down(case):
    assert list(share_of(named(case["resource"]), Fraction(case["by"]), named(case["step"])).values()) == case["want"]


@pytest.mark.parametrize(("ask", "want"), [((-1024, -1), (1024, 1)), ((0, 0), (1024, 1)), ((1536, 0), (2048, 1))])
def test_negative_zero_and_odd_asks_are_raised_and_rounded(ask, want):
    assert normalise(named(ask), Allocation("dominant", named((1024, 1)), {}, named((10240, 10)))) == named(want)


AMOUNTS = st.dictionaries(st.sampled_from(NAMES), st.integers(0, 50))


@given(AMOUNTS, st.builds(Allocation, st.sampled_from(["dominant", "memory"]), AMOUNTS, AMOUNTS, AMOUNTS))
def test_normalising_never_shrinks_and_twice_is_once(ask, allocation):
    result = normalise(ask, allocation)
    assert all(result[name] >= amount for name, amount in ask.items())
    assert normalise(result, allocation) == result
