"""The `ucm_adapt` logger.

Messages can quote text that a client chose, such as a request's id. So every message is made into
one printable line of limited length, whichever handler writes it.
"""

from __future__ import annotations

import logging
import os
import sys
import time
import traceback

from ucm_adapt.errors import ConfigError

logger = logging.getLogger("ucm_adapt")

_MAX_MESSAGE_LENGTH = 8192
_LEVEL_VARIABLES = ("UCM_LOG_LEVEL", "UC_LOGGER_LEVEL")
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
}


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _make_one_line(record: logging.LogRecord) -> bool:
    """Rewrite a record as one printable line, and never drop it.

    This is a filter on the logger and not a formatter, so that it also acts when the engine or the
    application has installed handlers of its own.
    """
    try:
        original = message = record.getMessage()
    except (TypeError, ValueError):
        return True  # The handler will report the faulty format, without raising to our caller.
    # A handler would write a traceback or a stack on further lines, so they join the message here.
    if record.exc_info and record.exc_info[1] is not None:
        message += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    if record.stack_info:
        message += "\n" + record.stack_info
    record.exc_info = record.exc_text = record.stack_info = None
    # A long message loses its middle. The long part is usually a request's id, which a client
    # chooses, and the numbers that matter come after it.
    if len(message) > _MAX_MESSAGE_LENGTH:
        half = _MAX_MESSAGE_LENGTH // 2
        message = f"{message[:half]} ... {message[-half:]}"
    if (message := printable(message)) != original:
        record.msg, record.args = message, ()
    return True


logger.addFilter(_make_one_line)


class _Handler(logging.Handler):
    """Looks up `sys.stderr` for each record, since engines replace it to add a process's prefix."""

    def emit(self, record: logging.LogRecord) -> None:
        stamp = time.strftime("%m-%d %H:%M:%S", time.localtime(record.created))
        try:
            message = printable(record.getMessage())
            sys.stderr.write(f"{record.levelname} {stamp} [ucm-adapt] {message}\n")
        except (OSError, ValueError):
            self.handleError(record)


def configure() -> None:
    """Set the level from the environment, and log to stderr unless a handler is installed."""
    for variable in _LEVEL_VARIABLES:
        if name := os.environ.get(variable, "").strip():
            if name.lower() not in _LEVELS:
                raise ConfigError(f"{variable}={name!r}: expected one of {', '.join(_LEVELS)}")
            logger.setLevel(_LEVELS[name.lower()])
            break
    else:
        logger.setLevel(logger.level or logging.INFO)
    # `logging.config.dictConfig` disables every existing logger that its configuration does not
    # name. Whether ours exists by then depends on the engine's release and on how it starts a
    # process.
    logger.disabled = False
    if not logger.hasHandlers():
        use_stderr()


def use_stderr() -> None:
    """Log to stderr with our own prefix, and not through the root logger's handlers."""
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.propagate = False


class ThrottledWarning:
    """Logs one kind of warning at most once an interval, with a count of those it suppressed."""

    def __init__(self, interval_s: float = 10.0) -> None:
        self._interval_s = interval_s
        self._quiet_until = 0.0
        self._suppressed = 0

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if now < self._quiet_until:
            self._suppressed += 1
            return
        more = f" (and {self._suppressed} more since the last warning)" if self._suppressed else ""
        logger.warning("%s%s", message, more)
        self._quiet_until = now + self._interval_s
        self._suppressed = 0
