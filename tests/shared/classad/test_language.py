"""Scopes, operators and functions, beyond the recorded cases."""

import json

import pytest

from batchbus.classad import ERROR, UNDEFINED, compile_expression, parse_ad, to_json, truth

JOB = """[
    n = 4; next = n + 1; loop = loop; ping = pong + 1; pong = ping + 1; wanted = cores > 1;
    sub = [x = 1; y = n; deep = [z = x; theirs = TARGET.k; bare = k]];
    cards = {[cores = 1], [cores = 2], [other = 3]}
]"""
NODE = "[k = 7; mirror = n; sub = [x = k]]"

AS_IN_HTCONDOR = [
    ("loop", UNDEFINED),
    ("ping", UNDEFINED),
    ("next + next", 10),
    ("sub.deep.z", 1),
    ("sub.deep.theirs", 7),
    ("sub.deep.bare", UNDEFINED),
    ("sub.n", 4),
    ('sub["n"]', UNDEFINED),
    ("TARGET.sub.x", 7),
    ("TARGET.mirror", 4),
    ("TARGET.TARGET.n", 4),
    ('MY["N"]', 4),
    ("[n = 1; x = parent.n].x", 4),
    ("cards.cores", [1, 2, UNDEFINED]),
    ("evalInEachContext(cores + n, cards)", [5, 6, UNDEFINED]),
    ("evalInEachContext(wanted, cards)", [False, True, UNDEFINED]),
    ("evalInEachContext(1, {1, undefined, []})", [ERROR, UNDEFINED, 1]),
    ("countMatches(MY.wanted, cards)", 1),
    ("countMatches(true, missing)", 0),
    ("1 ?: 2 + 3", 4),
    ("-missing ?: 2", -2),
    ('"a" "b"', "ab"),
    ("1 // why\n + 2", 3),
    ("-9223372036854775808 ?: 1", -(2**63)),
    ("-9223372036854775808 / -1", 2**63 - 1),
    ("1 << 64", 1),
    ("{1} =?= 1", False),
    ('"é" == "É"', False),
    ('strcat("\u212a") == "k"', False),
    ('real("nan") != 1', True),
    ('real("0x10")', 16.0),
    ('int("1e3")', 1000),
    ("int(1e30)", -(2**63)),
    ("pow(2, -1)", 0.5),
    ("pow(-2, 3)", -7),
    ("interval(90061)", "1+01:01:01"),
    ("interval(-61)", "-1:01"),
    ("isReal(1.0) && isClassAd(sub) && !isClassAd(cards)", True),
    ('identicalMember("A", {"a"})', False),
    ("identicalMember(undefined, {1, undefined})", True),
    ('anyCompare("<", {3, 1}, 2)', True),
    ('allCompare("<", {3, 1}, 2)', False),
    ('allCompare("is", {}, 2)', True),
    ('anyCompare("~", {1}, 1)', ERROR),
    ('string({1, "a\\n", 0.0, true})', '{ 1,"a\\n",0.0,true }'),
    ("string([a = 1; b = {}])", "[ a = 1; b = {  } ]"),
    ('join(", ", {"a", undefined, 2})', "a, 2"),
    ('join({"a", "b"})', "ab"),
    ('toUpper("é-a")', "é-A"),
    ('substr("éa", 2)', "a"),
    ('versionLT("1.9", "1.10")', True),
    ('version_in_range("8.9.1", "8.8", "8.10")', True),
    ('splitUserName("ann@lab")', ["ann", "lab"]),
    ('splitSlotName("n1")', ["", "n1"]),
    ('stringListSum("1, 2")', 3),
    ('stringListAvg("1, 2.0")', 1.5),
    ('stringListMin("")', UNDEFINED),
    ('stringListMax("1, x")', ERROR),
    ('stringListSubsetMatch("a, B", "a, b, c")', False),
    ('stringListISubsetMatch("a, B", "a, b, c")', True),
    ('stringListsIntersect("a, b", "c b")', True),
    ('stringListMember(undefined, "a")', False),
    ('stringList_regexpMember("^g", "cpu, gpu")', True),
    ('regexpMember("^g", {"cpu", undefined})', UNDEFINED),
    ('regexp("a [ ] b # note", "a b", "x")', True),
    ('regexp("a.b", "a\\nb", "s")', True),
    ('regexps("n([0-9]+)", "an12b", "<\\\\1>")', "<12>"),
    ('regexps("a", "a", "\\\\1")', ERROR),
    ('replace("a", "banana", "o")', "bonana"),
    ('replaceAll("A", "banana", "o", "i")', "bonono"),
]

