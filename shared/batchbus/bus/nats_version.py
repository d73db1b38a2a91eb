"""The NATS servers that can be trusted with jobs. Older ones acknowledge a write whose sync has failed."""

import re

OLDEST = "2.14.4"


def is_recent(version: str) -> bool:
    """`version` is any text with a version in it, such as what `nats-server --version` prints."""
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", version)
    return found is not None and tuple(map(int, found.groups())) >= tuple(map(int, OLDEST.split(".")))
