"""Runs a generator in a child process, so that its hang or crash is an error that we can report.

A thread would not do, since a process cannot end while one is stuck in a mount or a driver. For
the same reason the child writes to files, and holds no pipe that someone waits on.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ucm_adapt.errors import UcmError

_POLL_S = 0.02
_CLEAN_UP_S = 2.0


class ChildError(UcmError):
    """The child gave no result. The message says why."""


class SilenceError(ChildError):
    """The child took too long over one result."""


def results(generator: str, *arguments: object, patience: float) -> Iterator[Any]:
    """What `generator`, as in `package.module:name`, yields. Each result may take `patience` s.

    A `UcmError` is raised here as it was there, and any other end as a `ChildError`.
    """
    with tempfile.TemporaryDirectory(prefix="ucm-adapt-doctor-") as scratch:
        Path(scratch, "call").write_bytes(pickle.dumps((generator, arguments)))
        log = Path(scratch, "log")
        with log.open("wb") as output:
            # Inherited descriptors stay open, since an argument may name one: /dev/fd/63.
            process = subprocess.Popen(
                python("ucm_adapt.tools.doctor.child", scratch),
                stdout=output,
                stderr=output,
                close_fds=False,
                start_new_session=True,
            )
        try:
            yield from _collect(process, Path(scratch), patience)
        finally:
            end(process, _CLEAN_UP_S)
        if process.returncode:
            said = log.read_text(errors="replace").strip().split("\n")
            cause = next((line for line in reversed(said) if "Error" in line), said[-1])
            raise ChildError(": ".join(filter(None, [how_it_ended(process.returncode), cause])))


def python(module: str, *arguments: object) -> list[str]:
    """The command that runs a module, which no directory of the user's can then shadow."""
    code = f"import runpy, sys; sys.path[:] = {sys.path!r}; "
    code += f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", code, *map(str, arguments)]


def end(process: subprocess.Popen[bytes], grace: float) -> None:
    """End a process that leads a session, and its children. One that is stuck is left behind."""
    process.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_CLEAN_UP_S)


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}"


def _collect(process: subprocess.Popen[bytes], scratch: Path, patience: float) -> Iterator[Any]:
    count, deadline = 0, time.monotonic() + patience
    while True:
        has_ended = process.poll() is not None
        if (file := scratch / str(count)).exists():
            if isinstance(result := pickle.loads(file.read_bytes()), UcmError):
                raise result
            yield result
            count, deadline = count + 1, time.monotonic() + patience
        elif has_ended:
            return
        elif time.monotonic() > deadline:
            raise SilenceError(f"it gave no answer in {patience:g} s")
        else:
            time.sleep(_POLL_S)


def _run(generator: str, arguments: tuple[object, ...]) -> Iterator[object]:
    try:
        yield from pkgutil.resolve_name(generator)(*arguments)
    except UcmError as error:
        yield error


def _main(scratch: Path) -> None:
    # SIGTERM unwinds as Ctrl-C does, so that a slow mount is left without our files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for count, result in enumerate(_run(*pickle.loads((scratch / "call").read_bytes()))):
        (scratch / "partial").write_bytes(pickle.dumps(result))
        (scratch / "partial").rename(scratch / str(count))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
