"""Has the running NATS servers read their configuration again."""

import asyncio

import msgspec
from msgspec.structs import replace

from batchbus.bus.connection import Bus, NoReply
from batchbus.messages.credential import Credential
from batchbus.refusal import Code, Refused
from batchbus_admin.access.rights import RELOAD_SERVER


def reload_servers(admin: Credential, changed: Credential) -> dict[str, bool | None]:
    """Whether each then admits the changed credential, which it may not have been told of. None if it is away."""

    async def reload_all() -> dict[str, bool | None]:
        calls = (_reload(replace(admin, servers=[url]), replace(changed, servers=[url])) for url in admin.servers)
        return dict(zip(admin.servers, await asyncio.gather(*calls), strict=True))

    return asyncio.run(reload_all())


async def _reload(admin: Credential, changed: Credential) -> bool | None:
    bus, probe = Bus(admin, quiet=True), Bus(changed, quiet=True)
    try:
        await bus.connect_within(3)
        answer = msgspec.json.decode(await bus.request(RELOAD_SERVER.format(bus.server_id), b"", 20))
    except (Refused, NoReply):
        return None
    finally:
        await bus.close()
    if error := answer.get("error"):
        raise Refused(Code.INTERNAL, f"{admin.servers[0]} refuses its new configuration: {error['description']}")
    try:
        await probe.connect_within(3)
    except Refused:
        return False if probe.turned_away else None
    await probe.close()
    return True
