"""Opens the files that users name. Any of them may be a pipe or a device, and may never end."""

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

# The most that a Kubernetes ConfigMap can hold.
MAX_SETTINGS_BYTES = 1 << 20
STANDARD_INPUT = 0

_WRITER_PATIENCE_MS = 2000
# The TOML parser goes through every part of a dotted name again for each key beneath it.
_MAX_TOML_BYTES = 64 << 10
_MAX_TOML_DOTS = 200  # in a line
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,30})://")


def url_scheme(text: str) -> str | None:
    """`s3` for `s3://bucket/kv`. Messages name this alone, since a URL can hold a password."""
    found = _SCHEME.match(text)
    return found[1].lower() if found else None


@contextlib.contextmanager
def open_input(path: str | os.PathLike[str] | int) -> Iterator[io.BufferedReader]:
    """Raises OSError as `open` does, and also for a named pipe that gets no writer.

    A descriptor, such as `STANDARD_INPUT`, is left open.
    """

    def without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    source = os.dup(path) if isinstance(path, int) else os.path.expanduser(path)
    with open(source, "rb", opener=without_waiting) as file:
        os.set_blocking(file.fileno(), True)
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            poller = select.poll()
            poller.register(file, select.POLLIN)
            # A read waits for a writer that is slow, and ends at once if there is none.
            if not poller.poll(_WRITER_PATIENCE_MS) and not file.peek(1):
                raise OSError(errno.EPIPE, "it is a pipe, and nothing writes to it")
        yield file


def read_settings(path: str | os.PathLike[str] | int) -> bytes:
    """The whole of a small file. Raises OSError, with the reason in its `strerror`."""
    with open_input(path) as file:
        data = file.read(MAX_SETTINGS_BYTES + 1)
    if len(data) > MAX_SETTINGS_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
    return data


def is_deeper(value: object, levels: int) -> bool:
    """Whether the lists and mappings of a JSON value are nested more than so many levels."""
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
    """Raises OSError if the file cannot be read, and ValueError if it is no TOML for us."""
    if len(data := read_settings(path)) > _MAX_TOML_BYTES:
        raise ValueError(f"it is larger than TOML's limit of {_MAX_TOML_BYTES >> 10} KiB")
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if any(line.count(".") > _MAX_TOML_DOTS for line in text.split("\n")):
        raise ValueError(f"a line has more than the limit of {_MAX_TOML_DOTS} dots")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("the values are nested too deeply") from None
