"""Logging: JSON lines, or a readable form on a terminal."""

import datetime
import logging
import os
import re
import sys
from contextlib import suppress
from typing import Any, BinaryIO, cast

import msgspec
import structlog

from batchbus.refusal import printable

_ROTATE_BYTES = 32 << 20
_TAIL_BYTES = 64 << 10
_ENCODER = msgspec.json.Encoder(enc_hook=str)


class _Entry(msgspec.Struct):
    event: str
    level: str
    error: str = ""
    lasting: bool = False

    def text(self) -> str:
        if self.event == "cannot go on":
            return self.error
        return f"{self.event}: {self.error}" if self.error else self.event


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


class _Output:
    """Standard error. If `path` says which file that is, it is kept small, with one older file beside it."""

    def __init__(self, service: str, path: str) -> None:
        self.service = service
        self._path = path
        self._size = os.fstat(2).st_size if self._path else 0

    def stamp(self) -> dict[str, Any]:
        return {"timestamp": datetime.datetime.now(datetime.UTC), "service": self.service}

    def write(self, lines: bytes) -> None:
        # A full disk costs the lines, and must not stop the service.
        with suppress(OSError):
            self._size += os.write(2, lines)
            if self._path and self._size > _ROTATE_BYTES:
                os.replace(self._path, f"{self._path}.1")
                os.dup2(fresh := os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
                os.close(fresh)
                self._size = 0

    def flush(self) -> None:
        pass


_output: _Output | None = None


def configure(service: str, path: str = "") -> None:
    global _output
    processors: list[structlog.typing.Processor] = [structlog.processors.add_log_level]
    factory: structlog.PrintLoggerFactory | structlog.BytesLoggerFactory
    if sys.stderr.isatty():
        processors += [structlog.processors.TimeStamper("iso"), structlog.dev.ConsoleRenderer(repr_native_str=True)]
        factory = structlog.PrintLoggerFactory(sys.stderr)
    else:
        _output = output = _Output(service, path)
        processors += [structlog.processors.format_exc_info, lambda _, __, e: _ENCODER.encode({**e, **output.stamp()})]
        factory = structlog.BytesLoggerFactory(cast(BinaryIO, output))
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING)


def last_words(path: str | os.PathLike[str], since: int = 0) -> tuple[str, bool]:
    """The last trouble in a log from that offset on, as one line, and whether it said that no restart can help.

    The log may be a service's, the NATS server's, or that of a Python that failed before it had set up logging.
    """
    with open(path, "rb") as file:
        file.seek(max(since, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    words = "", False
    for line in lines:
        if line.startswith("{"):
            with suppress(msgspec.DecodeError):
                entry = msgspec.json.decode(line, type=_Entry)
                if entry.level != "info":
                    words = entry.text(), entry.lasting
        elif server := re.match(r"\[\d+\] \S+ \S+ \[(\w+)\] (.*)", line):
            if server[1] in ("ERR", "FTL"):
                words = server[2], False
        elif line.strip():
            words = line.strip(), False
    return printable(words[0])[:600], words[1]


def info_many(lines: list[dict[str, Any]]) -> None:
    """For the lines that come with every job, at a tenth of the cost of a call each. Each has an `event`."""
    if _output is None:
        for line in lines:
            structlog.get_logger().info(**line)
    elif lines:
        ending = b"," + _ENCODER.encode({"level": "info"} | _output.stamp())[1:] + b"\n"
        _output.write(_ENCODER.encode_lines(lines).replace(b"}\n", ending))
