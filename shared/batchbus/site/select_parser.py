"""The grammars of select, place and Torque's nodes."""

import re
from collections.abc import Mapping

from msgspec import Struct

from batchbus import limits
from batchbus.model.request import Place
from batchbus.model.resources import Resource, find
from batchbus.refusal import Code, Refused, did_you_mean, quoted
from batchbus.units import Value, parse_integer, split_unquoted, unquote

Resources = Mapping[str, Resource]
_PLACE_WORDS = dict.fromkeys(("free", "pack", "scatter", "vscatter"), "arrangement") | dict.fromkeys(
    ("shared", "excl", "exclhost"), "sharing"
)
_TORQUE_COUNTS = ("ppn", "ncpus", "cpp", "gpus")
# A job has its GPUs to itself whichever of these it names.
_GPU_MODES = ("default", "exclusive", "exclusive_process", "exclusive_thread", "shared", "reseterr")


class Piece(Struct):
    """A chunk while it is being admitted."""

    count: int
    values: dict[str, Value] = {}
    avoids: dict[str, list[str]] = {}

    def put(self, resource: Resource, text: str) -> None:
        name = resource.name
        if not text:
            raise Refused(Code.BAD_VALUE, f"{name} has no value in a chunk", f"write {name}=VALUE")
        if text.startswith("^") and resource.type in ("string", "string_array"):
            self.avoids.setdefault(name, []).extend(str(resource.parse(part)) for part in text[1:].split(","))
        elif name in self.values:
            raise Refused(Code.REPEATED, f"{name} is given twice in one chunk", "keep one, or start a new chunk with +")
        else:
            self.values[name] = resource.parse(text)


def parse_select(text: str, resources: Resources) -> list[Piece]:
    parts = split_unquoted(unquote(text) if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text, "+")
    limits.check("select", len(parts), limits.CHUNK_KINDS, "kinds of chunk", "give equal chunks once, with a count")
    return _checked([_chunk(part, text, resources) for part in parts], "select", text)


def _chunk(part: str, select: str, resources: Resources) -> Piece:
    items = split_unquoted(part, ":")
    piece = Piece(parse_integer(items.pop(0)) if items[0].isdecimal() else 1)
    for item in items:
        name, equals, value = (text.strip() for text in item.partition("="))
        if not equals or not name:
            what = f"{quoted(item)} is not NAME=VALUE" if item else "it has an empty part"
            raise Refused(Code.BAD_VALUE, f"select={select[:80]}: {what}", "write it like select=2:ncpus=4:mem=8gb")
        if name.lower() == "ppn" and "ppn" not in resources:
            raise Refused(Code.UNKNOWN_RESOURCE, "ppn belongs to nodes=, not select=", f"write ncpus={value[:20]}")
        resource = find(resources, name)
        if resource.scope != "chunk":
            fix = f"put a comma before {resource.name}, not a colon"
            raise Refused(Code.NOT_IN_CHUNK, f"{resource.name} is for the whole job, and cannot be in a chunk", fix)
        if re.search(r"\s", re.sub(r""""[^"]*"|'[^']*'""", "", value)) and resource.type != "size":
            raise Refused(Code.BAD_VALUE, f"{resource.name}: {quoted(value)} holds a space", "put it in quotes")
        piece.put(resource, unquote(value))
    return piece


def _checked(pieces: list[Piece], name: str, text: str) -> list[Piece]:
    total = sum(piece.count for piece in pieces)
    if total == 0:
        raise Refused(Code.BAD_VALUE, f"{name}={text[:80]} asks for nothing", "use a count of 1 or more")
    limits.check(name, total, limits.CHUNKS, "chunks")
    return [piece for piece in pieces if piece.count]


def format_select(pieces: list[Piece], resources: Resources) -> str:
    def item(name: str, text: str) -> str:
        return f'{name}="{text}"' if re.search(r"[\s,:+']", text) else f"{name}={text}"

    def chunk(piece: Piece) -> str:
        items = [item(name, resources[name].format(value)) for name, value in piece.values.items()]
        items += [item(name, f"^{value}") for name, avoided in piece.avoids.items() for value in avoided]
        return ":".join([str(piece.count), *items])

    return "+".join(map(chunk, pieces))


