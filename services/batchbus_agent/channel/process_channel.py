"""One channel: the standard input and output of a child process, passed on at the pace of the user who reads them.

Output is kept until the user says that it has arrived, and no more is read until then. So a slow user stops the child
at a full pipe, and costs the agent a few chunks of memory.
"""

import asyncio
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

import msgspec

from batchbus import api
from batchbus.messages.api.channel import CHUNK_BYTES
from batchbus.refusal import Code, Refused, internal_fault

IDLE_SECONDS = 30
_WAIT_SECONDS = 1


class ProcessChannel:
    """The child runs `module`, and reads `instructions` as a line ahead of the user's input.

    To fail, it writes an api.Problem to its standard error and exits with 1.
    """

    def __init__(self, module: str, instructions: bytes) -> None:
        self._taken = 0
        self._received = 0
        self._unconfirmed = b""  # The output that follows `_received`.
        self._reading = asyncio.Lock()
        self._closed = asyncio.Event()
        self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)
        self._process = asyncio.create_task(_start(module, instructions))
        self._failure: asyncio.Task[Refused | None] | None = None
        self.gone = asyncio.create_task(self._end_once_closed())

    def close(self) -> None:
        self._idle.cancel()
        self._closed.set()

    async def exchange(self, exchange: api.Exchange) -> api.Exchanged:
        self._check_open()
        self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)
        process = await asyncio.shield(self._process)
        self._give_input(process, exchange)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS), self._reading:
                return await self._take_output(process, exchange.received)
        return api.Exchanged(b"", self._taken, ended=False)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise Refused(Code.WRONG_STATE, "the channel has been closed", "open another")

    def _give_input(self, process: Process, exchange: api.Exchange) -> None:
        assert process.stdin
        if exchange.sent > self._taken:
            raise Refused(Code.BAD_MESSAGE, f"sent is {exchange.sent}, but the channel has taken {self._taken} bytes")
        new = exchange.data[self._taken - exchange.sent :]
        if not process.stdin.is_closing():
            if new and process.stdin.transport.get_write_buffer_size():
                return
            process.stdin.write(new)
            if exchange.end:
                process.stdin.close()
        self._taken += len(new)

    async def _take_output(self, process: Process, received: int) -> api.Exchanged:
        assert process.stdout
        self._check_open()
        confirmed = received - self._received
        if not 0 <= confirmed <= len(self._unconfirmed):
            kept = f"{self._received} to {self._received + len(self._unconfirmed)}"
            raise Refused(Code.BAD_MESSAGE, f"received is {received}, but the channel is at {kept}")
        self._received, self._unconfirmed = received, self._unconfirmed[confirmed:]
        if not self._unconfirmed:
            self._unconfirmed = await process.stdout.read(CHUNK_BYTES)
        if self._unconfirmed:
            return api.Exchanged(self._unconfirmed, self._taken, ended=False)
        self._failure = self._failure or asyncio.create_task(_failure_of(process))
        if failure := await asyncio.shield(self._failure):
            raise failure
        return api.Exchanged(b"", self._taken, ended=True)

    async def _end_once_closed(self) -> None:
        await self._closed.wait()
        with suppress(Refused):
            process = await self._process
            assert process.stdin and process.stdout
            with suppress(ProcessLookupError):
                process.kill()
            process.stdin.close()
            # Its pipe is only closed once it has been read to the end.
            async with self._reading:
                await process.stdout.read()
            await process.wait()


async def _start(module: str, instructions: bytes) -> Process:
    command = sys.executable, "-m", module
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=CHUNK_BYTES, cwd="/", start_new_session=True
        )
    except OSError as error:
        raise Refused(Code.UNAVAILABLE, f"the node cannot start a process: {error.strerror}") from None
    assert process.stdin
    process.stdin.write(instructions + b"\n")
    return process


async def _failure_of(process: Process) -> Refused | None:
    assert process.stderr
    last_line = (await process.stderr.read()).strip().rpartition(b"\n")[2]
    status = await process.wait()
    if status == 0:
        return None
    if status < 0:
        return Refused(Code.WRONG_STATE, f"the channel's process was killed by signal {-status}", "open another")
    try:
        return msgspec.json.decode(last_line, type=api.Problem).refused()
    except (msgspec.DecodeError, UnicodeDecodeError):
        return internal_fault(last_line[:200].decode(errors="replace"))
