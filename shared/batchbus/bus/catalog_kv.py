"""The KV bucket: the catalog's copy, and how far DECIDED has got. The negotiator writes both after DECIDED."""

import asyncio
import base64
from contextlib import suppress
from functools import partial

import msgspec

from batchbus.bus.connection import Bus, JetStreamError
from batchbus.bus.jetstream import call, create_stream, persistently, stream_info
from batchbus.messages.formats import check_format
from batchbus.messages.lineage import Mark
from batchbus.messages.subjects import BUCKET, CATALOG_KEY, PROGRESS_KEY
from batchbus.model.catalog import Catalog

STREAM = f"KV_{BUCKET}"
SUBJECT = f"$KV.{BUCKET}.{CATALOG_KEY}"
PROGRESS_SUBJECT = f"$KV.{BUCKET}.{PROGRESS_KEY}"
_NO_MESSAGE = 10037


class _Value(msgspec.Struct):
    format: int
    catalog: msgspec.Raw


class Progress(msgspec.Struct):
    store: str
    mark: Mark


async def create_bucket(bus: Bus) -> None:
    await create_stream(
        bus, STREAM, subjects=[f"$KV.{BUCKET}.>"], max_msgs_per_subject=1, allow_rollup_hdrs=True, discard="new"
    )


async def write_catalog(bus: Bus, catalog: Catalog, format: int) -> None:
    """Never replaces a later version, as a deposed negotiator's write would."""

    async def write() -> None:
        stored, revision = await _read(bus)
        if stored is None or stored.version < catalog.version:
            fence = {"Nats-Expected-Last-Subject-Sequence": str(revision)}
            await bus.jetstream(
                SUBJECT, msgspec.json.encode(_Value(format, msgspec.Raw(msgspec.json.encode(catalog)))), fence
            )

    await persistently(write)


async def read_catalog(bus: Bus, version: int) -> Catalog:
    """Waits until the bucket holds at least this version."""
    while True:
        catalog, _ = await persistently(lambda: _read(bus))
        if catalog and catalog.version >= version:
            return catalog
        await asyncio.sleep(0.02)


async def is_readable(bus: Bus) -> bool:
    """A value that the server counts and cannot read cannot be replaced either, and to try stops the whole server."""
    listed = (await persistently(lambda: stream_info(bus, STREAM, subjects_filter=">"))).state.subjects
    return all([(await persistently(partial(_get, bus, subject)))[1] for subject in listed])


async def empty_bucket(bus: Bus) -> None:
    await persistently(lambda: call(bus, f"STREAM.PURGE.{STREAM}"))


async def has_catalog(bus: Bus) -> bool:
    return (await persistently(lambda: _get(bus, SUBJECT)))[1] > 0


async def write_progress(bus: Bus, progress: Progress) -> None:
    await bus.jetstream(PROGRESS_SUBJECT, msgspec.json.encode(progress))


async def read_progress(bus: Bus) -> Progress | None:
    data, _ = await persistently(lambda: _get(bus, PROGRESS_SUBJECT))
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data, type=Progress)
    return None


async def _read(bus: Bus) -> tuple[Catalog | None, int]:
    """A copy that is damaged counts as none, and is written again."""
    data, revision = await _get(bus, SUBJECT)
    with suppress(msgspec.DecodeError):
        value = msgspec.json.decode(data, type=_Value)
        check_format("the catalog", value.format)
        return msgspec.json.decode(value.catalog, type=Catalog), revision
    return None, revision


async def _get(bus: Bus, subject: str) -> tuple[bytes, int]:
    try:
        answer = await bus.jetstream(f"$JS.API.STREAM.MSG.GET.{STREAM}", msgspec.json.encode({"last_by_subj": subject}))
    except JetStreamError as error:
        if error.code == _NO_MESSAGE:
            return b"", 0
        raise
    return base64.b64decode(answer["message"].get("data", "")), answer["message"]["seq"]
