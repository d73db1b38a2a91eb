"""batchbus logs"""

import asyncio
import os
import select
import signal
import sys
from contextlib import aclosing, suppress

import click

from batchbus.client.client import Client
from batchbus_admin.console import note

_POLL_SECONDS = 0.5


@click.command()
@click.argument("job_id", metavar="ID")
@click.option("-f", "--follow", is_flag=True, help="Wait for the job to start, and go on until it ends.")
@click.option("--stderr", is_flag=True, help="Its standard error, in place of its standard output.")
def logs(job_id: str, follow: bool, stderr: bool) -> None:
    """Print the output of one of your jobs, running or finished. It comes from the job's node."""
    # asyncio's own handler could not interrupt a write to a pager. The node closes a channel that is left open.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(BrokenPipeError):
        asyncio.run(_print_while_read(job_id, follow, stderr))


async def _print_while_read(job_id: str, follow: bool, stderr: bool) -> None:
    """In `batchbus logs -f ID | grep -m 1 ready`, the job may write nothing more by which to find the pipe closed."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    printing = asyncio.create_task(_print(job_id, follow, stderr))
    while not printing.done():
        await asyncio.wait([printing], timeout=_POLL_SECONDS)
        if poll.poll(0):
            printing.cancel()
            break
    with suppress(asyncio.CancelledError):
        await printing


async def _print(job_id: str, follow: bool, stderr: bool) -> None:
    async with (
        Client(prefer_gate=True) as client,
        aclosing(client.logs(job_id, stderr=stderr, follow=follow, note=note)) as output,
    ):
        async for data in output:
            _write(data)


def _write(data: bytes) -> None:
    """It waits for a slow reader, so no more is fetched meanwhile."""
    while data:
        select.select([], [sys.stdout], [])
        data = data[os.write(sys.stdout.fileno(), data) :]
