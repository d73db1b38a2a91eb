"""Gives the web page one port, however many aggregators there are: only one container can publish a port."""

import asyncio
from contextlib import closing, suppress

_PORT = 8080


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        # The name stands for every replica, and the first to answer is taken.
        answers, requests = await asyncio.open_connection("aggregator", _PORT, happy_eyeballs_delay=0.25)
        await asyncio.gather(_copy(reader, requests), _copy(answers, writer))


async def main() -> None:
    await (await asyncio.start_server(_forward, "0.0.0.0", _PORT)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
