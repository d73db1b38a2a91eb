"""PTP's full LML: the objects with colours, then the views and their layouts."""

import colorsys
import zlib
from collections.abc import Iterator

from batchbus.lml.display import FREE, node_display
from batchbus.lml.layout import Column, Element, Layout, Table
from batchbus.lml.markup import document
from batchbus.lml.sheets import Sheet, escaped
from batchbus.lml.tables import table

_FREE_NAME = "Empty_job"
_PALETTE = [
    "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue / 120, lightness, saturation)).hex().upper()
    for hue in range(120)
    for lightness in (0.35, 0.5, 0.65)
    for saturation in (0.55, 0.85)
]


def full_lml(sheets: list[Sheet], layout: Layout) -> Iterator[str]:
    return document([Sheet("job", [], [f"{FREE}\t{_FREE_NAME}"]), *sheets], _views(sheets, layout), _colour)


def _colour(name: str) -> str:
    """From the job's id alone, so that it is the same in every snapshot."""
    return "#FFFFFF" if name == _FREE_NAME else _PALETTE[zlib.crc32(name.encode()) % len(_PALETTE)]


def _views(sheets: list[Sheet], layout: Layout) -> Iterator[str]:
    used: set[str] = set()

    def layout_of(gid: str, wish: str) -> dict[str, str]:
        name = wish or f"{gid}.layout"
        while name in used:
            name += "_"
        used.add(name)
        return {"id": name, "gid": gid}

    for wanted in layout.tables:
        yield from table(sheets, wanted)
        attributes = layout_of(wanted.id, wanted.layout_id) | {"contenthint": wanted.content}
        yield from _lines(Element("tablelayout", attributes, _columns(wanted)))
    for display in layout.displays:
        yield from node_display(sheets, display.id)
        yield from _lines(Element("nodedisplaylayout", layout_of(display.id, display.layout_id), [display.drawing]))
    for arrangement in layout.arrangements:
        yield from _lines(arrangement)


def _columns(wanted: Table) -> list[Element]:
    """Hidden columns are numbered last, so that the others' numbers are those of the table."""
    columns = sorted(wanted.columns, key=lambda column: not column.active)
    return [_column(column, position, len(columns)) for position, column in enumerate(columns)]


def _column(column: Column, position: int, count: int) -> Element:
    attributes = {
        "cid": str(position + 1),
        "pos": str(position),
        "width": column.width or f"{1 / count:.3f}",
        "active": str(column.active).lower(),
        "key": column.key,
        "sorted": column.sorted or "false",
    }
    selects = [Element("select", {"rel": item.relation, "value": item.value}) for item in column.filters]
    return Element("column", attributes, [Element("pattern", {}, selects)] if selects else [])


def _lines(element: Element, indent: str = "") -> Iterator[str]:
    attributes = "".join(f' {name}="{escaped(value)}"' for name, value in element.attributes.items())
    yield f"{indent}<{element.tag}{attributes}{'' if element.children else '/'}>\n"
    if element.children:
        for child in element.children:
            yield from _lines(child, indent + " ")
        yield f"{indent}</{element.tag}>\n"
