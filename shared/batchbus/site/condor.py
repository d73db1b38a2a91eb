"""Reads an HTCondor config for its APPEND_REQUIREMENTS."""

import re
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from batchbus import limits
from batchbus.classad import Value, truth
from batchbus.feasibility.matchmaking import NODE_NAMES, REQUEST_NAMES, USER_NAMES
from batchbus.model.resources import Resource
from batchbus.refusal import Code, Refused, quoted
from batchbus.site.rules import checked_expression

_NAME = r"[A-Za-z_][\w.]*"
_MOST_DEPTH = 50
_MOST_REFERENCES = 100_000
_WORKAROUNDS = ("NEGOTIATOR_MATCHLIST_CACHING", "CLAIM_PARTITIONABLE_LEFTOVERS", "CONSUMPTION_POLICY")
# Stands for $(DOLLAR) until all else is expanded.
_DOLLAR = "\0"


class StartRequirements(Struct):
    text: str
    notes: list[str]


def _bad(cause: str, fix: str = "") -> Refused:
    return Refused(Code.BAD_SITE, cause, fix)


class Config:
    """Names ignore case, the last assignment wins, and a reference is text that is filled in when it is read."""

    def __init__(self, source: str) -> None:
        limits.check("the HTCondor config", len(source), limits.SITE_BYTES, "characters")
        self.macros: dict[str, str] = {}
        self.used: set[str] = set()
        self._lines: dict[str, int] = {}
        self._references = 0
        # For each open `if`: whether its present branch counts, and whether any has.
        self._branches: list[tuple[bool, bool]] = []
        lines = enumerate(re.split(r"\r\n|\r|\n", source.removeprefix("\ufeff").replace(_DOLLAR, "")), 1)
        for number, line in lines:
            try:
                if line.strip() and not line.lstrip().startswith("#"):
                    self._statement(_continued(line, lines), lines, number)
            except Refused as refused:
                raise _bad(f"line {number}: {refused.cause}", refused.fix) from None
        if self._branches:
            raise _bad("an if has no endif")

    def value(self, name: str) -> str | None:
        """None if it is unset or empty."""
        try:
            return self._expand(f"$({name})", ()).replace(_DOLLAR, "$") or None
        except Refused as refused:
            raise _bad(f"line {self._lines[name.upper()]}: {refused.cause}", refused.fix) from None

    def _statement(self, text: str, lines: Iterator[tuple[int, str]], number: int) -> None:
        if match := re.fullmatch(r"(if|elif|else|endif)\b(?!\s*=)\s*(.*)", text, re.IGNORECASE):
            self._branch(match[1].lower(), match[2])
            return
        if match := re.fullmatch(rf"({_NAME})\s*@=\s*(\w+)", text):
            name, value = match[1], "\n".join(_until(f"@{match[2]}", lines))
        elif match := re.fullmatch(r"(use\s+\w+)\s*:\s*(.*)", text, re.IGNORECASE):
            name, value = match[1], match[2]
        elif re.match(r"include\b[^=]*:", text, re.IGNORECASE):
            raise _bad("include is not supported", "put the other file's lines here")
        elif match := re.fullmatch(rf"({_NAME})\s*[=:]\s*(.*)", text):
            name, value = match[1], match[2]
        else:
            fix = "to add to a macro, write A = $(A) more" if "+=" in text else "start a comment with #"
            raise _bad(f"{quoted(text)} is not NAME = VALUE", fix)
        if all(counts for counts, _ in self._branches):
            name = name.upper()

            def earlier(kind: str, body: str) -> str | None:
                other, _, default = body.partition(":")
                return self.macros.get(name) or default if not kind and other.upper() == name else None

            self.macros[name], self._lines[name] = _substitute(value, earlier), number

    def _branch(self, word: str, condition: str) -> None:
        if word != "if" and not self._branches:
            raise _bad(f"{word} has no if")
        taken = False if word == "if" else self._branches.pop()[1]
        if word != "endif":
            counts = not taken and (word == "else" or self._holds(self._expand(condition, ())))
            self._branches.append((counts, taken or counts))

    def _holds(self, condition: str) -> bool:
        if match := re.fullmatch(r"(!?)\s*defined\s+(\S*)\s*", condition, re.IGNORECASE):
            self.used.add(match[2].upper())
            return bool(self.macros.get(match[2].upper())) != bool(match[1])
        words = {"": "false", "yes": "true", "no": "false"}
        result = truth(_constant(words.get(condition.strip().lower(), condition)))
        if not isinstance(result, bool):
            raise _bad(f"{quoted(condition)} is neither true nor false")
        return result

    def _expand(self, text: str, within: tuple[str, ...]) -> str:
        def fill(kind: str, body: str) -> str | None:
            self._references += 1
            limits.check("the expansion", self._references, _MOST_REFERENCES, "references")
            limits.check("the expansion", len(within), _MOST_DEPTH, "levels")
            if kind not in ("", "INT"):
                raise _bad(f"${kind}() is not supported", "write its value here")
            name, _, default = self._expand(body, (*within, "")).partition(":")
            if not re.fullmatch(_NAME, name):
                return None
            if (name := name.upper()) in within:
                raise _bad(f"{name} refers to itself, through {within[-1] or name}")
            self.used.add(name)
            value = _DOLLAR if name == "DOLLAR" else self._expand(self.macros.get(name, ""), (*within, name)) or default
            if kind and not isinstance(number := _constant(f"int({value})"), int):
                raise _bad(f"{quoted(value)} is not a number")
            return str(number) if kind else value

        return _substitute(text, fill)


