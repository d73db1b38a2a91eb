"""The site's rules, compiled once and run on each draft."""

import math
import re
from collections.abc import Iterator, Set
from typing import Any

import msgspec
from msgspec import Struct

from batchbus.classad import ERROR, FUNCTION_NAMES, UNDEFINED, Expression, ExpressionError, truth
from batchbus.feasibility.matchmaking import compiled
from batchbus.model.catalog import Catalog, Queue, Rule, Trigger
from batchbus.model.resources import TYPES, Resource, find
from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus.site.request_builder import RequestBuilder, fill_chunks
from batchbus.site.select_parser import Piece, parse_place, parse_select
from batchbus.units import Value

Ad = dict[str, Any]


class Facts(Struct, frozen=True):
    """What rules can know of a job besides its queue and resources."""

    event: Trigger
    owner: str
    requester: str
    submit_host: str = ""
    name: str = ""
    project: str = ""
    account: str = ""
    priority: int = 0
    array_size: int = 0
    interactive: bool = False
    env: bytes = b"{}"


FACT_NAMES = frozenset((*Facts.__struct_fields__, "queue", "chunks", "count", "asked", "jobs"))


def checked_expression(part: str, text: str, known: Set[str] | None, kind: str, code: Code) -> Expression:
    """Refuses bad syntax, unknown functions, and names that are not `known`."""
    try:
        expression = compiled(text)
    except ExpressionError as error:
        raise Refused(code, f"{part}: {error}") from None
    if known is not None and (name := min(expression.names - known, default=None)):
        fix = did_you_mean(name, known) or f"""to mean the text, quote it: '"{name}"'"""
        raise Refused(code, f"{part}: there is no {kind} {quoted(name)}", fix)
    if name := min(expression.unknown_functions, default=None):
        raise Refused(code, f"{part}: there is no function {name}", did_you_mean(name, FUNCTION_NAMES))
    return expression


