"""LML's objects as tables of values. Markup is four fifths of a document, so it is added last, after the transport."""

import binascii
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from batchbus.refusal import printable

# The older of LLview's readers drops a key that has "!--" in it, a final "=" and a first space.
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "!--": "!&#45;-", "=": "&#61;"}
_ESCAPES |= {space: f"&#{ord(space)};" for space in map(chr, range(32, 0x3001)) if space.isspace()}
_SPECIAL = re.compile(r'[&<>"]|!--|=$|^ |[^\S ]')
_PLAIN = {escape: text for text, escape in _ESCAPES.items()}
_ESCAPED = re.compile("|".join(_PLAIN))
_is_word = re.compile(r"[\w.-]*", re.ASCII).fullmatch
SYSTEM_TIME = "%m/%d/%y-%H:%M:%S"
MISSING = "?"
# Ids from here up are for other clusters' jobs. SQL's integers end at 9.2e18.
FOREIGN_JOBS = 8 * 10**18


def escaped(text: str) -> str:
    """Fit for an attribute. It has no tab or newline, so those can part values."""
    return text if _is_word(text) else _SPECIAL.sub(lambda match: _ESCAPES[match[0]], printable(text))


def plain(value: str) -> str:
    return _ESCAPED.sub(lambda match: _PLAIN[match[0]], value) if "&" in value else value


@dataclass
class Sheet:
    """Objects of one type that have the same keys. A row is an id, a name and data, escaped and parted by tabs."""

    type: str
    keys: list[str]
    rows: list[str]

    @property
    def ids(self) -> list[str]:
        return self._at(0)

    @property
    def names(self) -> list[str]:
        return self._at(1)

    def column(self, key: str) -> list[str]:
        return self._at(self.keys.index(key) + 2) if key in self.keys else [MISSING] * len(self.rows)

    def _at(self, place: int) -> list[str]:
        return self._values[place :: len(self.keys) + 2]

    @cached_property
    def _values(self) -> list[str]:
        return "\t".join(self.rows).split("\t") if self.rows else []


class Rows(defaultdict[str, list[str]]):
    """Sheets in the making: the rows, under their type and keys parted by tabs."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, kind: str, oid: str, name: str, data: Mapping[str, object]) -> None:
        # An empty value upsets PTP's reader, and LLview's loses an object's attribute that has a space in it.
        data = {key: value for key, value in data.items() if key and value != ""}
        row = [oid, escaped(name.replace(" ", "_")), *map(escaped, map(str, data.values()))]
        self["\t".join([kind, *map(escaped, data)])].append("\t".join(row))

    def text(self) -> str:
        return "\n".join(line for head, rows in self.items() if rows for line in (head, *rows, ""))

    def sheets(self) -> list[Sheet]:
        return _sheets(self.text())


def pack(text: str) -> str:
    return binascii.b2a_base64(zlib.compress(text.encode(), 1), newline=False).decode()


def unpack(packed: str) -> list[Sheet]:
    return _sheets(zlib.decompress(binascii.a2b_base64(packed)).decode())


def of_type(sheets: Iterable[Sheet], *kinds: str) -> list[Sheet]:
    return [sheet for sheet in sheets if sheet.type in kinds]


def column(sheets: Iterable[Sheet], key: str) -> list[str]:
    return [value for sheet in sheets for value in sheet.column(key)]


def _sheets(text: str) -> list[Sheet]:
    sheets = []
    lines, start = text.split("\n"), 0
    while start < len(lines) - 1:
        end = lines.index("", start)
        kind, *keys = lines[start].split("\t")
        sheets.append(Sheet(kind, keys, lines[start + 1 : end]))
        start = end + 1
    return sheets