def _constant(text: str) -> Value:
    return checked_expression(quoted(text), text, set(), "value", Code.BAD_SITE).evaluate({})


def _continued(line: str, lines: Iterator[tuple[int, str]]) -> str:
    parts = [line.strip()]
    while parts[-1].endswith("\\"):
        parts[-1] = parts[-1][:-1]
        following = next(lines, (0, ""))[1].strip()
        # A comment that itself ends in a backslash is skipped.
        parts.append("\\" * following.endswith("\\") if following.startswith("#") else following)
    return "".join(parts)


def _until(tag: str, lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    for _, line in lines:
        if line.strip() == tag:
            return
        yield line.strip()
    raise _bad(f"{tag} never comes")


def _substitute(text: str, fill: Callable[[str, str], str | None]) -> str:
    """Replaces each outermost $(...) or $KIND(...) for which `fill` gives text."""
    parts, done, size = [], 0, 0
    opened: list[re.Match[str]] = []
    for token in re.finditer(r"(?<!\$)\$([A-Z_]*)\(|[()]", text):
        if token[0] != ")":
            opened += [token] * (token[1] is not None or bool(opened))
        elif len(opened) > 1:
            opened.pop()
        elif opened and (value := fill((start := opened.pop())[1], text[start.end() : token.start()])) is not None:
            parts += [text[done : start.start()], value]
            done, size = token.end(), size + len(value)
            limits.check("a macro's value", size, limits.SITE_BYTES, "characters")
    return "".join([*parts, text[done:]])


def start_requirements(source: str, resources: Mapping[str, Resource]) -> StartRequirements:
    config = Config(source)
    text = config.value("APPEND_REQ_VANILLA") or config.value("APPEND_REQUIREMENTS")
    if text is None:
        raise _bad("it sets no APPEND_REQUIREMENTS, which is all that batchbus reads from it")
    # In a config, a backslash is itself unless a quote follows it.
    text = re.sub(r'\\(?!")', r"\\\\", text)
    expression = checked_expression("APPEND_REQUIREMENTS", text, None, "", Code.BAD_SITE)
    notes = []
    for name in (name for name in config.macros if name not in config.used):
        why = ": it is not needed, as usage is read afresh at every start" * (name in _WORKAROUNDS)
        notes.append(f"condor_config: {name} is ignored{why}")
    known = NODE_NAMES | REQUEST_NAMES | USER_NAMES | {n for n, item in resources.items() if item.scope == "chunk"}
    notes += [f"condor_config: {name} is always undefined here" for name in sorted(expression.names - known)]
    if "submitteruserresourcesinuse" in expression.names:
        notes.append(
            "condor_config: SubmitterUserResourcesInUse counts cores, not jobs, and before the new job is added, "
            "so a job of several cores can take a user past the limit; a [[quotas]] entry cannot be passed"
        )
    return StartRequirements(text, notes)
