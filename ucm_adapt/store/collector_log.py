"""Logs what a store's collector does, and warns of a disk that is too small for the capacity."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ucm_adapt.log import logger
from ucm_adapt.sizes import GIB
from ucm_adapt.store.options import StoreConfig
from ucm_adapt.store.stats import CollectorStats

LOG_EVERY_S = 60.0
# The first looks come quickly, so that the warning is among the lines of the start-up.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0


class CollectorLog:
    """Watches the counters on a thread of its own, because an idle engine makes no call for it.

    It does nothing for a store that removes no files.
    """

    def __init__(self, config: StoreConfig, read: Callable[[], CollectorStats]) -> None:
        self._config = config
        self._read = read
        self._closing = threading.Event()
        self._logged = CollectorStats()
        self._has_warned = False
        expires = config.max_age_hours and config.sweeps
        if config.storage_backends and (config.capacity_bytes or expires):
            threading.Thread(target=self._run, name="ucm-collector-log", daemon=True).start()

    def close(self) -> None:
        """Have the thread log what is left, and end."""
        self._closing.set()

    def _run(self) -> None:
        pause, quiet_until, closing = _FIRST_PAUSE_S, 0.0, False
        while not closing:
            closing = self._closing.wait(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_S)
            stats = self._read()
            self._warn_of_small_disk(stats)
            if (closing or time.monotonic() >= quiet_until) and self._log_removals(stats):
                quiet_until = time.monotonic() + LOG_EVERY_S

    def _warn_of_small_disk(self, stats: CollectorStats) -> None:
        if self._has_warned or not 0 < stats.disk_limit_bytes < self._config.capacity_bytes:
            return
        self._has_warned = True
        logger.warning(
            "the disk or quota of %s has room for a store of only %s, but posix_capacity_gb is %g; "
            "the store evicts to fit, so lower the setting or free some space. If the disk has "
            "room and no quota, mend the server or directory whose write was refused instead",
            ", ".join(self._config.storage_backends),
            *(_gibibytes(stats.disk_limit_bytes), self._config.posix_capacity_gb),
        )

    def _log_removals(self, stats: CollectorStats) -> bool:
        """Logs what has been removed since the last line, and returns whether there was any."""
        before, self._logged = self._logged, stats
        if evicted := stats.evicted_files - before.evicted_files:
            logger.info(
                "evicted %d files (%s) to keep the store within %s, which is %s",
                *(evicted, _gibibytes(stats.evicted_bytes - before.evicted_bytes)),
                _gibibytes(stats.limit_bytes),
                "all that the disk has room for" if stats.disk_limit_bytes else "its capacity",
            )
        if expired := stats.expired_files - before.expired_files:
            logger.info("removed %d files that were unused for max_age_hours", expired)
        return bool(evicted or expired)


def _gibibytes(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / GIB:.3g} GiB"
