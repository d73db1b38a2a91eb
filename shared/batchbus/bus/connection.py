"""The connection to NATS. nats-py is used here and nowhere else."""

import asyncio
import itertools
import logging
import random
import re
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
import nats.aio.transport
import nats.errors
import nats.protocol.parser
import structlog
from nats.aio.client import Client as NatsClient
from nats.aio.msg import Msg

from batchbus.messages import subjects
from batchbus.messages.credential import Credential
from batchbus.refusal import Code, Refused

log = structlog.get_logger()
Message = Msg
_JETSTREAM_SECONDS = 3
_CLOSE_SECONDS = 3
# About as long as the servers take to elect a stream's leader, in which time no beacon may be sent.
_BEACON_SECONDS = 8
# The way nats-py starts TLS makes asyncio warn of this, harmlessly, whenever a connection ends.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))
# Its own patterns take a form feed in a reply subject for a separator, which the server does not, and lose their place.
nats.protocol.parser.MSG_RE = re.compile(rb"\AMSG ([^ \n]+) (\d+) +(([^ \n]+) )?(\d+)\r\n")
nats.protocol.parser.HMSG_RE = re.compile(rb"\AHMSG ([^ \n]+) (\d+) +(([^ \n]+) )?(\d+) (\d+)\r\n")
# Each piece would be a TLS record, and be read and passed on by itself.
nats.aio.transport.TcpTransport.writelines = lambda self, payload: self.write(b"".join(payload))  # type: ignore[method-assign, no-untyped-call]


class NoReply(Exception):
    """Nobody listens, the answer was too slow, or the connection broke. The request may still have taken effect."""


class JetStreamError(Exception):
    def __init__(self, code: int, description: str) -> None:
        super().__init__(description)
        self.code = code


class _GuardedClient(NatsClient):
    """nats-py stops reading for good when a subject or header does not parse, and any user can send one."""

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (ValueError, IndexError):
            return None

    def _build_message(self, *parts: Any) -> Msg | None:
        try:
            message: Msg = super()._build_message(*parts)
        except UnicodeDecodeError:
            return None
        return message

    async def _attempt_reconnect(self) -> None:
        self.cut()
        await super()._attempt_reconnect()

    def cut(self) -> None:
        """A polite close waits 30 s for a server that is paused or out of reach to answer TLS's goodbye."""
        if writer := getattr(self._transport, "_io_writer", None):
            # In Python 3.11, a TLS transport that has been closed twice has nothing left to abort, and raises.
            with suppress(AttributeError):
                writer.transport.abort()


def status_of(message: Message) -> str:
    """The server's status code, if the message is one of its notices."""
    return message.headers.get("Status", "") if message.headers and not message.data else ""


