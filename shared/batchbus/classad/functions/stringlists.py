"""Functions on lists written as one string, such as "alice, bob"."""

from collections.abc import Callable
from functools import partial
from typing import Final

from batchbus.classad.functions.numbers import to_integer, to_real
from batchbus.classad.functions.signature import Function
from batchbus.classad.operators import mismatch
from batchbus.classad.values import ERROR, UNDEFINED, Special, Value, decode, encode

DELIMITERS: Final = ", "
MEMBER_DELIMITERS: Final = ", \t\r\n"
_BLANKS = " \t\r\n\v\f"


def items(text: str, delimiters: str) -> list[str]:
    """Cut at any of the delimiters. Blanks around an item are dropped, and so are empty items."""
    pieces = [text]
    if delimiters:
        pieces = text.translate(dict.fromkeys(map(ord, delimiters), delimiters[0])).split(delimiters[0])
    return [item for piece in pieces if (item := piece.strip(_BLANKS))]


def _size(text: Value, delimiters: Value = DELIMITERS) -> Value:
    return len(items(text, delimiters)) if isinstance(text, str) and isinstance(delimiters, str) else ERROR


def _summary(
    summarise: Callable[[list[float]], float], empty: Value, text: Value, delimiters: Value = DELIMITERS
) -> Value:
    if not isinstance(text, str) or not isinstance(delimiters, str):
        return ERROR
    words = items(text, delimiters)
    numbers = [number for word in words if not isinstance(number := to_real(word), Special)]
    if len(numbers) < len(words):
        return ERROR
    if not numbers:
        return empty
    result = summarise(numbers)
    return result if any(word.strip("+-0123456789") for word in words) else to_integer(result)


def _contains(
    fold: Callable[[str], str], subset: bool, wanted: Value, text: Value, delimiters: Value = MEMBER_DELIMITERS
) -> Value:
    """One undefined string counts as empty."""
    both_undefined = wanted is UNDEFINED and text is UNDEFINED
    wanted = "" if wanted is UNDEFINED else wanted
    text = "" if text is UNDEFINED else text
    delimiters = MEMBER_DELIMITERS if delimiters is UNDEFINED else delimiters
    if not isinstance(wanted, str) or not isinstance(text, str) or not isinstance(delimiters, str):
        return ERROR
    if both_undefined:
        return UNDEFINED
    members = set(map(fold, items(text, delimiters)))
    if not subset:
        return fold(wanted) in members
    needed = items(wanted, delimiters)
    return members.issuperset(map(fold, needed)) if needed else not wanted


def _lower(text: str) -> str:
    return decode(encode(text).lower())


def _intersect(left: Value, right: Value, delimiters: Value = DELIMITERS) -> Value:
    if not isinstance(left, str) or not isinstance(right, str) or not isinstance(delimiters, str):
        return mismatch(left, right, delimiters)
    return not set(items(left, delimiters)).isdisjoint(items(right, delimiters))


def _split(text: Value, delimiters: Value = ", \t") -> Value:
    """Neighbouring delimiters count as one, except that repeating a visible one marks an empty item."""
    if not isinstance(text, str) or not isinstance(delimiters, str):
        return ERROR
    cutting = frozenset(delimiters)
    pieces: list[Value] = []
    start, visible = 0, ""
    for index, character in enumerate(text):
        if character in cutting:
            if index > start or character == visible:
                pieces.append(text[start:index])
            if character not in _BLANKS:
                visible = character
            start = index + 1
    return [*pieces, text[start:]] if start < len(text) else pieces


def _split_user_name(text: Value) -> Value:
    if not isinstance(text, str):
        return ERROR
    user, _, domain = text.partition("@")
    return [user, domain]


def _split_slot_name(text: Value) -> Value:
    return ["", text] if isinstance(text, str) and "@" not in text else _split_user_name(text)


FUNCTIONS = {
    "split": Function(_split, 1, 2),
    "splitUserName": Function(_split_user_name, 1, 1),
    "splitSlotName": Function(_split_slot_name, 1, 1),
    "stringListSize": Function(_size, 1, 2),
    "stringListSum": Function(partial(_summary, sum, 0.0), 1, 2),
    "stringListAvg": Function(partial(_summary, lambda numbers: sum(numbers) / len(numbers), 0.0), 1, 2),
    "stringListMin": Function(partial(_summary, min, UNDEFINED), 1, 2),
    "stringListMax": Function(partial(_summary, max, UNDEFINED), 1, 2),
    "stringListMember": Function(partial(_contains, str, False), 2, 3),
    "stringListIMember": Function(partial(_contains, _lower, False), 2, 3),
    "stringListSubsetMatch": Function(partial(_contains, str, True), 2, 3),
    "stringListISubsetMatch": Function(partial(_contains, _lower, True), 2, 3),
    "stringListsIntersect": Function(_intersect, 2, 3),
}
