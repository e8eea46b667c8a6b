"""Runs a generator in a child process, so that a hang or a crash becomes an error to report.

A thread would not do, because a process cannot exit while one of its threads is stuck in a mount or
a driver. For the same reason the child passes its results through files. If it held a pipe open,
whoever reads that pipe would be stuck with it.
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
    """The child process crashed or timed out. The message says how."""


class ChildTimeoutError(ChildError):
    """The child process did not yield its next result in time."""


def results(generator: str, *arguments: object, timeout_s: float) -> Iterator[Any]:
    """Calls `generator` with `arguments` in a child process, and yields what it yields.

    `generator` is a name such as `package.module:function`. The timeout applies to each result
    separately. A `UcmError` in the child is raised again here, and any other failure raises
    `ChildError`.
    """
    with tempfile.TemporaryDirectory(prefix="ucm-adapt-doctor-") as scratch:
        Path(scratch, "call").write_bytes(pickle.dumps((generator, arguments)))
        log = Path(scratch, "log")
        with log.open("wb") as output:
            # Inherited descriptors stay open, because an argument may be a path such as /dev/fd/63,
            # which a shell's `<(...)` gives.
            process = subprocess.Popen(
                python_command("ucm_adapt.tools.doctor.child", scratch),
                stdout=output,
                stderr=output,
                close_fds=False,
                start_new_session=True,
            )
        try:
            yield from _collect(process, Path(scratch), timeout_s)
        finally:
            terminate(process, _CLEAN_UP_S)
        if process.returncode:
            log_lines = log.read_text(errors="replace").strip().split("\n")
            cause = next((line for line in reversed(log_lines) if "Error" in line), log_lines[-1])
            ending = describe_exit(process.returncode)
            raise ChildError(f"{ending}: {cause}" if cause else ending)


def python_command(module: str, *arguments: object) -> list[str]:
    """Returns the command that runs `module` with this process's `sys.path`.

    `python -m` would put the working directory first, where a user's directory named `vllm` would
    hide the installed package.
    """
    code = f"import runpy, sys; sys.path[:] = {sys.path!r}; "
    code += f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", code, *map(str, arguments)]


def terminate(process: subprocess.Popen[bytes], grace_s: float) -> None:
    """Sends SIGTERM to a session leader, and after at most `grace_s` kills its process group.

    A process that is stuck in the kernel cannot be killed, and is left behind.
    """
    process.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_CLEAN_UP_S)


def describe_exit(status: int) -> str:
    """Describes a `Popen.returncode`, which is negative if a signal ended the process."""
    if status < 0:
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}"


def _collect(process: subprocess.Popen[bytes], scratch: Path, timeout_s: float) -> Iterator[Any]:
    """Yields the results that the child writes to the files `0`, `1` and so on in `scratch`."""
    count, deadline = 0, time.monotonic() + timeout_s
    while True:
        # The exit is checked before the file, so that a last result cannot be missed.
        has_ended = process.poll() is not None
        if (file := scratch / str(count)).exists():
            if isinstance(result := pickle.loads(file.read_bytes()), UcmError):
                raise result
            yield result
            count, deadline = count + 1, time.monotonic() + timeout_s
        elif has_ended:
            return
        elif time.monotonic() > deadline:
            raise ChildTimeoutError(f"it gave no answer in {timeout_s:g} s")
        else:
            time.sleep(_POLL_S)


def _run(generator: str, arguments: tuple[object, ...]) -> Iterator[object]:
    try:
        yield from pkgutil.resolve_name(generator)(*arguments)
    except UcmError as error:
        yield error


def _main(scratch: Path) -> None:
    """The child's entry point. Each result is renamed into place, so it is never read in part."""
    # SIGTERM raises KeyboardInterrupt, so that temporary files on a slow mount are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for count, result in enumerate(_run(*pickle.loads((scratch / "call").read_bytes()))):
        (scratch / "partial").write_bytes(pickle.dumps(result))
        (scratch / "partial").rename(scratch / str(count))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
