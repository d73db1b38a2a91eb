"""Requests about the site file."""

from msgspec import Struct

from batchbus.messages.api.base import Key, Message


class ApplySiteFile(Message):
    source: str
    condor_config: str | None = None
    key: Key = ""


class SiteQuery(Message):
    version: int | None = None


class SiteVersion(Struct):
    version: int
    time: float
    by: str


class SiteView(Struct):
    version: int
    source: str
    condor_config: str | None
    history: list[SiteVersion]
