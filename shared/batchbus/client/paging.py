"""Which requests it takes to ask for more than one message holds. The commands use this too, so it has plain dicts."""

from __future__ import annotations

from batchbus import limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Json = dict[str, Any]

# The field that lists what a verb is about, where that is not `ids`.
_LISTS = {"nodes": "names", "mark": "nodes"}


def in_parts(verb: str, message: Json) -> Iterator[Json]:
    """The message, as several if it names more than one may."""
    field = _LISTS.get(verb, "ids")
    names = message.get(field)
    if not names:
        yield message
        return
    for start in range(0, len(names), limits.IDS_PER_REQUEST):
        yield message | {field: list(names[start : start + limits.IDS_PER_REQUEST])}


class Pager:
    """Send `query` to `verb`, and `turn` with the reply, until it is `done`."""

    def __init__(self, verb: str, query: Json) -> None:
        self._parts = in_parts(verb, query)
        self.verb = verb
        self.query = next(self._parts)
        self.done = False

    def turn(self, field: Callable[[str], Any]) -> None:
        """`field` gives a field of the reply, by its name."""
        if self.verb == "wait":
            following = None if field("done") else self.query | {"through": field("through")}
        elif field("next") is None:
            following = None
        elif self.verb.startswith("lml"):
            # The rest of a document is with the replica that began it.
            self.verb, following = field("verb"), field("next")
        else:
            following = self.query | {"after": field("next")}
        if following is None:
            following = next(self._parts, None)
        if following is None:
            self.done = True
        else:
            self.query = following
