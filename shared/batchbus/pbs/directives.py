"""Reads the #PBS lines of a job script, however the script was saved."""

from __future__ import annotations

import re

from batchbus import limits
from batchbus.pbs.job_option_table import EXACT_FIELDS
from batchbus.pbs.options import KEEP_QUOTES, parse_options, set_field
from batchbus.refusal import Code, Refused, quoted
from batchbus.units import unquote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from batchbus.pbs.options import Fields

DEFAULT_PREFIX = "#PBS"
_MOST_NOTES = 10


class Directives:
    """What a script's directives set, the line that set each field or resource, and notes for the user."""

    def __init__(self) -> None:
        self.fields: Fields = {}
        self.lines: dict[str, int] = {}
        self.notes: list[str] = []

    def note(self, line: int, text: str) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes.append(f"line {line}: {text}")


def clean_script(script: bytes) -> bytes:
    """The script as a shell needs it: no byte order mark, and Unix line ends."""
    limits.check("the script", len(script), limits.SCRIPT_BYTES, fix="keep its data in a file of its own")
    if script.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Refused(Code.BAD_SCRIPT, "the script is saved as UTF-16", "save it as UTF-8")
    if b"\0" in script[:128].partition(b"\n")[0]:
        raise Refused(Code.BAD_SCRIPT, "the script is a binary file", "to run a program, use qsub -- PROGRAM")
    script = script.removeprefix(b"\xef\xbb\xbf")
    if b"\0" in script:
        return script  # An archive is appended to it, and must keep its bytes.
    return script.replace(b"\r\n", b"\n") if b"\n" in script else script.replace(b"\r", b"\n")


def read_directives(script: bytes, prefix: str = DEFAULT_PREFIX) -> Directives:
    """Reads a clean script's directives. As in PBS, the first command ends them."""
    found = Directives()
    if not prefix or prefix.lower().encode() not in script.lower():
        return found
    directive = re.compile(rf"\s*{re.escape(prefix)}(?=\s|-|$)")
    lines = enumerate(script.decode(errors="replace").split("\n"), 1)
    first_command = size = 0
    for number, line in lines:
        bare = line.strip()
        if not (match := directive.match(line)):
            if bare and bare[0] not in "#:":
                first_command = first_command or number
            elif not first_command and bare.lower().startswith(f"{prefix.lower()} -"):
                found.note(number, f"this is a comment, as a directive starts with exactly {prefix}")
        elif first_command:
            found.note(number, f"directive ignored, as it is below the first command (line {first_command})")
        else:
            try:
                text = "".join(_continued(line[match.end() :], lines, directive))
                size += len(text) + len(prefix)
                limits.check("the list of directives", size, limits.DIRECTIVE_BYTES)
                _add(found, text, number)
            except Refused as refused:
                raise Refused(Code.BAD_SCRIPT, refused.cause, refused.fix, line=number) from None
    return found


def _continued(text: str, lines: Iterator[tuple[int, str]], directive: re.Pattern[str]) -> Iterator[str]:
    while text.rstrip().endswith("\\"):
        yield text.rstrip()[:-1]
        text = next(lines, (0, ""))[1]
        if match := directive.match(text):
            text = text[match.end() :]
    yield text


def _add(found: Directives, text: str, line: int) -> None:
    fields, operands, command = parse_options(_words(text))
    if operands or command is not None:
        word = operands[0] if operands else "--"
        dash = word.startswith(("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}"))
        fix = (
            "its dash is a typographic one: retype it as -"
            if dash
            else "quote a value with a space in it, or put # before a comment"
        )
        raise Refused(Code.BAD_SCRIPT, f"{quoted(word)} is not an option", fix)
    # A path or a variable that was read with a stand-in for its bytes would be another one.
    for field in EXACT_FIELDS:
        if "\N{REPLACEMENT CHARACTER}" in str(fields.get(field, "")):
            raise Refused(Code.BAD_SCRIPT, f"{quoted(text.strip())} is not UTF-8", "save the script as UTF-8")
    if "directive_prefix" in fields:
        raise Refused(Code.BAD_SCRIPT, "-C cannot be a directive", "give it on the command line")
    for name, value in fields.pop("resources", {}).items():
        if name in found.fields.get("resources", ()):
            found.note(line, f"{name[:40]} ignored, as line {found.lines[name]} sets it and the first one counts")
        else:
            set_field(found.fields, "resources", {name: value})
            found.lines[name] = line
    for field, value in fields.items():
        set_field(found.fields, field, value)
        found.lines[field] = line


def _words(text: str) -> list[str]:
    words: list[list[str]] = []
    if not text.isascii():
        # A no-break or ideographic space parts words only where a word must end. Inside a name, it is the name's.
        text = re.sub(
            r"""("[^"]*"|'[^']*')|(?:^|(?<=[ \t,])|(?<=\s-[A-Za-z])|(?<=^-[A-Za-z]))\s+|\s+(?=[-# \t]|$)""",
            _blank,
            text,
        )
    for match in re.finditer(r"""(#.*)|((?:\\.|"[^"]*"|'[^']*'|[^\s"'])+)|(\S)""", text, re.ASCII):
        comment, word, stray = match.groups()
        if comment:
            break
        if stray:
            raise Refused(Code.BAD_SCRIPT, "a quote is never closed")
        # People put a space after the comma of a list, or around an equals sign.
        if words and word[0] != "-" and (words[-1][-1][-1] in ",=" or word[0] in ",="):
            words[-1].append(word)
        else:
            words.append([word])
    joined = ["".join(parts) for parts in words]
    return [_unquoted(word, before) for before, word in zip(["", *joined], joined, strict=False)]


def _blank(match: re.Match[str]) -> str:
    return match[1] or " "


def _unquoted(word: str, before: str) -> str:
    if before not in KEEP_QUOTES and word[:2] not in KEEP_QUOTES:
        return unquote(word)
    return word[1:-1] if word[0] in "\"'" and word[-1] == word[0] else word
