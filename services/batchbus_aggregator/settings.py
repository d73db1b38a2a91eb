"""What an aggregator reads from its environment."""

from typing import Annotated

from msgspec import Meta

from batchbus.service.settings import Settings


class AggregatorSettings(Settings, frozen=True):
    web: str = "0"
    web_url: str = ""
    snapshot_events: Annotated[int, Meta(ge=0)] = 20_000
