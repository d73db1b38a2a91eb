"""The negotiators' terms, by which to tell whether DECIDED still has all that it ever had.

A position alone would not do: a stream that was cut short grows again, with other events at the same positions.
"""

from msgspec import Struct

_MOST_TERMS = 1000


class Mark(Struct, frozen=True, array_like=True):
    """A position of DECIDED that someone has seen, and the term that it was in, if they know."""

    position: int = 0
    term: str = ""


class Lineage(Struct, frozen=True):
    term: str = ""
    ends: dict[str, int] = {}  # The last position of each earlier term, the oldest first.

    def followed_by(self, term: str, after: int) -> "Lineage":
        earlier = [*self.ends.items(), (self.term, after)]
        return Lineage(term, dict(earlier[-_MOST_TERMS:]))

    def lacks(self, mark: Mark, end: int) -> bool:
        """Whether a stream with these terms, which ends at that position, has lost what was seen."""
        if mark.term in ("", self.term):
            return mark.position > end
        if mark.term in self.ends:
            return mark.position > self.ends[mark.term]
        forgotten = len(self.ends) == _MOST_TERMS and mark.position <= min(self.ends.values())
        return not forgotten
