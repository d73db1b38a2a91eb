"""Expressions give the answers that HTCondor gave."""

import json
from pathlib import Path

import pytest

from batchbus.classad import ExpressionError, compile_expression, parse_ad, to_json

CASES = json.loads((Path(__file__).parents[2] / "cases/condor/classad.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['category']}: {case['expr'][:40]}")
def test_the_answer_is_htcondors(case):
    if case["type"] == "syntax_error":
        with pytest.raises(ExpressionError):
            compile_expression(case["expr"])
        return
    target = case["target_ad"] and parse_ad(case["target_ad"])
    result = compile_expression(case["expr"]).evaluate(parse_ad(case["my_ad"]), target)
    assert to_json(result) == {"type": case["type"], "value": case["value"]}