def parse_place(text: str, resources: Resources) -> dict[str, str]:
    """The fields of a Place that the text names."""
    fields: dict[str, str] = {}
    for word in text.lower().replace(" ", "").split(":"):
        field, value = ("group", word[6:]) if word.startswith("group=") else (_PLACE_WORDS.get(word), word)
        if field is None:
            fix = did_you_mean(word, _PLACE_WORDS) or f"use {', '.join(_PLACE_WORDS)} or group=RESOURCE"
            raise Refused(Code.BAD_VALUE, f"place: {quoted(word)} is not a way to place a job", fix)
        if field in fields:
            raise Refused(Code.BAD_VALUE, f"place has both {fields[field]} and {value[:40]}", "keep one")
        if field == "group":
            resource = find(resources, value)
            if resource.scope != "chunk" or resource.type not in ("string", "string_array"):
                raise Refused(Code.BAD_VALUE, f"place cannot group by {value}", "name a string resource of nodes")
        fields[field] = value
    return fields


def format_place(place: Place) -> str:
    """`free` is understood where anything else is said."""
    words = [place.arrangement, place.sharing, place.group and f"group={place.group}"]
    return ":".join(word for word in words if word and word != "free") or "free"


def parse_nodes(text: str, resources: Resources) -> tuple[list[Piece], dict[str, str]]:
    """Torque's nodes=2:ppn=4:gpus=1:property+host:ppn=2#excl, as chunks and a placement."""
    spec, _, suffix = text.partition("#")
    places = {"": {"arrangement": "scatter"}, "excl": {"arrangement": "scatter", "sharing": "excl"}, "shared": {}}
    if suffix.lower() not in places:
        raise Refused(Code.BAD_VALUE, f"nodes: {quoted('#' + suffix)} is neither #excl nor #shared")
    parts = spec.split("+")
    limits.check("nodes", len(parts), limits.CHUNK_KINDS, "parts", "give equal nodes once, with a count")
    return _checked([_node(part, resources) for part in parts], "nodes", text), places[suffix.lower()]


def _node(part: str, resources: Resources) -> Piece:
    first, *items = (item.strip() for item in part.split(":"))
    piece = Piece(parse_integer(first) if first.isdecimal() else 1)
    if "=" in first or first.lower() in resources or not first:
        items.insert(0, first)
    elif not first.isdecimal():
        if not re.fullmatch(r"\w[\w.-]*", first):
            raise Refused(Code.BAD_VALUE, f"nodes: {quoted(first)} is neither a count nor a host")
        piece.values["host"] = first
    counts: dict[str, int] = {}
    for item in items:
        name, equals, value = item.partition("=")
        name = name.lower()
        if not name:
            raise Refused(Code.BAD_VALUE, f"nodes={part[:80]} has an empty part", "write it like nodes=2:ppn=4")
        if equals and name in _TORQUE_COUNTS:
            if name in counts or not value.isdecimal() or (parse_integer(value) == 0 and name != "gpus"):
                raise Refused(Code.BAD_VALUE, f"nodes: {quoted(item)} is not allowed", f"give {name} once, from 1 up")
            counts[name] = int(value)
        elif equals or name not in _GPU_MODES or "gpus" not in counts:
            piece.put(_property(name, bool(equals), resources), value if equals else "true")
    piece.values = {"ncpus": counts.get("ppn", 1) * counts.get("ncpus", counts.get("cpp", 1)), **piece.values}
    piece.values |= {ours: counts[name] for name, ours in (("ppn", "mpiprocs"), ("gpus", "ngpus")) if name in counts}
    return piece


def _property(name: str, has_value: bool, resources: Resources) -> Resource:
    if has_value and name not in resources:
        fix = did_you_mean(name, [*_TORQUE_COUNTS, *resources]) or "use ppn, gpus, or one that the site file defines"
        raise Refused(Code.UNKNOWN_RESOURCE, f"there is no resource {quoted(name)}", fix)
    resource = find(resources, name)
    if resource.scope != "chunk":
        raise Refused(Code.NOT_IN_CHUNK, f"{name} is for the whole job", "put a comma before it, not a colon")
    if not has_value and resource.type != "boolean":
        raise Refused(Code.BAD_VALUE, f"nodes: {name} needs a value", f"write {name}=VALUE")
    return resource
