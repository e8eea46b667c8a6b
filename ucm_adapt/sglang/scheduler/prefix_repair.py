"""Saves a prompt's earlier pages again if the store has lost them.

SGLang saves a page only once, as the page enters the host pool. If the store loses it afterwards,
to a prune or an outage, no other server can reach the pages that follow it. So whenever SGLang
queues a node's save, we have it queue a *repair* for each of the node's ancestors. A repair is an
ordinary backup operation, for which the backend saves only the pages that storage lacks.

Repairs go through SGLang's own queue because that keeps their pages in the host pool until the
backend has dealt with them. Every rank has to queue the same operations, so nothing here depends on
the time or on what a rank has found in the store.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class PrefixRepair:
    """Queues repairs on the scheduler's thread, and identifies them for the backup thread."""

    def __init__(self, controller: HiCacheController) -> None:
        self._controller = controller
        # The lock keeps the backup thread from asking about a repair before its id is recorded.
        self._lock = threading.Lock()
        self._repair_ids: set[int] = set()
        self._is_queueing = False

    def is_repair(self, operation_id: int) -> bool:
        with self._lock:
            return operation_id in self._repair_ids

    def queue_repairs(self, tree: Any, ancestors: Iterable[Any]) -> None:
        """Call this once a node's own save is queued, with its `ancestors` from the nearest on.

        The store evicts the oldest pages first, and a chain is useless without its start. In this
        order the start is saved last, which makes it the newest. An ordinary save achieves that by
        touching all the pages before it, but doing so for every repair would be quadratic work.
        """
        if self._is_queueing:  # queueing a repair runs the patch that has called us once more
            return
        # Under write_back, SGLang frees the host memory of nodes that are also on the device. Older
        # releases lose a repair's lock on its node when the node is split, so we could save another
        # request's KV. The policy is read each time, since it can change while the server runs.
        if self._controller.write_policy == "write_back":
            return
        passes_prefix_keys = tree.hicache_storage_pass_prefix_keys
        with self._lock:
            queued_before = set(tree.ongoing_backup)
            self._is_queueing = True
            tree.hicache_storage_pass_prefix_keys = False
            try:
                for node in ancestors:
                    tree.write_backup_storage(node)
            finally:
                self._is_queueing = False
                tree.hicache_storage_pass_prefix_keys = passes_prefix_keys
            unfinished = self._repair_ids & queued_before
            self._repair_ids = unfinished | (tree.ongoing_backup.keys() - queued_before)


def repairable_ancestors(tree: UnifiedRadixCache, node_id: int) -> Iterator[int]:
    """Yields a node's ancestors, nearest first.

    It skips those that are being saved anyway, and those whose KV has yet to reach the host pool.
    """
    busy = {node for node, _ in tree.ongoing_backup.values()}
    busy.update(node for *_, nodes in tree.ongoing_write_through.values() for node in nodes)
    parent = _parent(tree, node_id)
    while parent is not None and not tree.is_root(parent):
        if parent not in busy:
            yield parent
        parent = _parent(tree, parent)


def parent_from_node(tree: UnifiedRadixCache, node_id: int) -> int | None:
    return int(tree.tree_core.node_by_id(node_id).parent.id)


def parent_from_snapshot(tree: UnifiedRadixCache, node_id: int) -> int | None:
    """These releases may keep the tree in Rust, where only a snapshot shows a node's parent.

    Only a node on the device has a snapshot. That is enough, because a node and its ancestors are
    on the device when the node is written through to the host pool.
    """
    snapshot = tree.tree_core.snapshot_buffer_backup(node_id, False)
    return None if snapshot is None else int(snapshot.parent_node_id)


def parent_from_tree(tree: UnifiedRadixCache, node_id: int) -> int | None:
    parent: int | None = tree.tree_core.get_parent_node_id(node_id)
    return parent


_parent = variant("sglang", parent_from_node, parent_from_snapshot, parent_from_tree)
