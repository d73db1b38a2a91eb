"""The messages of the verb lml."""

from typing import Annotated

from msgspec import Meta, Struct

from batchbus.messages.api.base import Message


class LmlQuery(Message):
    """`packed` gets the values without their markup, compressed. `accounts` adds LLview's steps and usermap."""

    packed: bool = False
    accounts: bool = False
    snapshot: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0


class LmlPage(Struct):
    """While `next` is set, send it to `verb` for more of the same snapshot."""

    text: str
    verb: str
    next: LmlQuery | None
