"""LML's tables: of objects, and of totals over the jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from batchbus.lml.filters import number_in
from batchbus.lml.layout import TOTAL_KEYS, Table
from batchbus.lml.sheets import MISSING, Sheet, column, escaped, of_type, plain

_OBJECTS = {"jobs": "job", "nodes": "node", "classes": "class", "other": "reservation"}
_TOTALS_BY = {"users": "owner", "queues": "queue", "groups": "group"}
_DATES = ("queuedate", "dispatchdate", "starttime", "endtime")
_NUMBERS = (
    *("step", "wall", "runtime", "totalcores", "totaltasks", "totalgpus", "numnodes", "userprio"),
    *("ncores", "physmem", "availmem", "memU", "gpus", "nodecnt", "corecnt", "max_size", "max_wall", *TOTAL_KEYS[1:]),
)


def table(sheets: list[Sheet], wanted: Table) -> Iterator[str]:
    by = _TOTALS_BY.get(wanted.content)
    source = [_totals(of_type(sheets, "job"), by)] if by else of_type(sheets, _OBJECTS[wanted.content])
    ids = [oid for sheet in source for oid in sheet.ids]
    cells = {item.key: _cells(source, item.key) for item in wanted.columns}
    rows: Sequence[int] = range(len(ids))
    for item in wanted.columns:
        for condition in item.filters:
            values = cells[item.key]
            passing = {value for value in {values[row] for row in rows} if condition.passes(plain(value))}
            rows = [row for row in rows if values[row] in passing]
    orders = [(cells[item.key], item.sorted == "desc") for item in wanted.columns if item.sorted]
    if not orders and wanted.content == "jobs":
        orders = [(column(source, "step"), False)]
    for values, descending in reversed(orders):
        rows = _ordered(rows, values, descending)

    yield f'<table id="{escaped(wanted.id)}" title="{escaped(wanted.title)}" contenttype="{wanted.content}">\n'
    shown = [item.key for item in wanted.columns if item.active]
    for cid, key in enumerate(shown, 1):
        sort = "date" if key in _DATES else "numeric" if key in _NUMBERS else "alpha"
        need = "mandatory" if key in ("step", "owner", "status") else "optional"
        yield f' <column id="{cid}" name="{key}" sort="{sort}" type="{need}"/>\n'
    # A total is not an object, so its row names none.
    form = (" <row%.0s>\n" if by else ' <row oid="%s">\n') + '  <cell value="%s"/>\n' * len(shown) + " </row>\n"
    chosen = [map(values.__getitem__, rows) for values in (ids, *(cells[key] for key in shown))]
    yield "".join(map(form.__mod__, zip(*chosen, strict=True)))
    yield "</table>\n"


def _cells(sheets: list[Sheet], key: str) -> list[str]:
    cells = []
    for sheet in sheets:
        if key == "dispatchdate" and key not in sheet.keys:
            cells += [MISSING if start == "Unknown" else start for start in sheet.column("starttime")]
        else:
            cells += sheet.column(key)
    return cells


def _ordered(rows: Sequence[int], values: list[str], descending: bool) -> list[int]:
    """Numbers, then text, and what is missing last."""
    numbers = {row: number for row in rows if (number := number_in(values[row])) is not None}
    texts = {row: plain(values[row]) for row in rows if row not in numbers and values[row] != MISSING}
    return [
        *sorted(numbers, key=numbers.__getitem__, reverse=descending),
        *sorted(texts, key=texts.__getitem__, reverse=descending),
        *(row for row in rows if values[row] == MISSING),
    ]


def _totals(jobs: list[Sheet], by: str) -> Sheet:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    keys = by, "status", "detailedstatus", "totalcores", "members"
    alike = Counter(row for sheet in jobs for row in zip(*map(sheet.column, keys), strict=True))
    for (name, status, detail, cores, members), count in alike.items():
        if state := {"RUNNING": "running", "SUBMITTED": "waiting"}.get(status):
            count *= int(number_in(members) or 1)
            totals[name][state] += count
            totals[name][f"{state}cores"] += count * int(number_in(cores) or 0)
            totals[name]["held"] += count * detail.endswith("_ON_HOLD")
    rows = (["", name, name, *(str(totals[name][key]) for key in TOTAL_KEYS[1:])] for name in sorted(totals))
    return Sheet("total", list(TOTAL_KEYS), ["\t".join(row) for row in rows])
