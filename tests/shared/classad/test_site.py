"""What batchbus adds for site files: its own functions, what a checker learns, and messages for slips."""

import re
from pathlib import Path

import pytest

from batchbus.classad import ERROR, FUNCTION_NAMES, UNDEFINED, ExpressionError, compile_expression, parse_ad

JOB = {"ncpus": 10, "queue": "uv", "size": "2kb", "chunks": [{"ncpus": 2}, {"ncpus": 8, "ngpus": 1}]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('bytes("1tb")', 1 << 40),
        ("bytes(size)", 2048),
        ("bytes(queue)", ERROR),
        ("bytes(ncpus)", ERROR),
        ("bytes(missing)", UNDEFINED),
        ('seconds("01:30:00")', 5400),
        ("seconds(queue)", ERROR),
        ('startsWith(queue, "u")', True),
        ('startsWith(queue, "U")', False),
        ('endsWith(queue, "v")', True),
        ('endsWith(missing, "v")', UNDEFINED),
        ('endsWith(ncpus, "0")', ERROR),
        ("anyChunk(ncpus == 8)", True),
        ("anyChunk(ncpus == 10)", False),
        ("anyChunk(MY.ncpus == 10)", False),
        ("anyChunk(ngpus > 0)", True),
        ("anyChunk(ngpus > 1)", UNDEFINED),
        ("anyChunk(queue)", ERROR),
        ('allChunks(queue == "uv" && ncpus < parent.ncpus)', True),
        ("allChunks(ncpus <= TARGET.cores && ncpus <= cores)", True),
        ("allChunks(ngpus > 0)", UNDEFINED),
        ("allChunks(ngpus > 1)", False),
        ("allChunks()", ERROR),
    ],
)
def test_an_extension_has_its_value(text, expected):
    result = compile_expression(text).evaluate(JOB, {"cores": 8})
    assert (type(result), result) == (type(expected), expected)


@pytest.mark.parametrize(
    ("ad", "some", "every"),
    [
        ("[chunks = {}]", False, True),
        ("[]", UNDEFINED, UNDEFINED),
        ("[chunks = 1]", ERROR, ERROR),
        ("[chunks = {[x = true], 1}]", True, ERROR),
        ("[n = 1; chunks = {[x = y > 0; y = n]}]", True, True),
    ],
)
def test_chunks_combine_as_or_and_and_do(ad, some, every):
    assert compile_expression("{anyChunk(x), allChunks(x)}").evaluate(parse_ad(ad)) == [some, every]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Queue == MY.Owner || TARGET.Cpus > 1", "queue owner cpus"),
        ('env.FOO == env["BAR"]', "env"),
        ('MY["Mem"]', "mem"),
        ("anyChunk(ncpus > parent.limit)", "chunks ncpus limit"),
        ("[a = 1; b = a + c; d = TARGET.b].b", "c b"),
        ("false && noSuch(x)", "x"),
        ('bytes("1gb")', ""),
    ],
)
def test_an_expression_knows_the_names_it_may_read(text, names):
    assert compile_expression(text).names == frozenset(names.split())


def test_an_expression_knows_the_functions_that_do_not_exist():
    expression = compile_expression("size(stringListMembr(x)) || [a = Abs(1)].a || size()")
    assert expression.unknown_functions == {"stringlistmembr", "abs"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a and b", "found 'and' at character 3; write &&"),
        ("(a OR b)", "found 'OR' at character 4; write ||"),
        ("not a", "write ! for not"),
        ("a = 1", "found '=' at character 3; write =="),
        ("mem > 2K", "bad number '2K' at character 7; numbers take no unit, so write bytes(\"2kb\")"),
        ("5.", "as in 5.0"),
        ("010", "drop the leading zero"),
        ("a <> 1", "write !="),
        ("$(X)", "macros are not expanded"),
        ('a == "b', "a string is not closed at character 6"),
        ('"\\0"', "NUL"),
        ("(1", "expected ')' but found the end at character 3"),
        ('mem > bytes("1xb")', "is not a size at character 13"),
        ('seconds("soon")', "is not a duration"),
        ("bytes(5)", "bytes() needs a string"),
    ],
)
def test_a_slip_is_named_with_its_place_and_its_fix(text, message):
    with pytest.raises(ExpressionError, match=re.escape(message)):
        compile_expression(text)


def test_an_ad_must_be_in_brackets():
    with pytest.raises(ExpressionError, match="expected an ad"):
        parse_ad("1 + 1")


def test_every_function_is_documented():
    page = (Path(__file__).parents[3] / "docs/expressions.md").read_text().lower()
    assert FUNCTION_NAMES - set(re.findall(r"`(\w+)[(`]", page)) == set()
