"""Which mount a path is on. The kernel's table answers even while that mount does not."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

TABLE = Path("/proc/self/mountinfo")


class Mount(NamedTuple):
    point: str
    kind: str
    source: str
    options: tuple[str, ...]


def mount_of(path: str) -> Mount | None:
    """`path` is absolute, and no link in it is followed. In a chroot there may be no answer."""
    mounts = map(_parse, os.fsdecode(TABLE.read_bytes()).rstrip("\n").split("\n"))
    above = [mount for mount in mounts if Path(path).is_relative_to(mount.point)]
    # Of several mounts on one point, the last hides the others.
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def _parse(line: str) -> Mount:
    own, _, shared = line.partition(" - ")
    point, options = own.split(" ")[4:6]
    kind, source, more_options = shared.split(" ", 2)
    listed = dict.fromkeys(f"{options},{more_options}".split(","))
    if "ro" in listed:
        listed.pop("rw", None)
    return Mount(_unescaped(point), kind, _unescaped(source), tuple(listed))


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text)
