"""An engine's server on loopback, for as long as the trial needs it."""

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

# A first start, and a first request, may compile kernels.
_START_S = 600
_REQUEST_S = 300
_SHUTDOWN_S = 30
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .+|\berror: .+")


class StartError(UcmError):
    """The server did not come up."""


@contextlib.contextmanager
def serving(command: Sequence[str], variables: Mapping[str, str], log: Path) -> Iterator[Client]:
    """Leaves no process behind. Unless an error ends it, the server may finish its saves."""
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
    grace = 0
    try:
        _await_start(process, client, log)
        yield client
        grace = _SHUTDOWN_S
    finally:
        child.end(process, grace)


def _await_start(process: subprocess.Popen[bytes], client: Client, log: Path) -> None:
    deadline = time.monotonic() + _START_S
    while not client.is_healthy():
        if (status := process.poll()) is not None:
            raise StartError(f"{child.how_it_ended(status)}{_cause(log)}")
        if time.monotonic() > deadline:
            raise StartError(f"it was not ready in {_START_S} s{_cause(log)}")
        time.sleep(0.25)


def _cause(log: Path) -> str:
    """The last error, but for those in which a parent process only points at its child's."""
    errors = _ERROR.findall(log.read_text(errors="replace"))
    causes = [error for error in errors if "root cause" not in error] or errors
    return f": {causes[-1].strip()}" if causes else ""


def _unused_port() -> int:
    """Below those that the kernel deals out, one of which the engine could take meanwhile."""
    for _ in range(100):
        with socket.socket() as unused:
            try:
                unused.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000)))
            except OSError as error:
                refusal = error
            else:
                return port
    raise StartError(f"cannot listen on loopback: {refusal.strerror}")
