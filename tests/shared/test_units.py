import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchbus import limits
from batchbus.ids import format_id, format_indices, parse_id, parse_indices
from batchbus.model.index_set import IndexSet
from batchbus.model.resources import BUILT_IN
from batchbus.pbs.directives import clean_script, read_directives
from batchbus.pbs.options import parse_options, parse_start_time
from batchbus.refusal import Refused, has_control
from batchbus.units import format_duration, format_size, parse_duration, parse_size, split_unquoted, unquote
from tests.cluster import ROOT

# Text that is close to the grammars finds more than text at random does.
NEAR = st.text("0123456789.:-+=,%[]^ \"'\\#kmgtpbwidhs٣²$") | st.text()
WORDS = st.sampled_from(["#PBS", "-l", "-N", "-W", "-v", "-J", "--", "\\\n", "\n", "\r\n", " ", "a=", "umask=", "true"])


@given(st.integers(0, limits.LARGEST_NUMBER))
def test_a_size_survives_being_written_and_read(size):
    assert parse_size(format_size(size)) == size


@given(st.integers(0, limits.LONGEST_SECONDS))
def test_a_duration_survives_being_written_and_read(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("1Gi", 1 << 30), ("1 GB", 1 << 30), ("0.001kb", 2), ("1.5tb", 3 << 39), ("2kw", 16384)]
)
def test_sizes_are_exact(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("2-12", 216000), ("2d", 172800), ("90min", 5400)])
def test_durations_may_be_spelt_as_other_schedulers_do(text, seconds):
    assert parse_duration(text) == seconds


@given(st.sampled_from(sorted(BUILT_IN)), NEAR)
def test_any_text_is_a_value_that_survives_or_a_refusal_that_names_the_resource(name, text):
    resource = BUILT_IN[name]
    try:
        value = resource.parse(text)
    except Refused as refused:
        assert name in str(refused) and not has_control(str(refused))
    else:
        assert resource.parse(resource.format(value)) == value


@given(st.lists(WORDS | NEAR).map("".join) | st.binary())
def test_any_script_gives_directives_or_a_refusal(script):
    with suppress(Refused):
        found = read_directives(clean_script(script if isinstance(script, bytes) else script.encode()))
        assert all(line >= 1 for line in found.lines.values())


@given(st.lists(WORDS | NEAR), NEAR)
def test_any_words_give_options_or_a_refusal(words, text):
    with suppress(Refused):
        assert set(parse_options(words)[1]) <= set(words)
    with suppress(Refused):
        assert isinstance(parse_start_time(text, 1_800_000_000), int)
    with suppress(Refused):
        assert parse_id(text, "demo")[0] >= 0


@given(st.lists(st.text("ab ,:="), min_size=1))
def test_quotes_protect_separators(parts):
    assert [unquote(part) for part in split_unquoted(",".join(f'"{part}"' for part in parts), ",")] == parts


RANGES = st.lists(
    st.builds(lambda a, n, step: range(a, a + n, step), st.integers(0, 60), st.integers(1, 20), st.integers(1, 4)),
    min_size=1,
)


@given(RANGES, st.integers(1, 10**9))
def test_ids_and_ranges_survive_being_written_and_read(ranges, number):
    assert parse_indices(format_indices(ranges)) == ranges
    assert parse_id(format_id(number, "a.b", ranges[0][0]), "a.b") == (number, [ranges[0][:1]])


@given(RANGES, st.lists(st.integers(0, 80)))
def test_indices_behave_as_a_set(ranges, toggled):
    indices, model = IndexSet.union(ranges), {index for part in ranges for index in part}
    every = set(model)
    for index in toggled:
        assert (index in indices) == (index in model)
        if index in every:
            (indices.remove if index in model else indices.put_back)(index)
            model ^= {index}
        assert list(indices.after(index)) == sorted(other for other in model if other > index)
    assert (list(indices), len(indices)) == (sorted(model), len(model))


def test_the_table_has_pbs_resources_with_their_flags_and_ngpus():
    def having(flag):
        return {name for name, resource in BUILT_IN.items() if flag(resource)}

    assert len(BUILT_IN) == 50
    consumable = {"ncpus", "ngpus", "mem", "vmem", "hbmem", "naccelerators", "accelerator_memory"}
    assert having(lambda r: r.consumable) == consumable
    assert having(lambda r: r.summed) == consumable | {"mpiprocs", "nodect", "hpm"}
    assert having(lambda r: r.alterable) == {"cput", "walltime", "soft_walltime", "min_walltime", "max_walltime"}
    assert len(having(lambda r: r.scope == "chunk")) == 19
    assert len(having(lambda r: r.settable_by == "managers")) == 10


def test_no_pattern_is_possessive_or_atomic_as_python_before_3_11_5_gets_those_wrong():
    sources = [path for folder in ("shared", "services") for path in (ROOT / folder).rglob("*.py")]
    assert sources and [path.name for path in sources if re.search(r"[*+]\+|\(\?>", path.read_text())] == []
