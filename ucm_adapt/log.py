"""The `ucm_adapt` logger."""

from __future__ import annotations

import logging
import os
import sys
import time
import traceback

from ucm_adapt.errors import ConfigError

logger = logging.getLogger("ucm_adapt")

_LONGEST_MESSAGE = 8192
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
    """A filter on the logger, so that it acts before any handler that the host has set."""
    try:
        original = message = record.getMessage()
    except (TypeError, ValueError):
        return True  # the handler reports a faulty format, and our caller goes on
    # A handler would write these after the message, on lines of their own.
    if record.exc_info and record.exc_info[1] is not None:
        message += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    if record.stack_info:
        message += "\n" + record.stack_info
    record.exc_info = record.exc_text = record.stack_info = None
    # The end of a line has the figures, and a client chooses how long its request's id is.
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    if (message := printable(message)) != original:
        record.msg, record.args = message, ()
    return True


logger.addFilter(_make_one_line)


class _Handler(logging.Handler):
    """Writes to whatever `sys.stderr` is now: engines replace it to add their process prefix."""

    def emit(self, record: logging.LogRecord) -> None:
        stamp = time.strftime("%m-%d %H:%M:%S", time.localtime(record.created))
        try:
            message = printable(record.getMessage())
            sys.stderr.write(f"{record.levelname} {stamp} [ucm-adapt] {message}\n")
        except (OSError, ValueError):
            self.handleError(record)


def configure() -> None:
    """Take the level from the environment, and log to stderr unless the host set a handler."""
    for variable in _LEVEL_VARIABLES:
        if name := os.environ.get(variable, "").strip():
            if name.lower() not in _LEVELS:
                raise ConfigError(f"{variable}={name!r}: expected one of {', '.join(_LEVELS)}")
            logger.setLevel(_LEVELS[name.lower()])
            break
    else:
        logger.setLevel(logger.level or logging.INFO)
    # A logging configuration turns off the loggers that exist and that it does not name, and
    # whether ours exists by then depends on the engine's release and on how it starts a process.
    logger.disabled = False
    if not logger.hasHandlers():
        use_stderr()


def use_stderr() -> None:
    """Pass over the root logger's handlers, which would not name us."""
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.propagate = False


class ThrottledWarning:
    """One kind of warning, logged at most once an interval with the number held back."""

    def __init__(self, interval_s: float = 10.0) -> None:
        self._interval_s = interval_s
        self._quiet_until = 0.0
        self._held_back = 0

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if now < self._quiet_until:
            self._held_back += 1
            return
        more = f" (and {self._held_back} more since the last warning)" if self._held_back else ""
        logger.warning("%s%s", message, more)
        self._quiet_until = now + self._interval_s
        self._held_back = 0
