"""A channel carries bytes both ways between a user and a process on a node. The user asks, and the node answers."""

from typing import Annotated

from msgspec import Meta, Struct

from batchbus import limits
from batchbus.messages.api.base import Key, Message

# The most in one message, which as base64 stays under the limit on a reply.
CHUNK_BYTES = 512 * limits.KIB
Offset = Annotated[int, Meta(ge=0, le=limits.LARGEST_NUMBER)]


class Exchange(Message):
    """Gives input, and waits up to 1 s for output. Bytes are counted from the start, so it is safe to repeat."""

    channel: Key
    received: Offset = 0  # Of the output. The node forgets that much, and sends what follows.
    sent: Offset = 0  # Of the input, before `data`.
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)] = b""
    end: bool = False  # The input ends with `data`.
    close: bool = False  # The caller is done with the channel, and its process is killed.


class Exchanged(Struct):
    data: bytes
    taken: int  # Of the input. The rest must be sent again.
    ended: bool  # All of the output has been received.
