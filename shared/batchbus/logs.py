"""Logging: JSON lines, or a readable form on a terminal."""

import logging
import os
import sys
from contextlib import suppress
from typing import BinaryIO, cast

import msgspec
import structlog


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


class _Stderr:
    """A full disk costs the line, and must not stop the service."""

    def write(self, line: bytes) -> None:
        with suppress(OSError):
            os.write(2, line)

    def flush(self) -> None:
        pass


def configure(service: str) -> None:
    def name_service(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        event["service"] = service
        return event

    processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        name_service,
    ]
    factory: structlog.PrintLoggerFactory | structlog.BytesLoggerFactory
    if sys.stderr.isatty():
        processors.append(structlog.dev.ConsoleRenderer(repr_native_str=True))
        factory = structlog.PrintLoggerFactory(sys.stderr)
    else:
        encode = msgspec.json.Encoder(enc_hook=str).encode
        processors += [structlog.processors.format_exc_info, lambda _, __, event: encode(event)]
        factory = structlog.BytesLoggerFactory(cast(BinaryIO, _Stderr()))
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING)
