"""Cuts the text of an expression into tokens."""

import re
from typing import NamedTuple

from batchbus.classad.limits import MAX_LENGTH
from batchbus.classad.syntax import ExpressionError
from batchbus.classad.values import ERROR, UNDEFINED, Value, decode, encode


class Token(NamedTuple):
    """`kind` is "literal", "digits", "name", "end", or the symbol itself."""

    kind: str
    value: Value
    start: int
    end: int


_TOKEN = re.compile(
    r"""
      (?P<blank>  \s+ | //[^\n]*\n | /\*.*?\*/ )
    | (?P<real>   \d*\.\d+ (?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ )
    | (?P<digits> \d+ )
    | (?P<word>   [A-Za-z_]\w* )
    | (?P<string> (?: "(?:[^"\\]|\\.)*" \s* )+ )
    | (?P<quoted> (?: '(?:[^'\\]|\\.)*' \s* )+ )
    | (?P<slip>   === | !== | <> | \*\* | =~ | => | =< | // | /\* | \$\( )
    | (?P<symbol> =\?= | =!= | >>> | << | >> | <= | >= | == | != | && | \|\| | \.\.? | [-+*/%<>=!~&|^?:;,()\[\]{}] )
    | (?P<stray>  . )
    """,
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_NUMBER_TAIL = re.compile(r"\w+|\.(?![A-Za-z_])[\d.]*|(?<=\d)\.(?=[eE]\d)", re.ASCII)
_QUOTED_PART = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*)\1""", re.DOTALL)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{0,2}|[4-7][0-7]?)|(.))", re.DOTALL)
_ESCAPED = {b"a": b"\a", b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}

_WORDS: dict[str, tuple[str, Value]] = {
    "true": ("literal", True),
    "false": ("literal", False),
    "undefined": ("literal", UNDEFINED),
    "error": ("literal", ERROR),
    "is": ("=?=", ""),
    "isnt": ("=!=", ""),
}
_UNCLOSED = {
    '"': "a string is not closed",
    "'": "a quoted name is not closed",
    "/*": "a comment is not closed",
    "//": "a comment is not closed",
}
_HINTS = {
    "===": "write == to compare, or =?= to compare type and case too",
    "!==": "write != to compare, or =!= to compare type and case too",
    "<>": "write !=",
    "=>": "write >=",
    "=<": "write <=",
    "**": "write pow(base, exponent)",
    "=~": "write regexp(pattern, text)",
    "//": "a // comment ends at a line break, and / divides",
    "#": "write a comment as /* ... */",
    "$(": "macros are not expanded here",
    "$": "write an attribute's name without $",
    "\u201c": 'write strings in straight quotes, "like this"',
}


def tokenize(text: str) -> list[Token]:
    """The tokens of `text`, the last of kind "end"."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"the text passes the limit of {MAX_LENGTH:,} characters", MAX_LENGTH)
    tokens = [_token(match) for match in _TOKEN.finditer(text) if match.lastgroup != "blank"]
    return [*tokens, Token("end", "", len(text), len(text))]


def excerpt(text: str) -> str:
    """Quote a piece of the source for a message, short and on one line."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def _token(match: re.Match[str]) -> Token:
    text = match[0]
    start, end = match.span()
    match match.lastgroup:
        case "symbol":
            return Token(text, "", start, end)
        case "word":
            word = text.lower()
            return Token(*_WORDS.get(word, ("name", word)), start, end)
        case "digits":
            _check_number(match)
            return Token("digits", text, start, end)
        case "real":
            _check_number(match)
            return Token("literal", float(text), start, end)
        case "string":
            return Token("literal", decode(_unquote(text, start)), start, start + len(text.rstrip()))
        case "quoted":
            return Token("name", decode(_unquote(text, start).lower()), start, start + len(text.rstrip()))
    raise ExpressionError(_UNCLOSED.get(text, f"unexpected {excerpt(text)}"), start, _HINTS.get(text, ""))


def _check_number(match: re.Match[str]) -> None:
    number = match[0]
    found = _NUMBER_TAIL.match(match.string, match.end())
    tail = found[0] if found and found[0].lower() not in ("is", "isnt") else ""
    if tail == ".":
        hint = f"write a digit after the point, as in {number[:20]}.0"
    elif re.fullmatch(r"[kmgtp]?b|[kmgtp]", tail, re.IGNORECASE):
        hint = f'numbers take no unit, so write bytes("{number[:20]}{tail.lower().removesuffix("b")}b")'
    elif tail.lower() in ("s", "min", "h", "d"):
        hint = 'numbers take no unit, so write a time as seconds("01:30:00")'
    elif tail:
        hint = "numbers are plain decimals, such as 16, 0.5 or 1e3"
    elif match.lastgroup == "digits" and number[0] == "0" and len(number) > 1:
        hint = "drop the leading zero"
    else:
        return
    raise ExpressionError(f"bad number {excerpt(number + tail)}", match.start(), hint)


def _unquote(text: str, start: int) -> bytes:
    """Join neighbouring quoted parts, as C does, and read their escapes."""
    data = b"".join(_ESCAPE.sub(_unescape, encode(part[2])) for part in _QUOTED_PART.finditer(text))
    if b"\0" in data:
        raise ExpressionError("a string holds a NUL character", start)
    return data


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, character = match.groups()
    return bytes([int(octal, 8)]) if octal else _ESCAPED.get(character, character)
