"""The version of all that is stored: events, snapshots, history, the catalog and backups."""

import msgspec

FORMAT = 2  # The newest that this batchbus reads.
OLDEST_WRITTEN = 2  # A store is raised to this at once, so every service must stop for the step from an older one.


class BrokenStore(Exception):
    """What is stored cannot be trusted or understood, so its reader must stop."""


class LostData(BrokenStore):
    """The store no longer has something that it acknowledged. To go on would repeat work, or give an id twice."""

    def __str__(self) -> str:
        return (
            f"the store has lost data: {self.args[0]}. Stop the services and run batchbus recover, which keeps all "
            "that can be read and holds every job that may have run"
        )


class _Head(msgspec.Struct, array_like=True):
    format: int


_HEADS = msgspec.msgpack.Decoder(_Head)


def check_format(what: str, found: int) -> None:
    if found > FORMAT:
        raise BrokenStore(f"{what} has format {found}, and this batchbus reads up to format {FORMAT}: upgrade it")


def check_head(what: str, data: bytes) -> None:
    """Whatever else changes, each stored message is a msgpack array that starts with its format."""
    check_format(what, _HEADS.decode(data).format)
