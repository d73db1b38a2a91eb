"""Logging: JSON lines, or a readable form on a terminal."""

import datetime
import logging
import os
import sys
from contextlib import suppress
from typing import Any, BinaryIO, cast

import msgspec
import structlog

_ROTATE_BYTES = 32 << 20
_ENCODER = msgspec.json.Encoder(enc_hook=str)


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


class _Output:
    """Standard error. If $BATCHBUS_LOG says which file that is, it is kept small, with one older file beside it."""

    def __init__(self, service: str) -> None:
        self.service = service
        self._path = os.environ.get("BATCHBUS_LOG")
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


def configure(service: str) -> None:
    global _output
    processors: list[structlog.typing.Processor] = [structlog.processors.add_log_level]
    factory: structlog.PrintLoggerFactory | structlog.BytesLoggerFactory
    if sys.stderr.isatty():
        processors += [structlog.processors.TimeStamper("iso"), structlog.dev.ConsoleRenderer(repr_native_str=True)]
        factory = structlog.PrintLoggerFactory(sys.stderr)
    else:
        _output = output = _Output(service)
        processors += [structlog.processors.format_exc_info, lambda _, __, e: _ENCODER.encode({**e, **output.stamp()})]
        factory = structlog.BytesLoggerFactory(cast(BinaryIO, output))
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING)


def info_many(lines: list[dict[str, Any]]) -> None:
    """For the lines that come with every job, at a tenth of the cost of a call each. Each has an `event`."""
    if _output is None:
        for line in lines:
            structlog.get_logger().info(**line)
    elif lines:
        ending = b"," + _ENCODER.encode({"level": "info"} | _output.stamp())[1:] + b"\n"
        _output.write(_ENCODER.encode_lines(lines).replace(b"}\n", ending))