class Bus:
    """Reconnects for ever. What is published while it is disconnected is dropped: every sender repeats itself."""

    def __init__(self, credential: Credential, *, quiet: bool = False) -> None:
        self.credential = credential
        self.closed = asyncio.Event()
        self.on_reconnect: list[Callable[[], None]] = []
        self.last_error = ""
        self.without_beacon = False
        self._quiet = quiet
        self._client = _GuardedClient()
        self._name = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Message | None]] = {}
        self._lookout: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        try:
            await self._connect()
        except nats.errors.Error as error:
            raise ConnectionError(str(error)) from None
        await self.subscribe(f"{self.credential.inbox}.{self._name}.*", self._on_reply)
        if self.replicated and self.credential.kind not in ("admin", "backup"):
            self._lookout = asyncio.create_task(self._stay_with_the_majority())

    async def connect_within(self, seconds: float) -> None:
        """It gives up at once if the credential is refused."""
        connecting, deadline = asyncio.create_task(self.connect()), time.monotonic() + seconds
        try:
            while not (connecting.done() or self.turned_away or time.monotonic() > deadline):
                await asyncio.wait([connecting], timeout=0.05)
            if connecting.done() and not connecting.exception():
                return
        finally:
            connecting.cancel()
        await self.close()
        cause = self.last_error or "no answer came"
        raise Refused(Code.UNAVAILABLE, f"cannot connect to {', '.join(self.credential.servers)}: {cause}")

    async def _connect(self) -> None:
        await self._client.connect(
            # Shuffled once, so that the server that has just failed is the last to be tried again.
            random.sample(self.credential.servers, len(self.credential.servers)),
            dont_randomize=True,
            user=self.credential.user,
            password=self.credential.password,
            tls=ssl.create_default_context(cadata=self.credential.ca),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
            ping_interval=1 if self.replicated else 2,
            max_outstanding_pings=3,
            error_cb=self._on_error,
            disconnected_cb=self._on_disconnect,
            reconnected_cb=self._on_reconnect,
            closed_cb=self._on_close,
            skip_subject_validation=True,
        )

    async def _stay_with_the_majority(self) -> None:
        """A server that has lost the others still answers pings, and would keep its clients for ever."""
        silent = 0

        def hear(_: Message) -> None:
            nonlocal silent
            silent, self.without_beacon = 0, False

        await self.subscribe(subjects.BEACON, hear)
        while True:
            # Counted and not timed, so that a pause of our own is not held against the server.
            await asyncio.sleep(1)
            silent = silent + 1 if self.connected else 0
            if silent > _BEACON_SECONDS:
                silent, self.without_beacon = 0, True
                await self._on_error(NoReply("no planner or negotiator is heard through this server; trying another"))
                await self._client._process_op_err(nats.errors.StaleConnectionError())

    async def close(self) -> None:
        self._quiet = True
        if self._lookout:
            self._lookout.cancel()
        with suppress(nats.errors.Error, OSError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._client.close()
        self._client.cut()

    @property
    def replicated(self) -> bool:
        return len(self.credential.servers) > 1

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def turned_away(self) -> bool:
        return "authorization violation" in self.last_error.lower()

    @property
    def server_id(self) -> str:
        return str(self._client._server_info["server_id"])

    @property
    def server_version(self) -> str:
        return str(self._client._server_info["version"])

    def new_inbox(self) -> str:
        return f"{self.credential.inbox}.{self._name}-{next(self._numbers)}"

    async def subscribe(
        self, subject: str, handle: Callable[[Message], None], queue: str = ""
    ) -> Callable[[], Awaitable[None]]:
        """Gives the function that unsubscribes."""

        async def callback(message: Message) -> None:
            handle(message)

        subscription = await self._client.subscribe(subject, queue, callback)

        async def unsubscribe() -> None:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

        return unsubscribe

    async def publish(self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None) -> bool:
        if not self._client.is_connected:
            return False
        await self._client.publish(subject, data, reply, headers)
        return True

    async def request(self, subject: str, data: bytes, timeout: float, headers: dict[str, str] | None = None) -> bytes:
        loop = asyncio.get_running_loop()
        reply = f"{self.credential.inbox}.{self._name}.{next(self._numbers)}"
        future = self._waiting[reply] = loop.create_future()
        timer = loop.call_later(timeout, self._answer, reply, None)
        try:
            if not await self.publish(subject, data, reply, headers):
                raise NoReply("the bus is not reachable")
            message = await future
        finally:
            timer.cancel()
            self._waiting.pop(reply, None)
        if message is None:
            raise NoReply("no answer came")
        if status_of(message):
            raise NoReply("nothing is listening")
        return bytes(message.data)

    async def jetstream(
        self,
        subject: str,
        data: bytes = b"",
        headers: dict[str, str] | None = None,
        timeout: float = _JETSTREAM_SECONDS,
    ) -> Any:
        answer = msgspec.json.decode(await self.request(subject, data, timeout, headers))
        if error := answer.get("error"):
            raise JetStreamError(error.get("err_code", 0), error.get("description", ""))
        return answer

    def _on_reply(self, message: Message) -> None:
        self._answer(message.subject, message)

    def _answer(self, reply: str, message: Message | None) -> None:
        if (future := self._waiting.pop(reply, None)) and not future.done():
            future.set_result(message)

    async def _on_error(self, error: Exception) -> None:
        text = str(error) or type(error).__name__
        if text != self.last_error and not self._quiet:
            log.warning("bus error", error=text)
        self.last_error = text

    async def _on_disconnect(self) -> None:
        for reply in list(self._waiting):
            self._answer(reply, None)

    async def _on_reconnect(self) -> None:
        self.last_error = ""
        if not self._quiet:
            log.info("reconnected")
        for callback in self.on_reconnect:
            callback()

    async def _on_close(self) -> None:
        self.last_error = str(self._client.last_error or self.last_error)
        self.closed.set()
