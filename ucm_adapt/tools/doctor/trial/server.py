"""Runs an engine's server on loopback for the duration of a `with` block."""

from __future__ import annotations

import contextlib
import re
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ucm_adapt.errors import UcmError
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.verify.client import Client

# The timeouts are long, because the first start and the first request may compile kernels.
_START_S = 600
_REQUEST_S = 300
_SHUTDOWN_S = 30
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .+|\berror: .+")


class StartError(UcmError):
    """The server exited or timed out before it became healthy."""


@contextlib.contextmanager
def serving(command: Sequence[str], variables: Mapping[str, str], log: Path) -> Iterator[Client]:
    """Starts a server, and yields a client once it is healthy. No process is left behind.

    If the block ends without an error, the server gets time to finish its saves before it is
    killed.
    """
    port = _unused_port()
    client = Client(f"http://127.0.0.1:{port}", None, None, _REQUEST_S, use_proxies=False)
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=log.parent,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    grace_s = 0
    try:
        _await_start(process, client, log)
        yield client
        grace_s = _SHUTDOWN_S
    finally:
        child.terminate(process, grace_s)


def _await_start(process: subprocess.Popen[bytes], client: Client, log: Path) -> None:
    deadline = time.monotonic() + _START_S
    while not client.is_healthy():
        if (status := process.poll()) is not None:
            raise StartError(f"{child.describe_exit(status)}{_logged_error(log)}")
        if time.monotonic() > deadline:
            raise StartError(f"it was not ready in {_START_S} s{_logged_error(log)}")
        time.sleep(0.25)


def _logged_error(log: Path) -> str:
    """Returns the last error in the log, after `: `, or "" if there is none.

    vLLM's parent process ends with "See root cause above", which is skipped for the real cause.
    """
    errors = _ERROR.findall(log.read_text(errors="replace"))
    causes = [error for error in errors if "root cause" not in error] or errors
    return f": {causes[-1].strip()}" if causes else ""


def _unused_port() -> int:
    """Returns a free port below the kernel's ephemeral range.

    A port within that range could be given to one of the engine's own sockets before the server
    binds it.
    """
    for _ in range(100):
        with socket.socket() as unused:
            try:
                unused.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000)))
            except OSError as error:
                last_error = error
            else:
                return port
    raise StartError(f"cannot listen on loopback: {last_error.strerror}")
