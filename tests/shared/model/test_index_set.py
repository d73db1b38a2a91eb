"""The set of an array's members, against Python's own."""

from random import Random

import pytest

from batchbus import Refused
from batchbus.ids import parse_indices
from batchbus.model.index_set import Effort, IndexSet


def some_ranges(random):
    starts = (random.randrange(120) for _ in range(random.choice([1, 1, 2, 5])))
    return [range(at, at + random.choice([1, 9, 40, 150]), random.choice([1, 1, 2, 3, 4, 6, 7, 30])) for at in starts]


@pytest.mark.parametrize("seed", range(5))
def test_it_is_a_set_whatever_is_done_to_it(seed):
    random = Random(seed)
    for _ in range(150):
        ranges = some_ranges(random)
        indices, model = IndexSet.union(ranges), set().union(*ranges)
        for _ in range(15):
            before, was = indices.copy(), sorted(model)
            others, index = some_ranges(random), random.randrange(200)
            assert list(indices.among(others)) == sorted(model & set().union(*others))
            assert (index in indices) == (index in model)
            assert list(indices.after(index)) == [other for other in was if other > index]
            action = random.choice(["discard", "first", "first", "toggle", "toggle"])
            if action == "discard":
                indices.discard(others)
                model -= set().union(*others)
            elif action == "first" and model:
                assert (indices.first(), indices.last()) == (min(model), max(model))
                indices.remove(min(model))
                model.remove(min(model))
            else:
                (indices.remove if index in model else indices.put_back)(index)
                model ^= {index}
            assert list(indices) == list(IndexSet(indices.ranges)) == sorted(model)
            assert len(indices) == len(model) and list(before) == was


@pytest.mark.parametrize(
    ("array", "deleted", "left"),
    [
        ("1-1000000", "11-1000010", 10),
        ("1-999999:2,2-1000000:2", "1-1000000:2", 500_000),
        ("1-999999:3,2-1000000:3", "5-999999:7", 571_428),
        ("1-1000000", "1-1000000:3", 666_666),
        ("1-2000000000:2000", "1-2000000000:6000", 666_666),
        ("1-500000,250000-749999", "1-1000000:100000", 749_991),
    ],
)
def test_a_million_members_take_the_work_of_a_few_ranges(array, deleted, left):
    effort = Effort(60)
    indices = IndexSet.union(parse_indices(array), effort)
    indices.discard(parse_indices(deleted), effort)
    assert len(indices) == left and len(indices.ranges) < 25


def test_single_members_cost_the_same_however_many_have_gone_before():
    indices = IndexSet.union(parse_indices("1-999999:2,2-1000000:2"))
    indices.discard((range(index, index + 1) for index in range(7, 900_000, 449)), Effort(2005 * 6))
    assert len(indices) == 1_000_000 - 2005


def test_ranges_that_would_cut_an_array_to_dust_are_refused():
    with pytest.raises(Refused, match="overlap in too many ways"):
        IndexSet([range(1_000_000)]).discard((range(0, 1_000_000, step) for step in range(900, 999)), Effort(50_000))
