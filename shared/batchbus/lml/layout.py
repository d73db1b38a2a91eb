"""Which views are wanted, and how: the usual ones, or those of a PTP request."""

import re
from dataclasses import dataclass, field
from xml.sax.xmlreader import AttributesImpl

from batchbus import limits
from batchbus.lml.filters import Filter
from batchbus.lml.reading import Reader, read
from batchbus.refusal import Code, Refused, quoted

MOST_BYTES = limits.MIB
MOST_VIEWS = 20
MOST_COLUMNS = 200
MOST_FILTERS = 50
_PTP = "org.eclipse.ptp.rm.lml.ui."
_JOB_KEYS = ("step", "owner", "queue", "wall", "queuedate", "dispatchdate", "totalcores", "status")
TOTAL_KEYS = ("name", "running", "waiting", "held", "runningcores", "waitingcores")
_CONTENTS = "jobs|nodes|users|groups|classes|queues|other"
_COUNT, _FLAG, _SHARE = r"[0-9]{1,9}", "true|false|0|1", r"0?\.[0-9]+|0\.?|1(\.0*)?|[1-9](\.[0-9]+)?[Ee]-[1-9][0-9]?"
# All that is given back of how things are drawn, and the form that each must have. Pictures name a path, so are not.
_DRAWING = {
    **dict.fromkeys(("rows", "cols", "hgap", "vgap", "fontsize", "border", "maxlevel", "mouseborder"), _COUNT),
    **dict.fromkeys(("showtitle", "transparent", "showfulltitle", "highestrowfirst", "highestcolfirst"), _FLAG),
    **dict.fromkeys(("titlebackground", "background", "bordercolor"), "#([0-9a-fA-F]{3}){1,2}"),
    "min": _COUNT,
    "max": _COUNT,
    "fontfamily": r"[\w -]+",
}
_PANE = {"gid": ".+", "divpos": _SHARE}
_BOX = {"gid": ".+", "x": f"-?{_COUNT}", "y": f"-?{_COUNT}", "w": _COUNT, "h": _COUNT}


@dataclass
class Element:
    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: "list[Element]" = field(default_factory=list)

    def all(self, *tags: str) -> "list[Element]":
        return [child for child in self.children if child.tag in tags]

    def get(self, name: str, form: str = ".+") -> str:
        """Empty unless it has that form."""
        value = self.attributes.get(name, "")
        return value if re.fullmatch(form, value) else ""

    def only(self, forms: dict[str, str], children: "list[Element]") -> "Element":
        return Element(self.tag, {name: v for name, form in forms.items() if (v := self.get(name, form))}, children)


@dataclass
class Column:
    key: str
    width: str = ""
    active: bool = True
    sorted: str = ""
    filters: list[Filter] = field(default_factory=list)


@dataclass
class Table:
    id: str
    title: str
    content: str
    columns: list[Column]
    layout_id: str = ""


@dataclass
class Display:
    id: str = f"{_PTP}SystemMonitorView"
    drawing: Element = field(default_factory=lambda: Element("el0", {"rows": "0", "cols": "0"}))
    layout_id: str = ""


@dataclass
class Layout:
    tables: list[Table]
    displays: list[Display]
    arrangements: list[Element] = field(default_factory=list)

    def add_totals(self) -> None:
        ids = [table.id for table in self.tables] + [display.id for display in self.displays]
        for content in ("users", "queues"):
            if content not in ids:
                self.tables.append(Table(content, content.title(), content, list(map(Column, TOTAL_KEYS))))


def usual_layout() -> Layout:
    tables = []
    for view, title, relation in (("ActiveJobsView", "Running jobs", "="), ("InactiveJobsView", "Other jobs", "!=")):
        columns = list(map(Column, _JOB_KEYS))
        columns[-1].filters.append(Filter(relation, "RUNNING"))
        tables.append(Table(_PTP + view, title, "jobs", columns))
    return Layout(tables, [Display()])


