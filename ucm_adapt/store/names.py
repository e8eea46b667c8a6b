"""The names of the store's files and directories, and safe ways to list and open them.

docs/format.md is the specification, and store/src/format/names.h has the same names for C++.
Other processes may remove any file at any time, and a stranger's file may have one of our names.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

# A chunk's path is ROOT/ucm-adapt-v2/NAMESPACE/FAN/CHUNK, and in format 1 a block's path is
# ROOT/ucm-adapt-v1/NAMESPACE/FAN/BLOCK.
MANIFEST = "manifest.json"
POLICY_STATE = "lessons"
NAMESPACE = re.compile(r"[0-9a-f]{32}")
FAN = re.compile(r"[0-9a-f]{3}")  # A fan-out directory: the first three digits of a hash.
_NUMBER = r"(0|[1-9][0-9]{0,8})"
BLOCK = re.compile(rf"([0-9a-f]{{64}})\.{_NUMBER}\.{_NUMBER}")  # HASH.GROUP.SHARD
CHUNK = re.compile(rf"{BLOCK.pattern}\.([0-9a-f]{{16}})")  # HASH.GROUP.SHARD.OWNER
TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{32}")
# A temporary file of this age has lost its writer. An hour is far longer than any write takes, and
# than the skew between hosts' clocks.
ABANDONED_AFTER_NS = 3600 * 10**9


class Format(NamedTuple):
    """Where the files of one stored format are, and what they are called."""

    number: int
    top: str  # The directory, in a root, that has the format's namespaces.
    file_name: re.Pattern[str]
    noun: str  # What one of those files holds.


FORMAT_1 = Format(1, "ucm-adapt-v1", BLOCK, "block")
FORMAT_2 = Format(2, "ucm-adapt-v2", CHUNK, "chunk")
FORMATS = (FORMAT_2, FORMAT_1)
TOP = FORMAT_1.top


def directories(parent: Path, name: re.Pattern[str]) -> list[Path]:
    """The directories in `parent` whose names match. A symbolic link is never one of ours."""
    return sorted(
        Path(entry.path)
        for entry in entries(parent)
        if name.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
    )


def entries(directory: Path) -> list[os.DirEntry[str]]:
    """The entries of a directory, or none if the directory has been removed."""
    try:
        return list(os.scandir(directory))
    except OSError as error:
        if is_gone(error):
            return []
        raise


def open_regular(path: str | Path) -> BinaryIO:
    """Open a regular file. A link is not followed and a pipe is not waited for: both raise."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return open(descriptor, "rb")


def is_gone(error: OSError) -> bool:
    """Whether the error means that the file was removed, which NFS can report as ESTALE."""
    return error.errno in (errno.ENOENT, errno.ESTALE)
