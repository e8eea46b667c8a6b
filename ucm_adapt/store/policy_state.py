"""Keeps the state of the learned cache policy in a file, so that it outlasts a restart."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.store import _native, atomic_files, names
from ucm_adapt.store.address import ChunkPartition, Partition

# The state is saved periodically, because an engine is often killed before it can close its store.
SAVE_EVERY_S = 60.0
_MAX_FILE_BYTES = 1 << 20


def path_of(root: str, stored_as: names.Format, namespace: bytes) -> Path:
    """The path of a namespace's policy file."""
    return Path(root, stored_as.top, namespace.hex(), names.POLICY_STATE)


class PolicyStateFile:
    """Restores and saves the policy state on a background thread, which no request waits for.

    It does nothing if `state` or `root` is None. All the workers of a namespace write the same
    file, and the last writer wins.
    """

    def __init__(self, state: _native.PolicyState | None, root: str | None) -> None:
        self._state = state
        self._root = root
        # This reference keeps saves off the disk beneath `root` if its mount goes.
        self._mount = None if root is None else atomic_files.watch_mount(root)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, partition: Partition | ChunkPartition, format_1: bytes | None = None) -> None:
        """Start the thread, with the file in this partition's namespace. Later calls do nothing.

        While that file does not exist, the state comes from the format-1 namespace `format_1`.
        A server that moves to another namespace still has the same clients, so its state remains
        valid and stays in the first file.
        """
        if self._thread is None and self._state is not None and self._root is not None:
            stored_as = names.FORMAT_2 if isinstance(partition, ChunkPartition) else names.FORMAT_1
            paths = [path_of(self._root, stored_as, partition[0])]
            if format_1 is not None:
                paths.append(path_of(self._root, names.FORMAT_1, format_1))
            arguments = (self._state, self._root, paths)
            self._thread = threading.Thread(
                target=self._run, args=arguments, name="ucm-policy-state", daemon=True
            )
            self._thread.start()

    def close(self, timeout: float) -> None:
        """Have the thread save once more and end. Wait for that for at most `timeout` seconds."""
        self._closing.set()
        if self._thread is not None and timeout > 0:
            self._thread.join(timeout)

    def _run(self, state: _native.PolicyState, root: str, paths: Sequence[Path]) -> None:
        """Restores the first of `paths` that exists, and then keeps saving to `paths[0]`."""
        path = paths[0]
        source = next(filter(os.path.lexists, paths), path)
        if problem := _restore(state, source):
            logger.warning(
                "the cache policy starts afresh, since it cannot use %s: %s", source, problem
            )
        closing = failing = False
        while not closing:
            closing = self._closing.wait(SAVE_EVERY_S)
            try:
                if snapshot := state.take_snapshot():
                    atomic_files.publish(root, path, snapshot)
                    failing = False
            except OSError as error:
                if not failing:
                    logger.warning(
                        "cannot save what the cache policy has learned in %s: %s; "
                        "cache_policy_directory names another place",
                        *(root, error.strerror),
                    )
                failing = True  # Only the first failure in a row is logged.


def _restore(state: _native.PolicyState, path: Path) -> str | None:
    """Load the file into `state`. Returns why it is unusable, or None if it loaded or is absent."""
    try:
        with names.open_regular(path) as file:
            snapshot = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        return None if names.is_gone(error) else error.strerror
    if not state.restore(snapshot):
        return "it is damaged, or of another format"
    logger.info("the cache policy goes on from %s", path)
    return None