class _Tree(Reader):
    def __init__(self) -> None:
        super().__init__()
        self.open = [Element("")]

    def element(self, path: list[str], attributes: AttributesImpl) -> None:
        self.open[len(path) :] = [element := Element(path[-1], dict(attributes.items()))]
        self.open[-2].children.append(element)


def requested_layout(path: str) -> Layout:
    """The request's driver, which names programs and paths, is never looked at."""
    root = read(path, MOST_BYTES, _Tree).open[0]
    wanted = {item.get("gid"): item for item in root.all("tablelayout", "nodedisplaylayout") if item.get("gid")}
    management = [item for request in root.all("request") for item in request.all("layoutManagement")]
    if not wanted or any(item.get("getDefaultData", "true|1") for item in management):
        return usual_layout()
    limits.check("the request", len(wanted), MOST_VIEWS, "views")
    tables = {item.get("id"): item for item in root.all("table")}
    columns = [column for item in wanted.values() for column in item.all("column")]
    limits.check("the request", len(columns), MOST_COLUMNS, "columns")
    limits.check("the request", sum(len(_conditions(column)) for column in columns), MOST_FILTERS, "filters")
    layout = Layout([], [])
    for gid, item in wanted.items():
        if item.tag == "tablelayout":
            layout.tables.append(_table(item, tables.get(gid, Element("table"))))
        else:
            drawing = _drawing(item.all("el0")[0], 0) if item.all("el0") else Display().drawing
            layout.displays.append(Display(gid, drawing, item.get("id")))
    arrangements = {item.get("id"): item for item in root.all("splitlayout", "abslayout") if item.get("id")}
    layout.arrangements = [kept for item in arrangements.values() if (kept := _arrangement(item, set(wanted)))]
    return layout


def _conditions(column: Element) -> list[Element]:
    return [item for pattern in column.all("pattern") for item in pattern.all("select", "include", "exclude")]


def _table(layout: Element, table: Element) -> Table:
    names = {item.get("id"): item.get("name") for item in table.all("column")}
    columns = []
    for item in sorted(layout.all("column"), key=lambda item: int(item.get("pos", _COUNT) or 10**9)):
        key = item.get("key") or names.get(item.get("cid"), "")
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII):
            raise Refused(
                Code.BAD_VALUE, f"the request has a column with the key {quoted(key)}", "name one, like owner"
            )
        filters = [
            Filter(condition.get("rel") or "=~", condition.get("value"))
            if condition.tag == "select"
            else Filter("=~" if condition.tag == "include" else "!~", condition.get("regexp"))
            for condition in _conditions(item)
        ]
        active = not item.get("active", "false|0")
        columns.append(Column(key, item.get("width", _SHARE), active, item.get("sorted", "asc|desc"), filters))
    content = layout.get("contenthint", _CONTENTS) or table.get("contenttype", _CONTENTS) or "jobs"
    return Table(layout.get("gid"), table.get("title") or content.title(), content, columns, layout.get("id"))


def _drawing(element: Element, level: int) -> Element:
    inner = element.all(f"el{level + 1}") if level < 10 else []
    return element.only(_DRAWING, [_drawing(child, level + 1) for child in inner])


def _arrangement(element: Element, views: set[str]) -> Element | None:
    """Without the views that the reply does not have."""
    if element.tag == "splitlayout":
        panes = _panes(element, views)
        return element.only({"id": ".+", "divpos": _SHARE}, panes) if panes else None
    boxes = {box.get("gid"): box.only(_BOX, []) for box in element.all("comp") if box.get("gid") in views}
    placed = [box for box in boxes.values() if box.get("x") and box.get("y")]
    return element.only({"id": ".+"}, placed) if placed else None


def _panes(element: Element, views: set[str]) -> list[Element]:
    if [child.tag for child in element.children] not in (["left", "right"], ["top", "bottom"]):
        return []
    panes = [child.only(_PANE, _panes(child, views)) for child in element.children]
    for pane in panes:
        if pane.get("gid") not in views:
            pane.attributes.pop("gid", None)
        views.discard(pane.get("gid"))
    return panes
