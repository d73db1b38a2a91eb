"""The values of the language, and how Python's types stand for them."""

import enum
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final, TypeAlias

if TYPE_CHECKING:
    from batchbus.classad.evaluation import Expression


class Special(enum.Enum):
    """The two values that are not data. Both are false in Python, so `if result:` never lets one through."""

    UNDEFINED = "undefined"
    ERROR = "error"

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return self.name


UNDEFINED: Final = Special.UNDEFINED
ERROR: Final = Special.ERROR

Value: TypeAlias = bool | int | float | str | Special | list["Value"] | dict[str, "Value | Expression"]
Ad: TypeAlias = Mapping[str, "Value | Expression"]

SCALARS: Final = frozenset({bool, int, float, str, Special})
MIN_INTEGER: Final = -(1 << 63)
MAX_INTEGER: Final = (1 << 63) - 1


def truth(value: Value) -> bool | Special:
    """Read a value as `&&` does: a number is true unless zero, and a string, list or ad is an error."""
    if isinstance(value, (int, float)):
        return value != 0
    return UNDEFINED if value is UNDEFINED else ERROR


def wrap(number: int) -> int:
    """Reduce an integer to 64 bits, two's complement."""
    if MIN_INTEGER <= number <= MAX_INTEGER:
        return number
    return (number - MIN_INTEGER) % (1 << 64) + MIN_INTEGER


def encode(text: str) -> bytes:
    """The bytes of a string, which is what HTCondor counts, orders and changes the case of."""
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    """The string for some bytes. Half a character becomes U+FFFD, so that every result can be stored."""
    return data.decode("utf-8", "replace")


def to_json(value: Value) -> dict[str, Any]:
    """Describe a result as `{"type": ..., "value": ...}`, fit for strict JSON."""
    match value:
        case Special():
            return {"type": value.value, "value": None}
        case bool():
            return {"type": "boolean", "value": value}
        case int():
            return {"type": "integer", "value": value}
        case float():
            return {"type": "real", "value": value if math.isfinite(value) else str(value)}
        case str():
            return {"type": "string", "value": value}
        case list():
            return {"type": "list", "value": [to_json(item) for item in value]}
    members = {
        name: to_json(member if isinstance(member, (int, float, str, Special, list, dict)) else member.evaluate(value))
        for name, member in value.items()
    }
    return {"type": "classad", "value": members}
