"""A process's settings, read once from its environment. The field `web_url` is the variable BATCHBUS_WEB_URL."""

import os
from typing import Self

import msgspec
from msgspec import Struct

from batchbus.refusal import Code, Refused, quoted


class Settings(Struct, frozen=True, rename=lambda name: f"BATCHBUS_{name.upper()}"):
    @classmethod
    def read(cls) -> Self:
        """A variable that is empty counts as not set."""
        values = {}
        for field in msgspec.structs.fields(cls):
            if text := os.environ.get(field.encode_name, "").strip():
                try:
                    values[field.name] = msgspec.convert(text, field.type, strict=False)
                except msgspec.ValidationError as error:
                    raise Refused(Code.BAD_VALUE, f"{field.encode_name} cannot be {quoted(text)}: {error}") from None
        return cls(**values)


class ServiceSettings(Settings, frozen=True):
    """Those that every service has."""

    credential: str = ""
    health: str = ""
    log: str = ""
