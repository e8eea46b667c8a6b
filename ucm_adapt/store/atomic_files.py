"""Writes the small files of a storage directory: manifests, markers and the policy state.

They are written as the native store writes a block. A reader sees a whole file or none, the
directory's group can use the file, and nothing lands on the disk beneath a mount that has gone.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.store import _native


def watch_mount(root: str) -> _native.Mount:
    """Remember which file system is mounted at `root`, for as long as the result is referenced.

    During that time `publish` fails if the file system is unmounted, where it would otherwise write
    to the disk beneath. An open store watches its `storage_backends` in the same way.
    """
    return _native.Mount(os.fsencode(root))


def publish(root: str, path: Path, data: bytes) -> None:
    """Write `data` to a temporary file, and rename that to `path`, which lies under `root`."""
    target = path.relative_to(root)
    temporary = target.with_name(f".tmp-{secrets.token_hex(16)}")
    # Every call below is relative to this descriptor, which keeps referring to the mounted file
    # system even if that is unmounted meanwhile.
    root_fd = watch_mount(root).open()
    try:
        for directory in reversed(target.parents[:-1]):
            with contextlib.suppress(FileExistsError):
                os.mkdir(directory, dir_fd=root_fd)
                _share_with_group(root_fd, directory, 0o2770)
        try:
            with open(temporary, "wb", opener=functools.partial(_create, root_fd)) as file:
                file.write(data)
            _share_with_group(root_fd, temporary, 0o660)
            os.rename(temporary, target, src_dir_fd=root_fd, dst_dir_fd=root_fd)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=root_fd)
    finally:
        os.close(root_fd)


def _create(root_fd: int, name: str, flags: int) -> int:
    return os.open(name, flags, 0o600, dir_fd=root_fd)


def _share_with_group(root_fd: int, name: Path, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=root_fd)
    except OSError as error:
        logger.warning("other users may be unable to share this store: %s", error)
