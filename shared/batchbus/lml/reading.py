"""Reads XML that others wrote: within limits, and with no entity or reference resolved."""

import re
import sys
from collections.abc import Callable
from typing import TypeVar
from xml.sax import ContentHandler, SAXParseException
from xml.sax.xmlreader import AttributesImpl

from defusedxml import DefusedXmlException
from defusedxml.expatreader import create_parser

from batchbus.limits import MIB
from batchbus.refusal import Code, Refused, printable, quoted

DEEPEST = 32
LONGEST_TAG = 8 * MIB
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos);)(?:#([0-9]{1,7});|#x([0-9a-fA-F]{1,6});)?")
_VALUE_WITH_BRACKET = re.compile(r'(?:value|name)="[^"<]*<[^"]*"')
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Reader(ContentHandler):
    """Hears of each element with its path below the root. Prefixes are dropped, so any namespace will do."""

    def __init__(self) -> None:
        super().__init__()
        self._path: list[str] = []

    def element(self, path: list[str], attributes: AttributesImpl) -> None:
        raise NotImplementedError

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        path = self._path
        path.append(name.rpartition(":")[2])
        if len(path) > DEEPEST:
            raise Refused(Code.TOO_LARGE, f"its elements are nested too deeply, and the limit is {DEEPEST}")
        if len(path) > 1:
            self.element(path[1:], attrs)
        elif path[0] not in ("lgui", "layout"):
            raise Refused(Code.BAD_VALUE, f"it is not LML: its root is {quoted(name)}, and not lml:lgui")

    def endElement(self, name: str) -> None:
        self._path.pop()


R = TypeVar("R", bound=Reader)


def read(path: str, most_bytes: int, reader: Callable[[], R]) -> R:
    """The path - is standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise Refused(Code.TOO_LARGE, f"it is too large, and the limit is {most_bytes:,} bytes")
        # A stray byte in one job's name must not lose its whole cluster.
        text = data.decode("utf-8-sig", "backslashreplace").lstrip()
        try:
            return _parse(text, reader())
        except SAXParseException:
            return _parse(_repaired(text), reader())
    except SAXParseException as error:
        cause = f"line {error.getLineNumber()} is not XML: {error.getMessage()}"
        raise Refused(Code.BAD_VALUE, f"{path}: {cause}", "give LML in UTF-8") from None
    except DefusedXmlException:
        raise Refused(
            Code.BAD_VALUE, f"{path}: it has a DOCTYPE, and entities are never resolved", "remove it"
        ) from None
    except Refused as refused:
        raise Refused(refused.code, f"{path}: {refused.cause}", refused.fix) from None
    except OSError as error:
        raise Refused(Code.BAD_VALUE, f"{path}: {error.strerror}") from None


def _parse(text: str, reader: R) -> R:
    # The parser's time grows with the square of a tag's length.
    if any(text.find("<", start, start + LONGEST_TAG) < 0 for start in range(0, len(text) - LONGEST_TAG, MIB)):
        raise Refused(Code.TOO_LARGE, f"an element is too long, and the limit is {LONGEST_TAG:,} characters")
    parser = create_parser(forbid_dtd=True)
    parser.setContentHandler(reader)
    parser.feed(text)
    parser.close()
    return reader


def _repaired(text: str) -> str:
    """LLview's adapter writes users' text as it is, but for double quotes."""
    text = _NOT_XML.sub(lambda match: printable(match[0]), _BARE_AMPERSAND.sub(_ampersand, text))
    return _VALUE_WITH_BRACKET.sub(lambda match: match[0].replace("<", "&lt;"), text)


def _ampersand(match: re.Match[str]) -> str:
    code = int(match[1]) if match[1] else int(match[2] or "0", 16)
    return match[0] if code <= sys.maxunicode and not _NOT_XML.match(chr(code)) else "&amp;" + match[0][1:]
