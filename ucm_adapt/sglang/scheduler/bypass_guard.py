"""Keeps SGLang's storage threads from the store when a page's key would not describe its KV.

A page's key is our namespace and SGLang's page hash. The namespace stops describing the KV when the
weights change. The hash does not describe it if the request has a salt that the release leaves out.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from ucm_adapt.compat.activation import is_active
from ucm_adapt.log import logger
from ucm_adapt.sglang.namespace.fingerprint import has_fingerprint
from ucm_adapt.sglang.runtime.operations import current_operation
from ucm_adapt.sglang.startup import support

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController, StorageOperation
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

# How long a save waits for the scheduler's thread to record which node the save belongs to.
_NODE_TIMEOUT_S = 1.0


class BypassGuard:
    """Says whether a storage call may use the store.

    With the patches, the guard is told of weight updates, and page hashes always cover the salt.
    Without them, the guard has to find out about both for itself.
    """

    def __init__(self, scheduler: Scheduler, controller: HiCacheController, weights: str) -> None:
        """`weights` is the fingerprint that went into the namespace."""
        self._scheduler = scheduler
        self._controller = controller
        self._fingerprint = weights
        self._is_patched = is_active("sglang")
        self._weights_changed = False
        self._lock = threading.Lock()
        self._checked_backup_thread: threading.Thread | None = None

    def weights_changed(self) -> None:
        """Makes every later call bypass the store, as the weights are not the namespace's."""
        if not self._weights_changed:
            logger.warning("the weights have changed: this server bypasses the store from now on")
        self._weights_changed = True

    def recheck_weights(self) -> None:
        """Takes the fingerprint again, after something that may have changed the weights."""
        if not self._weights_changed and not has_fingerprint(self._scheduler, self._fingerprint):
            self.weights_changed()

    def allows(self) -> bool:
        """Whether the operation that the calling storage thread works on may use the store."""
        if not self._is_patched:
            self._recheck_weights_after_flush()
            if not support.HASHES_SALTS and self._may_be_salted():
                return False
        return not self._weights_changed

    def _recheck_weights_after_flush(self) -> None:
        """A weight update ends with a flush, and a flush shows itself by new storage threads."""
        with self._lock:
            backup_thread = self._controller.backup_thread
            if backup_thread is not self._checked_backup_thread:
                self.recheck_weights()
                self._checked_backup_thread = backup_thread

    def _may_be_salted(self) -> bool:
        """Whether the operation's request has a salt or an `extra_key`, or we cannot tell."""
        from sglang.srt.mem_cache.radix_cache import RadixKey

        operation: StorageOperation | None = current_operation()
        if operation is None:
            return True
        if isinstance(key := operation.token_ids, RadixKey):
            return (key.extra_key, key.cache_salt) != (None, None)
        # This is a save from the unified tree, where only the node knows its salt. The tree enters
        # the node in `ongoing_backup` just after it queues the save, so we may be a moment early.
        tree: UnifiedRadixCache = self._scheduler.tree_cache
        deadline = time.monotonic() + _NODE_TIMEOUT_S
        while (backup := tree.ongoing_backup.get(operation.id)) is None:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.001)
        node_id = backup[0]
        return bool(tree.tree_core.prefetch_anchor_info(node_id) != (None, None))
