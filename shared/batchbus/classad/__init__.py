"""HTCondor's ClassAd expression language, compiled once to closures and evaluated on plain dicts."""

from batchbus.classad.calls import FUNCTION_NAMES
from batchbus.classad.compiler import compile_expression, parse_ad
from batchbus.classad.evaluation import Expression
from batchbus.classad.syntax import ExpressionError
from batchbus.classad.values import ERROR, UNDEFINED, Ad, Special, Value, to_json, truth

__all__ = [
    "ERROR",
    "FUNCTION_NAMES",
    "UNDEFINED",
    "Ad",
    "Expression",
    "ExpressionError",
    "Special",
    "Value",
    "compile_expression",
    "parse_ad",
    "to_json",
    "truth",
]