UNLIKE_HTCONDOR = [
    ("time()", ERROR),
    ("random()", ERROR),
    ('eval("1")', ERROR),
    ("missing ?: -n", -4),
    ("string({n + 1})", "{ 5 }"),
    ('stringListMax("-1, -2")', -1),
    ('versioncmp("1", "7")', -1),
    ('regexp("a(?=b)", "ab")', ERROR),
    ('replaceAll("x*", "ab", "-")', "-a-b-"),
    ('substr("é", 1)', "\ufffd"),
]


def evaluate(text, my=None, target=None):
    return compile_expression(text).evaluate(my or {}, target)


@pytest.mark.parametrize(("text", "expected"), AS_IN_HTCONDOR + UNLIKE_HTCONDOR)
def test_an_expression_has_its_value(text, expected):
    assert to_json(evaluate(text, parse_ad(JOB), parse_ad(NODE))) == to_json(expected)


def test_an_ad_holds_constants_as_values_and_the_rest_as_expressions():
    assert parse_ad('[A = -1; b = {"x"}; c = a + 1 ;]') == {"a": -1, "b": ["x"], "c": compile_expression("a + 1")}


def test_a_result_is_plain_data_with_every_attribute_evaluated():
    result = evaluate("{[A = n; b = [c = a + 1]]}", {"n": 1})
    assert result == [{"a": 1, "b": {"c": 2}}]
    assert type(result[0]) is dict


def test_changing_a_result_does_not_change_the_expression():
    expression = compile_expression("{1, {2}}")
    expression.evaluate({})[1].clear()
    assert expression.evaluate({}) == [1, [2]]


def test_an_unset_variable_does_not_fall_back_to_the_jobs_attribute():
    job = {"user": "ann", "env": {"home": "/home/ann"}}
    assert evaluate("env.HOME", job) == "/home/ann"
    assert evaluate("env.USER", job) is UNDEFINED
    assert evaluate("TARGET.env.USER", {}, job) is UNDEFINED


def test_an_expression_in_a_nested_dict_sees_the_ad_that_holds_it():
    node = {"n": 2, "gpu": {"twice": compile_expression("n * 2")}}
    assert evaluate("TARGET.gpu.twice", {"n": 100}, node) == 4


def test_an_attribute_may_be_named_like_a_scope():
    assert evaluate('target == "x86"', {"target": "x86"}, {}) is True


@pytest.mark.parametrize(
    ("value", "expected"),
    [(2, True), (0.0, False), (True, True), (UNDEFINED, UNDEFINED), ("true", ERROR), ([], ERROR), (ERROR, ERROR)],
)
def test_truth_reads_a_value_as_and_does(value, expected):
    assert truth(value) is expected
    assert evaluate("value && true", {"value": value}) is expected


def test_undefined_and_error_are_false_in_python():
    assert not UNDEFINED
    assert not ERROR


def test_json_describes_ads_and_reals_that_json_lacks():
    described = to_json(evaluate('[a = real("NaN")]'))
    assert json.loads(json.dumps(described, allow_nan=False)) == {
        "type": "classad",
        "value": {"a": {"type": "real", "value": "nan"}},
    }


def test_a_bad_pattern_prints_nothing(capfd):
    assert evaluate('regexp("(unclosed", "a")') is ERROR
    assert capfd.readouterr() == ("", "")
