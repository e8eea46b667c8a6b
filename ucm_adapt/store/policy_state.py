"""Keeps what the learned policy knows in a file, on a thread that nothing waits for."""

from __future__ import annotations

import threading
from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.store import _native, atomic_files, names

# An engine is often killed with no time to close its store.
SAVE_EVERY_S = 60.0
_LARGEST_FILE = 1 << 20


class Keeper:
    """Does nothing without both `lessons` and a `root`. Of several writers, the last one wins."""

    def __init__(self, lessons: _native.Lessons | None, root: str | None) -> None:
        self._lessons = lessons
        self._root = root
        self._mount = None if root is None else atomic_files.watch_mount(root)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, namespace: bytes) -> None:
        """The first namespace in use has the file. A later one serves the same clients."""
        if self._thread is None and self._lessons is not None and self._root is not None:
            arguments = (self._lessons, self._root, namespace)
            self._thread = threading.Thread(
                target=self._run, args=arguments, name="ucm-lessons", daemon=True
            )
            self._thread.start()

    def close(self, timeout: float) -> None:
        """Saves once more, and waits that long for it."""
        self._closing.set()
        if self._thread is not None and timeout > 0:
            self._thread.join(timeout)

    def _run(self, lessons: _native.Lessons, root: str, namespace: bytes) -> None:
        path = Path(root, names.TOP, namespace.hex(), names.POLICY_STATE)
        if problem := _restore(lessons, path):
            logger.warning(
                "the cache policy starts afresh, since it cannot use %s: %s", path, problem
            )
        closing = failing = False
        while not closing:
            closing = self._closing.wait(SAVE_EVERY_S)
            try:
                if snapshot := lessons.take_snapshot():
                    atomic_files.publish(root, path, snapshot)
                    failing = False
            except OSError as error:
                if not failing:
                    logger.warning(
                        "cannot save what the cache policy has learned in %s: %s; "
                        "cache_policy_directory names another place",
                        *(root, error.strerror),
                    )
                failing = True


def _restore(lessons: _native.Lessons, path: Path) -> str | None:
    """Returns what is wrong with the file, if there is one."""
    try:
        with names.open_regular(path) as file:
            snapshot = file.read(_LARGEST_FILE)
    except OSError as error:
        return None if names.is_gone(error) else error.strerror
    if not lessons.restore(snapshot):
        return "it is damaged, or of another format"
    logger.info("the cache policy goes on from %s", path)
    return None
