"""What every request and reply is made of."""

from typing import Annotated

from msgspec import Meta, Struct

from batchbus import limits
from batchbus.refusal import Code, Refused

Key = Annotated[str, Meta(max_length=limits.KEY_BYTES)]

Text = Annotated[str, Meta(max_length=limits.TEXT_BYTES)]

Ids = Annotated[list[str], Meta(max_length=limits.IDS_PER_REQUEST)]

Cursor = tuple[Annotated[int, Meta(ge=0, le=1 << 38)], Annotated[int, Meta(ge=-2, le=1 << 31)]]

Time = Annotated[float, Meta(ge=0, le=1 << 37)]


class Message(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A request. A misspelt field is refused, never ignored."""


class Problem(Struct, frozen=True, omit_defaults=True):
    code: Code
    message: str
    line: int = 0
    job: int | None = None

    @classmethod
    def of(cls, refused: Refused) -> "Problem":
        return cls(refused.code, str(refused), refused.line, refused.job)

    def refused(self) -> Refused:
        return Refused(self.code, self.message.removeprefix(f"line {self.line}: "), line=self.line, job=self.job)


class Failure(Struct):
    """The reply to any request that is refused."""

    error: Problem


class Done(Struct):
    """The command was applied to all that it named, but for these."""

    refusals: list[Problem]
    notes: list[str] = []


class Happening(Struct):
    time: float
    text: str
