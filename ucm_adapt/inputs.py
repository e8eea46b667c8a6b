"""Reads the files that users name, within limits, since one may be a pipe or an endless device."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The limit for a file of settings is the most that a Kubernetes ConfigMap can hold.
MAX_SETTINGS_BYTES = 1 << 20
STANDARD_INPUT = 0  # The descriptor, which the functions below accept in place of a path.

# How long a named pipe may go without a writer.
_WRITER_TIMEOUT_MS = 2000
# For each key, the TOML parser walks every part of its table's dotted name again. Its time is
# therefore quadratic, and TOML needs tighter limits.
_MAX_TOML_BYTES = 64 << 10
_MAX_TOML_DOTS = 200  # In one line.
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,30})://")


def url_scheme(text: str) -> str | None:
    """Return "s3" for "s3://bucket/kv", or None if the text is not a URL.

    Messages show only the scheme, because the rest of a URL can hold a password.
    """
    found = _SCHEME.match(text)
    return found[1].lower() if found else None


@contextlib.contextmanager
def open_input(path: str | os.PathLike[str] | int) -> Iterator[io.BufferedReader]:
    """Open a file for reading. A descriptor, such as `STANDARD_INPUT`, is left open afterwards.

    Raises `OSError` as `open` does. It also raises for a named pipe that gets no writer, on which
    `open` would wait for ever.
    """

    def without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    source = os.dup(path) if isinstance(path, int) else os.path.expanduser(path)
    with open(source, "rb", opener=without_waiting) as file:
        os.set_blocking(file.fileno(), True)
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            poller = select.poll()
            poller.register(file, select.POLLIN)
            # If the poll times out, `peek` tells the two causes apart. It waits for a writer that
            # is only slow, and returns nothing at once if no writer has the pipe open.
            if not poller.poll(_WRITER_TIMEOUT_MS) and not file.peek(1):
                raise OSError(errno.EPIPE, "it is a pipe, and nothing writes to it")
        yield file


def read_settings(path: str | os.PathLike[str] | int) -> bytes:
    """Read a whole file of settings. Raises `OSError`, with the reason in its `strerror`."""
    with open_input(path) as file:
        data = file.read(MAX_SETTINGS_BYTES + 1)
    if len(data) > MAX_SETTINGS_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
    return data


def is_deeper(value: object, levels: int) -> bool:
    """Whether a JSON value has more than `levels` levels of lists and mappings. `[[1]]` has 2."""
    # This goes level by level and not by recursion, which a deep value would overflow.
    inner = [value]
    for _ in range(levels):
        inner = [
            item
            for outer in inner
            if isinstance(outer, (list, dict))
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, (list, dict))
        ]
    return bool(inner)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises `OSError` if the file is unreadable, and `ValueError` if invalid or past a limit."""
    if len(data := read_settings(path)) > _MAX_TOML_BYTES:
        raise ValueError(f"it is larger than TOML's limit of {_MAX_TOML_BYTES >> 10} KiB")
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if any(line.count(".") > _MAX_TOML_DOTS for line in text.split("\n")):
        raise ValueError(f"a line has more than the limit of {_MAX_TOML_DOTS} dots")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("the values are nested too deeply") from None
