"""Finds the mount that a path is on, from the kernel's table.

The table can be read even while the mount itself hangs.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

TABLE = Path("/proc/self/mountinfo")


class Mount(NamedTuple):
    """One line of the table. `kind` is the type of file system, such as `ext4` or `nfs4`."""

    point: str
    kind: str
    source: str
    options: tuple[str, ...]


def mount_of(path: str) -> Mount | None:
    """Returns the mount of an absolute path, without following any link in the path.

    In a chroot, the table may have no mount that contains the path.
    """
    mounts = map(_parse, os.fsdecode(TABLE.read_bytes()).rstrip("\n").split("\n"))
    containing = [mount for mount in mounts if Path(path).is_relative_to(mount.point)]
    # The longest mount point wins. Of several mounts on the same point, the last hides the others.
    return max(reversed(containing), key=lambda mount: len(mount.point), default=None)


def _parse(line: str) -> Mount:
    """Parses a line of /proc/self/mountinfo, whose fields proc(5) describes."""
    per_mount, _, per_file_system = line.partition(" - ")
    point, options = per_mount.split(" ")[4:6]
    kind, source, more_options = per_file_system.split(" ", 2)
    listed = dict.fromkeys(f"{options},{more_options}".split(","))
    if "ro" in listed:
        listed.pop("rw", None)
    return Mount(_unescaped(point), kind, _unescaped(source), tuple(listed))


def _unescaped(text: str) -> str:
    """Undoes the kernel's octal escapes, such as the one for a space in a path."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text)
