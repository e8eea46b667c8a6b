"""Whether the pages at hand mean what their hashes and our namespace say."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.activation import is_active
from ucm_adapt.log import logger
from ucm_adapt.sglang.namespace import fields as namespace
from ucm_adapt.sglang.startup import support

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

_NOTED_WITHIN_S = 1.0


class Sharing:
    def __init__(self, scheduler: Scheduler, controller: HiCacheController, weights: str) -> None:
        self._scheduler = scheduler
        self._controller = controller
        self._weights = weights
        self._is_patched = is_active("sglang")
        self._has_ended = False
        self._lock = threading.Lock()
        self._checked_for: threading.Thread | None = None

    def end(self) -> None:
        """The weights are no longer those of the namespace."""
        if not self._has_ended:
            logger.warning("the weights have changed: this server bypasses the store from now on")
        self._has_ended = True

    def recheck(self) -> None:
        """For when the weights may have changed."""
        if not self._has_ended and namespace.fingerprint(self._scheduler) != self._weights:
            self.end()

    def allows(self) -> bool:
        """Call it on one of SGLang's storage threads."""
        if not self._is_patched:
            self._check_weights()
            if not support.HASHES_SALTS and self._is_salted():
                return False
        return not self._has_ended

    def _check_weights(self) -> None:
        """An update ends with a flush, which starts new storage threads."""
        with self._lock:
            current = self._controller.backup_thread
            if current is not self._checked_for:
                self.recheck()
                self._checked_for = current

    def _is_salted(self) -> bool:
        """SGLang does not pass us the operation that it is working on, so read it off the stack."""
        from sglang.srt.managers.cache_controller import StorageOperation
        from sglang.srt.mem_cache.radix_cache import RadixKey

        if (operation := enclosing(StorageOperation, "operation")) is None:
            return True
        if isinstance(key := operation.token_ids, RadixKey):
            return (key.extra_key, key.cache_salt) != (None, None)
        # A save from the unified tree, which notes its node just after it has queued it.
        tree: UnifiedRadixCache = self._scheduler.tree_cache
        deadline = time.monotonic() + _NOTED_WITHIN_S
        while (noted := tree.ongoing_backup.get(operation.id)) is None:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.001)
        return bool(tree.tree_core.prefetch_anchor_info(noted[0]) != (None, None))