class CompiledRule:
    """Raises a refusal for the site file if the rule names anything that does not exist."""

    def __init__(self, rule: Rule, catalog: Catalog) -> None:
        self.rule = rule
        self.names: set[str] = set()
        self._resources = catalog.resources
        self._when = self._compile("when", rule.when)
        self._route = self._compile("route", rule.route) if rule.route else None
        # Text and {expression} take turns.
        parts = re.split(r"\{([^{}]+)\}", rule.refuse)
        self._message = [self._compile("refuse", part) if n % 2 else part for n, part in enumerate(parts)]
        self._set = self._settings("set", rule.set, "job")
        self._set_chunk = self._settings("set_chunk", rule.set_chunk, "chunk")
        self._default_chunk = self._settings("default_chunk", rule.default_chunk, "chunk")
        self._place = parse_place(rule.place, catalog.resources) if rule.place else {}

    def run(self, draft: RequestBuilder, queue: Queue, facts: Facts) -> tuple[bool, str]:
        """Whether it fired, and the queue that it sends the job to, if any."""
        triggered = facts.event in self.rule.on
        # An alter or a move starts again from what was asked, and must not shed what was set at submit.
        sets = self._set or self._set_chunk or self._default_chunk or self._place
        if not triggered and not (sets and "submit" in self.rule.on):
            return False, ""
        ad = self._job_ad(draft, queue, facts)
        if (fires := truth(self._when.evaluate(ad))) is ERROR:
            raise self._fault("when", "error")
        if fires is not True:
            return False, ""
        if triggered and self.rule.refuse:
            message = "".join(part if isinstance(part, str) else self._show(part, ad) for part in self._message)
            raise Refused(Code.RULE, f'{message[:1000]} (site rule "{self.rule.name}")')
        self._apply(draft, queue, ad)
        target = self._route.evaluate(ad) if self._route and triggered else UNDEFINED
        if not isinstance(target, str) and target is not UNDEFINED:
            raise self._fault("route", target)
        return True, target if isinstance(target, str) else ""

    def _apply(self, draft: RequestBuilder, queue: Queue, ad: Ad) -> None:
        for resource, value in list(self._values(self._set, ad)):
            if resource.name == "select":
                draft.pieces, draft.select = parse_select(str(value), self._resources), ""
                draft.extend_place({"arrangement": "free"} if draft.place.arrangement == "pack" else {})
                fill_chunks(draft, queue)
            else:
                draft.resources[resource.name] = value
        for piece in draft.pieces if self._set_chunk or self._default_chunk else ():
            missing = [setting for setting in self._default_chunk if setting[0].name not in piece.values]
            for resource, value in list(self._values(missing + self._set_chunk, ad | self._chunk_ad(piece))):
                piece.values[resource.name] = value
                draft.select = ""
        draft.extend_place(self._place)

    def _values(self, settings: list[tuple[Resource, Expression]], ad: Ad) -> Iterator[tuple[Resource, Value]]:
        """An undefined value sets nothing."""
        for resource, expression in settings:
            value: Any = expression.evaluate(ad)
            if value is UNDEFINED:
                continue
            if isinstance(value, float) and math.isfinite(value) and TYPES[resource.type].whole:
                value = math.ceil(value)
            if not isinstance(value, str | int | float | list):
                raise self._fault(resource.name, "error")
            try:
                unit = "b" if resource.type == "size" and isinstance(value, int) else ""
                yield (
                    resource,
                    resource.parse((",".join(map(str, value)) if isinstance(value, list) else f"{value}") + unit),
                )
            except Refused:
                raise self._fault(resource.name, value) from None

    def _job_ad(self, draft: RequestBuilder, queue: Queue, facts: Facts) -> Ad:
        ad: Ad = msgspec.structs.asdict(facts) | {"queue": queue.name, "asked": sorted(draft.named)}
        ad["env"] = {name.lower(): value for name, value in msgspec.json.decode(facts.env).items()}
        for name in self.names:
            # A selector is the job's own where every chunk that has it agrees.
            given = [piece.values[name] for piece in draft.pieces if name in piece.values]
            if given and given.count(given[0]) == len(given):
                ad[name] = given[0]
        if "chunks" in self.names:
            ad["chunks"] = [self._chunk_ad(piece) for piece in draft.pieces]
        return ad | draft.request(queue.name, {}, self._resources).totals

    def _chunk_ad(self, piece: Piece) -> Ad:
        """What a chunk lacks is undefined in it, and must not show the job's total through."""
        own = (name for name in self.names if name in self._resources and self._resources[name].scope == "chunk")
        return dict.fromkeys(own, UNDEFINED) | piece.values | {"count": piece.count}

    def _show(self, expression: Expression, ad: Ad) -> str:
        value: Any = expression.evaluate(ad)
        if value is UNDEFINED or value is ERROR:
            return "none" if value is UNDEFINED else "error"
        resource = self._resources.get(expression.text.strip().lower())
        return resource.format(value) if resource else str(value)

    def _fault(self, part: str, value: object) -> Refused:
        shown = "an error" if value == "error" or value is ERROR else f"the unusable value {quoted(value)}"
        return Refused(Code.RULE, f'site rule "{self.rule.name}" gives {shown} for {part}', "a manager must mend it")

    def _compile(self, part: str, text: str) -> Expression:
        known = FACT_NAMES - {"jobs"} | self._resources.keys()
        expression = checked_expression(part, text, known, "resource or fact", Code.BAD_SITE)
        self.names |= expression.names
        return expression

    def _settings(self, part: str, texts: dict[str, str], scope: str) -> list[tuple[Resource, Expression]]:
        settings = [
            (find(self._resources, name), self._compile(f"{part}.{name}", text)) for name, text in texts.items()
        ]
        for resource, _ in settings:
            if resource.scope != scope or resource.name in ("place", "nodes", "nodect"):
                other = {"place": "place", "nodes": "set.select", "nodect": "set.select"}.get(resource.name)
                fix = f"use {other or ('set_chunk' if scope == 'job' else 'set')}"
                raise Refused(Code.BAD_SITE, f"{part} cannot set {resource.name}", fix)
        return settings
