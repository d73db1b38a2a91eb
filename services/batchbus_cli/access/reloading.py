"""Has the running NATS servers read their configuration again."""

import asyncio

import msgspec

from batchbus.bus import Bus, NoReply
from batchbus.credential import Credential
from batchbus.refusal import Code, Refused
from batchbus_cli.access.rights import RELOAD_SERVER


def reload_servers(admin: Credential) -> list[str]:
    """Gives those that could not be reached."""

    async def reload_all() -> list[str]:
        done = await asyncio.gather(*(_reload(msgspec.structs.replace(admin, servers=[url])) for url in admin.servers))
        return [url for url, reached in zip(admin.servers, done, strict=True) if not reached]

    return asyncio.run(reload_all())


async def _reload(admin: Credential) -> bool:
    bus = Bus(admin, quiet=True)
    try:
        await bus.connect_within(3)
    except Refused:
        return False
    try:
        answer = msgspec.json.decode(await bus.request(RELOAD_SERVER.format(bus.server_id), b"", 20))
    except NoReply:
        return False
    finally:
        await bus.close()
    if error := answer.get("error"):
        raise Refused(Code.INTERNAL, f"{admin.servers[0]} refuses its new configuration: {error['description']}")
    return True
