"""Functions on regular expressions, which RE2 matches in linear time."""

import re
from functools import lru_cache, partial
from typing import Any

import re2

from batchbus.classad.evaluation import Scope
from batchbus.classad.functions.signature import Function
from batchbus.classad.functions.stringlists import DELIMITERS, items
from batchbus.classad.limits import (
    CACHED_PATTERNS,
    CHARACTERS_PER_STEP,
    MAX_PATTERN_GROUPS,
    MAX_PATTERN_LENGTH,
    MAX_PATTERN_MEMORY,
)
from batchbus.classad.operators import mismatch
from batchbus.classad.values import ERROR, UNDEFINED, Value, decode, encode

_COMPILE_STEPS = 100
_STEPS_PER_PATTERN_BYTE = 8
# RE2 takes up to a millisecond to read one \p class, however little of it a byte can match.
_UNICODE_CLASS_STEPS = 10_000
_FAILED_COMPILE_STEPS = 100_000
_SEARCH_STEPS = 20
# At worst a search runs every instruction of the pattern on every byte.
_INSTRUCTIONS_PER_STEP = 32

_LAYOUT = re.compile(rb"(\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]?)|\s+|#[^\n]*", re.DOTALL)
_GROUP_REFERENCE = re.compile(rb"\\(\d)")


@lru_cache(maxsize=CACHED_PATTERNS)
def _compile(source: bytes) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = MAX_PATTERN_MEMORY
    # HTCondor matches bytes, not characters.
    options.encoding = re2.Options.Encoding.LATIN1
    try:
        program = re2.compile(source, options)
    except re2.error:
        return None
    # A search takes memory in proportion to the groups times the instructions.
    return program if program.groups <= MAX_PATTERN_GROUPS else None


def _program(scope: Scope, pattern: str, options: str) -> Any:
    """The compiled pattern, or None if it is bad."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        return None
    source = encode(pattern)
    if "x" in options:
        source = _LAYOUT.sub(lambda match: match[1] or b"", source)
    if flags := "".join(flag for flag in "ims" if flag in options):
        source = f"(?{flags})".encode() + source
    # Charged once an evaluation, cached or not, so that the answer never depends on the cache.
    programs = scope.budget().programs
    if source not in programs:
        classes = source.lower().count(rb"\p")
        scope.spend(_COMPILE_STEPS + _STEPS_PER_PATTERN_BYTE * len(source) + _UNICODE_CLASS_STEPS * classes)
        program = programs[source] = _compile(source)
        scope.spend(_FAILED_COMPILE_STEPS if program is None else program.programsize)
    return programs[source]


def _search(scope: Scope, program: Any, data: bytes, start: int = 0) -> Any:
    work = (len(data) - start) * program.programsize * (1 + program.groups // 8)
    scope.spend(_SEARCH_STEPS + program.groups + work // _INSTRUCTIONS_PER_STEP)
    return program.search(data, start)


def _regexp(scope: Scope, pattern: Value, text: Value, options: Value = "") -> Value:
    if not isinstance(pattern, str) or not isinstance(text, str) or not isinstance(options, str):
        return mismatch(pattern, text, options)
    program = _program(scope, pattern, options)
    return ERROR if program is None else _search(scope, program, encode(text)) is not None


def _regexp_member(scope: Scope, pattern: Value, texts: Value, options: Value = "") -> Value:
    if not isinstance(pattern, str) or not isinstance(texts, list) or not isinstance(options, str):
        return mismatch(pattern, texts, options)
    program = _program(scope, pattern, options)
    result: Value = False
    for text in texts:
        if text is UNDEFINED:
            result = UNDEFINED
        elif not isinstance(text, str) or program is None:
            return ERROR
        elif _search(scope, program, encode(text)):
            return True
    return result


def _string_list_member(
    scope: Scope, pattern: Value, text: Value, delimiters: Value = DELIMITERS, options: Value = ""
) -> Value:
    if not (
        isinstance(pattern, str) and isinstance(text, str) and isinstance(delimiters, str) and isinstance(options, str)
    ):
        return ERROR
    program = _program(scope, pattern, options.lower())
    if program is None:
        return ERROR
    words = items(text, delimiters)
    return any(_search(scope, program, encode(word)) for word in words) if words else UNDEFINED


def _substitute(implied: str, scope: Scope, pattern: Value, text: Value, template: Value, options: Value = "") -> Value:
    """Option `f` keeps the text around a match, and `g` goes on to every match."""
    if not (
        isinstance(pattern, str) and isinstance(text, str) and isinstance(template, str) and isinstance(options, str)
    ):
        return mismatch(pattern, text, template, options)
    program = _program(scope, pattern, options)
    if program is None:
        return ERROR
    keep, repeat = "f" in options + implied, "g" in options + implied
    data, pieces = encode(text), _GROUP_REFERENCE.split(encode(template))
    output = []
    done = start = 0
    while start <= len(data) and (match := _search(scope, program, data, start)):
        replacement = _expand(scope, pieces, match, program.groups)
        if replacement is None:
            return ERROR
        output += [data[done : match.start()] if keep else b"", replacement]
        done = match.end()
        start = done + (done == match.start())
        if not repeat:
            break
    return decode(b"".join(output) + (data[done:] if keep else b""))


def _expand(scope: Scope, pieces: list[bytes], match: Any, groups: int) -> bytes | None:
    """Fill a template cut into text, group number, text... None if it names a group after the last that matched."""
    last = max(group for group in range(groups + 1) if match.start(group) >= 0)
    filled = []
    for index, piece in enumerate(pieces):
        if index % 2:
            if int(piece) > last:
                return None
            piece = match[int(piece)] or b""
        scope.spend(2 + len(piece) // CHARACTERS_PER_STEP)
        filled.append(piece)
    return b"".join(filled)


FUNCTIONS = {
    "regexp": Function(_regexp, 2, 3, scoped=True),
    "regexpMember": Function(_regexp_member, 2, 3, scoped=True),
    "stringList_regexpMember": Function(_string_list_member, 2, 4, scoped=True),
    "regexps": Function(partial(_substitute, ""), 3, 4, scoped=True),
    "replace": Function(partial(_substitute, "f"), 3, 4, scoped=True),
    "replaceAll": Function(partial(_substitute, "fg"), 3, 4, scoped=True),
}
