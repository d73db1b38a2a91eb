"""Turns the resources that a user asked for into chunks, with a queue's defaults filled in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.model.catalog import Catalog, Queue
from batchbus.model.request import LAYOUT, Chunk, Place, Request
from batchbus.model.resources import find
from batchbus.refusal import Code, Refused
from batchbus.site.select_parser import (
    Piece,
    Resources,
    format_place,
    format_select,
    parse_nodes,
    parse_place,
    parse_select,
)
from batchbus.units import Value, format_duration, parse_integer

_FORMS = ("select", "nodes", "procs")
_FOREIGN = {
    "ppn": "it follows a colon in nodes, like nodes=2:ppn=4",
    "gpus": "write ngpus, or nodes=1:gpus=2",
    "naccesspolicy": "for whole nodes, use qsub -n or place=excl",
}


class RequestBuilder(Struct):
    """A request that rules may still change. `select` is the user's own text, if there is one."""

    pieces: list[Piece]
    place: Place
    resources: dict[str, Value]
    named: set[str]  # The resources that the user gave, in chunks or beside them.
    select: str = ""

    def extend_place(self, fields: dict[str, Any]) -> None:
        self.place = replace(self.place, **fields)

    def request(self, queue: str, asked: dict[str, str], resources: Resources) -> Request:
        chunks = []
        for piece in self.pieces:
            chunk = Chunk(piece.count, avoids=piece.avoids)
            for name, value in sorted(piece.values.items()):
                if isinstance(value, int) and (resources[name].consumable or name in LAYOUT):
                    (chunk.layout if name in LAYOUT else chunk.needs)[name] = value
                else:
                    chunk.wants[name] = value
            chunks.append(chunk)
        pooled = {n: value for n, value in self.resources.items() if resources[n].consumable and isinstance(value, int)}
        texts = {"select": self.select or format_select(self.pieces, resources), "place": format_place(self.place)}
        return Request(
            queue,
            chunks,
            self.place,
            self.resources | texts,
            pooled,
            asked,
            bool(chunks[0].needs.get("mem")) and all("mem" in chunk.needs for chunk in chunks),
        )


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        refused.about = name
        raise


def build(asked: dict[str, str], queue: Queue, catalog: Catalog) -> RequestBuilder:
    resources = catalog.resources
    texts = {name: text for name, text in asked.items() if text or name == "select"}
    forms = {name: texts.pop(name) for name in _FORMS if name in texts and (name != "procs" or name not in resources)}
    place_text = texts.pop("place", "")
    _refuse_other_dialects(texts, resources)
    flat, job_wide = Piece(1), {}
    for name, text in texts.items():
        if (resource := find(resources, name)).scope == "chunk":
            with _about(name):
                flat.put(resource, text)
        else:
            job_wide[name] = resource.parse(text)
    _check_one_form(forms, flat, place_text, asked)
    draft = RequestBuilder([flat], Place("pack"), job_wide, {name for name, text in asked.items() if text})
    if not forms and not flat.values and not flat.avoids and "select" in queue.default:
        forms = {"select": str(queue.default["select"])}
    for name, value in queue.default.items():
        if resources[name].scope == "chunk" and "select" not in forms and (name != "ncpus" or not forms):
            flat.values.setdefault(name, value)
    for form, text in forms.items():
        with _about(form):
            _apply_form(draft, form, text, flat, resources)
    if place_text := place_text or ("" if "nodes" in forms else str(queue.default.get("place", ""))):
        with _about("place"):
            draft.place = Place()
            draft.extend_place(parse_place(place_text, resources))
    fill_chunks(draft, queue)
    _fill_job_wide(draft, queue, resources)
    return draft


def fill_chunks(draft: RequestBuilder, queue: Queue) -> None:
    for piece in draft.pieces:
        for name, value in ({"ncpus": 1} | queue.default_chunk).items():
            if name not in piece.avoids:
                piece.values.setdefault(name, value)
    # As in PBS, a job has at least one cpu: its script runs in its first chunk.
    if not any(piece.values["ncpus"] for piece in draft.pieces):
        first = draft.pieces[0]
        rest = [replace(first, count=first.count - 1)] * (first.count > 1)
        draft.pieces[:1] = [Piece(1, first.values | {"ncpus": 1}, first.avoids), *rest]


def _fill_job_wide(draft: RequestBuilder, queue: Queue, resources: Resources) -> None:
    shrinks = "min_walltime" in draft.resources
    # As in PBS, a queue's maximum stands in for a missing default, so that saying nothing does not lift it.
    ceilings = {name: most for name, most in queue.max.items() if not resources[name].consumable and name != "nodect"}
    for name, value in (ceilings | queue.default).items():
        if resources[name].scope == "job" and name not in (*_FORMS, "place") and not (shrinks and name == "walltime"):
            draft.resources.setdefault(name, value)


