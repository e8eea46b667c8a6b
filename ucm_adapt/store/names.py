"""The names of the store's files and directories. docs/format.md is the specification."""

from __future__ import annotations

import errno
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO

TOP = "ucm-adapt-v1"
MANIFEST = "manifest.json"
POLICY_STATE = "lessons"
NAMESPACE = re.compile(r"[0-9a-f]{32}")
FAN = re.compile(r"[0-9a-f]{3}")
_NUMBER = r"(0|[1-9][0-9]{0,8})"
BLOCK = re.compile(rf"([0-9a-f]{{64}})\.{_NUMBER}\.{_NUMBER}")
TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{32}")
# A temporary file's age: far longer than any write, and than the skew between hosts' clocks.
ABANDONED_AFTER_NS = 3600 * 10**9


def directories(parent: Path, name: re.Pattern[str]) -> list[Path]:
    """Those of ours in `parent`, which may have been removed meanwhile. A link is never ours."""
    return sorted(
        Path(entry.path)
        for entry in entries(parent)
        if name.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
    )


def entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except OSError as error:
        if is_gone(error):
            return []
        raise


def open_regular(path: str | Path) -> BinaryIO:
    """Follows no link, and waits for no pipe, that has one of our names."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return open(descriptor, "rb")


def is_gone(error: OSError) -> bool:
    """NFS calls a file that was removed stale."""
    return error.errno in (errno.ENOENT, errno.ESTALE)
