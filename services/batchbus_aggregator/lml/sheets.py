"""LML's objects as tables of values. Markup is four fifths of a document, so it is added last, after the transport."""

import binascii
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from html import unescape
from typing import NamedTuple

from batchbus.refusal import printable

# The older of LLview's readers drops a key that has "!--" in it, and a final "=".
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "!--": "!&#45;-", "=": "&#61;"}
_SPECIAL = re.compile(r'[&<>"]|!--|=$')
SYSTEM_TIME = "%m/%d/%y-%H:%M:%S"
MISSING = "?"
# Ids from here up are for other clusters' jobs. SQL's integers end at 9.2e18.
FOREIGN_JOBS = 8 * 10**18


def escaped(text: str) -> str:
    """Fit for an attribute. It has no tab or newline, so those can part values."""
    return text if text.isalnum() else _SPECIAL.sub(lambda match: _ESCAPES[match[0]], printable(text))


def plain(value: str) -> str:
    return unescape(value)


class Sheet(NamedTuple):
    """Objects of one type that have the same keys. For each, `values` has its id, its name and its data, escaped."""

    type: str
    keys: list[str]
    values: list[str]

    @property
    def width(self) -> int:
        return len(self.keys) + 2

    @property
    def ids(self) -> list[str]:
        return self.values[:: self.width]

    @property
    def names(self) -> list[str]:
        return self.values[1 :: self.width]

    def column(self, key: str) -> list[str]:
        if key not in self.keys:
            return [MISSING] * (len(self.values) // self.width)
        return self.values[self.keys.index(key) + 2 :: self.width]


class Rows(defaultdict[str, list[str]]):
    """Sheets in the making: under a type and its keys, a row for each object, all parted by tabs."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, kind: str, oid: str, name: str, data: Mapping[str, object]) -> None:
        # LLview loses an object's attribute that has a space in it.
        row = [oid, escaped(name).replace(" ", "_"), *map(escaped, map(str, data.values()))]
        self["\t".join([kind, *map(escaped, data)])].append("\t".join(row))

    def text(self) -> str:
        return "\n".join(part for head, rows in self.items() if rows for part in (head, "\t".join(rows)))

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
    lines = (line.split("\t") for line in text.split("\n") if line)
    return [Sheet(head[0], head[1:], next(lines)) for head in lines]