def _refuse_other_dialects(texts: dict[str, str], resources: Resources) -> None:
    for name in texts.keys() & _FOREIGN.keys() - resources.keys():
        raise Refused(Code.UNKNOWN_RESOURCE, f'there is no resource "{name}"', _FOREIGN[name]).concerning(name)
    width, per_node = texts.get("mppwidth", ""), texts.get("mppnppn", "1")
    if width.isdecimal() and per_node.isdecimal() and "mppwidth" not in resources:
        cpus = max(parse_integer(per_node), 1)
        fix = f"write select={-(-parse_integer(width) // cpus)}:ncpus={cpus}:mpiprocs={cpus}"
        raise Refused(Code.UNKNOWN_RESOURCE, 'there is no resource "mppwidth"', fix).concerning("mppwidth")


def _check_one_form(forms: dict[str, str], flat: Piece, place: str, asked: dict[str, str]) -> None:
    if len(forms) > 1:
        first, second, *_ = forms
        raise Refused(Code.NODES_CONFLICT, f"{first} and {second} cannot both be given", "keep one").concerning(second)
    if "nodes" in forms and place:
        cause, fix = "place cannot be given with nodes", "use select, like select=2:ncpus=4:mpiprocs=4"
        raise Refused(Code.NODES_CONFLICT, cause, fix).concerning("place")
    if "select" in forms and (name := next(iter(flat.values | flat.avoids), None)):
        others = [item for item in forms["select"].split(":") if not item.lower().startswith(f"{name}=")]
        example = (
            "" if "+" in forms["select"] else f": select={':'.join(others)[:200]}:{name}={asked.get(name, '')[:40]}"
        )
        fix = f"put it in the chunk, where it counts for each one{example}"
        raise Refused(Code.SELECT_CONFLICT, f"{name} is given outside select", fix).concerning(name)


def _apply_form(draft: RequestBuilder, form: str, text: str, flat: Piece, resources: Resources) -> None:
    draft.place = Place()
    if form == "select":
        draft.pieces, draft.select = parse_select(text, resources), text.replace('"', "").replace("'", "")
    elif form == "nodes":
        draft.pieces, place = parse_nodes(text, resources)
        draft.extend_place(place)
        draft.resources["nodes"] = text
    else:
        if (count := parse_integer(text)) < 1:
            raise Refused(Code.BAD_VALUE, f"procs={text} asks for nothing", "use 1 or more")
        limits.check("procs", count, limits.CHUNKS, "chunks")
        draft.pieces = [Piece(count, {"ncpus": 1})]
        if "pmem" in draft.resources and "mem" not in draft.named:
            flat.values.pop("mem", None)
            draft.pieces[0].values["mem"] = draft.resources["pmem"]
    draft.named.update(name for piece in draft.pieces for name in piece.values | piece.avoids)
    _spread(flat, draft.pieces, resources)


def _spread(flat: Piece, pieces: list[Piece], resources: Resources) -> None:
    """Beside nodes or procs, an amount is for the whole job, and is divided over its chunks."""
    count = sum(piece.count for piece in pieces)
    for name, value in flat.values.items():
        if resources[name].summed and isinstance(value, int):
            if value == sum(piece.count * _amount(piece, name) for piece in pieces):
                continue
            if any(name in piece.values and (name != "ncpus" or piece.values != {"ncpus": 1}) for piece in pieces):
                raise Refused(Code.BAD_VALUE, f"the job-wide {name} disagrees with the nodes' own", "leave one out")
            if value % count and resources[name].type != "size":
                raise Refused(Code.BAD_VALUE, f"{name}={value} does not divide over {count} nodes", "use select")
            value = -(-value // count) if value % count == 0 else -(-value // (count * 1024)) * 1024
        for piece in pieces:
            piece.values[name] = value
    for piece in pieces:
        piece.avoids |= flat.avoids


def _amount(piece: Piece, name: str) -> int:
    value = piece.values.get(name, 0)
    return value if isinstance(value, int) else 0


def check_walltimes(resources: dict[str, Value]) -> None:
    times = {name: value for name, value in resources.items() if name.endswith("walltime") and isinstance(value, int)}
    if times.get("walltime") == 0:
        raise Refused(Code.BAD_VALUE, "walltime is zero", "give the time that the job needs").concerning("walltime")
    if "max_walltime" in times and "min_walltime" not in times:
        raise Refused(Code.BAD_VALUE, "max_walltime needs a min_walltime beside it").concerning("max_walltime")
    if "soft_walltime" in times and "min_walltime" in times:
        raise Refused(Code.BAD_VALUE, "soft_walltime cannot be given with min_walltime").concerning("soft_walltime")
    for low, high in (
        ("min_walltime", "max_walltime"),
        ("min_walltime", "walltime"),
        ("walltime", "max_walltime"),
        ("soft_walltime", "walltime"),
    ):
        if low in times and high in times and times[low] > times[high]:
            cause = f"{low}={format_duration(times[low])} is above {high}={format_duration(times[high])}"
            raise Refused(Code.BAD_VALUE, cause).concerning(low)
