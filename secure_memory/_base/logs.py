"""Operational logging: JSON lines through the standard `secure_memory` logger, with codes and counts only."""

import logging

import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    # The standard logger leaves the destination to the host program, and never writes to stdout by itself.
    logging.getLogger("secure_memory"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ],
).bind()
