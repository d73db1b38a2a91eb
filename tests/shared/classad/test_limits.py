"""No text and no ad makes compiling or evaluating crash, hang or fill memory."""

import contextlib
import inspect
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchbus.classad import ERROR, FUNCTION_NAMES, UNDEFINED, ExpressionError, compile_expression, parse_ad, to_json
from batchbus.classad.limits import MAX_LENGTH, MAX_NESTING
from batchbus.classad.operators import BINARY

NESTINGS = [("(", ")"), ("!", ""), ("{", "}"), ("[a=", "]"), ("string(", ")"), ("x?", ":1"), ("x+(", ")"), ("", ".a")]
WORDS = "a," * 20_000


def tower(ground, storey, height):
    """An ad in which each attribute is `storey`, with @ standing for the one below, and `top` is the last."""
    storeys = [f"a{level + 1} = {storey.replace('@', f'a{level}')}" for level in range(height)]
    return parse_ad(f"[a0 = {ground}; {'; '.join(storeys)}; top = a{height}]") | {"words": WORDS}


def test_text_over_the_limit_is_refused():
    with pytest.raises(ExpressionError, match="200,000 characters"):
        compile_expression("1" + " " * MAX_LENGTH)


@pytest.mark.parametrize(("opener", "closer"), NESTINGS)
def test_nesting_works_up_to_the_limit_and_is_refused_beyond(opener, closer):
    assert compile_expression(opener * MAX_NESTING + "x" + closer * MAX_NESTING).evaluate({}) is not ERROR
    for levels in (MAX_NESTING + 1, 5_000):
        with pytest.raises(ExpressionError, match="limit of 100 levels"):
            compile_expression(opener * levels + "x" + closer * levels)


@pytest.mark.parametrize(
    ("link", "last", "expected"),
    [("n == 0 || ", "n == 1", True), ("n + ", "n", 2_001), ("n == 0 ? 0 : ", "7", 7), ("missing ?: ", "7", 7)],
)
def test_a_long_flat_chain_is_not_nesting(link, last, expected):
    assert compile_expression(link * 2_000 + last).evaluate({"n": 1}) == expected


def test_a_chain_of_references_works_until_it_is_too_deep():
    assert compile_expression("top").evaluate(tower("0", "@ + 1", 90)) == 90
    assert compile_expression("top").evaluate(tower("0", "@ + 1", 1_000)) is ERROR


def test_a_long_circle_of_references_is_undefined():
    assert compile_expression("top").evaluate(tower("top", "@ + 1", 50)) is UNDEFINED


@pytest.mark.parametrize(
    ("ground", "storey", "height"),
    [
        ("1", "@ + @", 60),
        ("1", "isError(@) || isError(@)", 60),
        ("1", "{@, @}", 60),
        ("1", "[x = @; y = @]", 40),
        ('"x"', "strcat(@, @)", 60),
        ('"xx"', 'replaceAll("x", @, @)', 8),
        ("words", "join(@, split(@))", 1),
        ("words", "{@, @, @, @, @, @}", 4),
        ("words < words", "@ + @", 10),
        ('regexp("a.{900}b", words)', "@", 1),
        ("[a = self]", "@", 1),
    ],
)
def test_runaway_work_is_an_error(ground, storey, height):
    assert compile_expression("top").evaluate(tower(ground, storey, height)) is ERROR


@pytest.mark.parametrize(
    "pattern", ["a" * 10_001, "(a?)" * 101, r"(?i)[\PL]" * 1_000], ids=["long", "groups", "classes"]
)
def test_a_costly_pattern_is_an_error(pattern):
    assert compile_expression('regexp(pattern, "a")').evaluate({"pattern": pattern}) is ERROR


def test_a_pattern_that_would_backtrack_gets_its_answer():
    assert compile_expression('regexp("^(a+)+$", text)').evaluate({"text": "a" * 5_000 + "b"}) is False


def test_the_budget_grows_with_the_chunks_but_not_with_their_square():
    job = {"queue": "uv", "chunks": [{"ncpus": 1}] * 100_000}
    assert compile_expression('allChunks(ncpus > 0 && ncpus < 9 && queue == "uv")').evaluate(job) is True
    assert compile_expression("allChunks(allChunks(true))").evaluate({"chunks": [{}] * 2_000}) is ERROR


def test_a_nearly_full_stack_raises_no_recursion_error():
    text = "x+(" * 90 + "x" + ")" * 90
    expression = compile_expression(text)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 60)
    try:
        assert expression.evaluate({"x": 1}) is ERROR
        with pytest.raises(ExpressionError):
            compile_expression(text)
    finally:
        sys.setrecursionlimit(limit)


SCALARS = st.one_of(
    st.sampled_from([UNDEFINED, ERROR, "", "a", "A", "a, 1", "(a)?", "\\1", "<", "g", "1e999", "0x1p9999", "\ud800"]),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(max_size=4),
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.just("a"), SCALARS)
PIECES = [*BINARY, *"()[]{},;.?:!~=\"'\\ ", "||", "&&", "a", "MY", "TARGET", "1", "0.5", '"s"', "size(", "anyChunk("]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.text(max_size=20) | st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_is_refused_or_has_a_value(text):
    with contextlib.suppress(ExpressionError):
        to_json(compile_expression(text).evaluate(parse_ad("[a = [a = a]; chunks = {a}]"), {}))


CALLS = [f"{name}({', '.join('abcd'[:count])})" for name in sorted(FUNCTION_NAMES) for count in range(5)]
EVERYTHING = [compile_expression(text) for text in [*CALLS, *(f"a {symbol} b" for symbol in BINARY), "a[b]", "a.a"]]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.fixed_dictionaries(dict.fromkeys("abcd", VALUES)))
def test_every_function_and_operator_takes_any_values(ad):
    for expression in EVERYTHING:
        json.dumps(to_json(expression.evaluate(ad)), allow_nan=False)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(VALUES, st.sampled_from(["0", "1", "2.5", "9007199254740992.0", "true", '"a"', '"K"', '"é"', '"a, 1"']))
def test_a_constant_operand_gives_what_an_attribute_would(value, literal):
    ad = {"a": value, "b": compile_expression(literal).evaluate({})}
    for form in [*(f"a {symbol} @" for symbol in BINARY), "stringListMember(a, @)"]:
        folded, general = (compile_expression(form.replace("@", right)).evaluate(ad) for right in (literal, "b"))
        assert to_json(folded) == to_json(general)
