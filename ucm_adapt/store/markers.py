"""Checks at start-up that two processes see the same storage directories.

Each worker writes an empty marker file with a random name, and the scheduler removes it. If the
scheduler finds no such file, the same path leads to different disks in the two processes, and the
scheduler's lookups would never find that worker's blocks.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.store import names
from ucm_adapt.store.atomic_files import publish
from ucm_adapt.store.options import StoreConfig
from ucm_adapt.store.storage_calls import call_on_roots


def write_markers(config: StoreConfig) -> dict[str, str]:
    """Write a marker in each directory that allows it. Returns the file's path by directory."""
    marker = Path(names.FORMAT_2.top, f"mark-{secrets.token_hex(16)}")

    def write(root: str) -> None:
        publish(root, root / marker, b"")

    markers = {}
    for root, result in call_on_roots(config, write):
        if error := result.exception():
            logger.warning("cannot write to %s, so it can only serve hits: %s", root, error)
        else:
            markers[root] = str(root / marker)
    return markers


def collect_markers(config: StoreConfig, markers: Mapping[str, str]) -> list[str]:
    """Remove another process's markers. Returns the directories in which a marker is missing."""

    def remove(root: str) -> None:
        if root in markers:
            Path(markers[root]).unlink()

    missing = [root for root in markers if root not in config.storage_backends]
    for root, result in call_on_roots(config, remove):
        error = result.exception()
        if isinstance(error, FileNotFoundError):
            missing.append(root)
        elif error:
            logger.warning("cannot remove a start-up mark from %s: %s", root, error)
    return missing
