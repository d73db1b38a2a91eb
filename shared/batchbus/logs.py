"""Logging: JSON lines, or a readable form on a terminal."""

import logging
import sys

import msgspec
import structlog


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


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
        factory = structlog.BytesLoggerFactory(sys.stderr.buffer)
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING)
