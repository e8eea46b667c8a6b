"""Runs a function in a forked process.

The child inherits the parent's imports, which saves time, but no state from an earlier engine.
"""

import os
import pickle
import signal
import sys
import tempfile
import traceback

from ucm_adapt.errors import UnsupportedError

_LIMIT_S = 900


class Failure(Exception):
    """The function raised an exception, or its process died."""


class Refusal(Failure):
    """The function raised ucm-adapt's `UnsupportedError`."""


def forked(log, function, *arguments):
    """Return the function's result, and append what it prints to the file `log`."""
    sys.stdout.flush()
    with tempfile.TemporaryFile() as channel:
        if not (child := os.fork()):
            try:
                _write_to(log)
                signal.alarm(_LIMIT_S)
                pickle.dump(_outcome(function, arguments), channel)
                for stream in (channel, sys.stdout, sys.stderr):
                    stream.flush()
                os._exit(0)
            finally:
                os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise Failure(f"its process ended with status {status}")
        channel.seek(0)
        outcome = pickle.load(channel)
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


def _write_to(log):
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _outcome(function, arguments):
    try:
        return function(*arguments)
    except UnsupportedError as error:
        return Refusal(str(error))
    except Exception as error:  # noqa: BLE001 (the parent raises it)
        traceback.print_exc()
        return Failure(f"{type(error).__name__}: {error}")
