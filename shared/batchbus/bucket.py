"""The catalog's copy in the KV bucket, as JSON. DECIDED holds the truth; the negotiator writes this after it."""

import asyncio
import base64

import msgspec

from batchbus.bus import Bus, JetStreamError
from batchbus.catalog import Catalog
from batchbus.formats import FORMAT, check_format
from batchbus.jetstream import create_stream, persistently
from batchbus.subjects import BUCKET, CATALOG_KEY

STREAM = f"KV_{BUCKET}"
SUBJECT = f"$KV.{BUCKET}.{CATALOG_KEY}"
_NO_MESSAGE = 10037


class _Value(msgspec.Struct):
    format: int
    catalog: msgspec.Raw


async def create_bucket(bus: Bus) -> None:
    await create_stream(
        bus, STREAM, subjects=[f"$KV.{BUCKET}.>"], max_msgs_per_subject=1, allow_rollup_hdrs=True, discard="new"
    )


async def write_catalog(bus: Bus, catalog: Catalog) -> None:
    """Never replaces a later version, as a deposed negotiator's write would."""

    async def write() -> None:
        stored, revision = await _read(bus)
        if stored is None or stored.version < catalog.version:
            fence = {"Nats-Expected-Last-Subject-Sequence": str(revision)}
            await bus.jetstream(
                SUBJECT, msgspec.json.encode(_Value(FORMAT, msgspec.Raw(msgspec.json.encode(catalog)))), fence
            )

    await persistently(write)


async def read_catalog(bus: Bus, version: int) -> Catalog:
    """Waits until the bucket holds at least this version."""
    while True:
        catalog, _ = await persistently(lambda: _read(bus))
        if catalog and catalog.version >= version:
            return catalog
        await asyncio.sleep(0.02)


async def _read(bus: Bus) -> tuple[Catalog | None, int]:
    try:
        answer = await bus.jetstream(f"$JS.API.STREAM.MSG.GET.{STREAM}", msgspec.json.encode({"last_by_subj": SUBJECT}))
    except JetStreamError as error:
        if error.code == _NO_MESSAGE:
            return None, 0
        raise
    value = msgspec.json.decode(base64.b64decode(answer["message"]["data"]), type=_Value)
    check_format("the catalog", value.format)
    return msgspec.json.decode(value.catalog, type=Catalog), answer["message"]["seq"]
