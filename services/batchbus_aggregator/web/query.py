"""What a link says to show."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import fields

from batchbus.refusal import Code, Refused, did_you_mean, quoted

PAGE_ROWS = 50
SPANS = {"15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
_LONGEST_TEXT = 256
_T = TypeVar("_T")


class Query(Struct, frozen=True):
    view: Literal["overview", "jobs", "timeline", "quotas", "job", "node"] = "overview"
    id: str = ""
    q: str = ""
    user: str = ""
    queue: str = ""
    state: Literal["live", "running", "waiting", "held", "finished", "failed"] = "live"
    sort: Literal["oldest", "newest", "start"] = "oldest"
    colour: Literal["user", "job"] = "user"
    resource: Literal["ncpus", "mem", "ngpus"] = "ncpus"
    span: Literal["auto", "15m", "1h", "6h", "24h", "7d", "30d"] = "auto"
    page: int = 1

    def page_within(self, total: int) -> int:
        """A list may have shrunk since the link was made."""
        return max(min(self.page, -(-total // PAGE_ROWS)), 1)

    def first_row(self, total: int) -> int:
        return (self.page_within(total) - 1) * PAGE_ROWS

    def rows_of(self, items: Sequence[_T]) -> Sequence[_T]:
        first = self.first_row(len(items))
        return items[first : first + PAGE_ROWS]

    def paging(self, total: int) -> dict[str, object]:
        return {"total": total, "page": self.page_within(total), "size": PAGE_ROWS}


_FIELDS = {field.name: field.type for field in fields(Query)}


def parse_query(parameters: Iterable[tuple[str, str]]) -> Query:
    values: dict[str, str | int] = {}
    for name, text in parameters:
        if name not in _FIELDS:
            fix = did_you_mean(name, _FIELDS) or f"the parameters are {', '.join(_FIELDS)}"
            raise Refused(Code.BAD_VALUE, f"there is no parameter {quoted(name)}", fix)
        if name in values:
            raise Refused(Code.REPEATED, f"{name} is given twice")
        if text:
            values[name] = _parse(name, text)
    query = Query(**values)  # type: ignore[arg-type]
    if query.view in ("job", "node") and not query.id:
        raise Refused(Code.BAD_VALUE, f"view={query.view} needs an id", f"add id= and the {query.view} to show")
    return query


def _parse(name: str, text: str) -> str | int:
    if len(text) > _LONGEST_TEXT:
        raise Refused(Code.TOO_LARGE, f"{name} is longer than {_LONGEST_TEXT} characters")
    if (choices := get_args(_FIELDS[name])) and text not in choices:
        raise Refused(Code.BAD_VALUE, f"{name} cannot be {quoted(text)}", f"it is one of {', '.join(choices)}")
    if _FIELDS[name] is not int:
        return text
    if not (text.isascii() and text.isdecimal() and int(text)):
        raise Refused(Code.BAD_VALUE, f"{name} cannot be {quoted(text)}", "it is a whole number from 1")
    return int(text)
