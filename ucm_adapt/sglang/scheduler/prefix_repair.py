"""Has SGLang offer a chain's head again, whenever it saves pages that follow it.

SGLang saves a page once, as it enters the host pool. If the store has lost it since, to a prune or
an outage, no other server could reach what comes after it. An offer goes through SGLang's own
queue, which keeps the rows in the pool until the backend has looked for them. All ranks have to
queue the same offers, so nothing here depends on the time or on what a rank has found.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class Heads:
    """The scheduler's thread makes the offers, and the backup thread asks about them."""

    def __init__(self, controller: HiCacheController) -> None:
        self._controller = controller
        self._lock = threading.Lock()  # so that an offer is noted before it is worked on
        self._offers: set[int] = set()  # the ids of their operations
        self._is_offering = False

    def is_offer(self, operation_id: int) -> bool:
        with self._lock:
            return operation_id in self._offers

    def offer(self, tree: Any, nodes: Iterable[Any]) -> None:
        """Call it once a node's own save is queued, with its ancestors from the nearest on.

        The store evicts the oldest pages first, and a chain is useless without its start. In this
        order the start is saved last, so it is the newest. An ordinary save gets that result by
        touching all the pages before it, but doing so for every offer would be quadratic work.
        """
        if self._is_offering:  # an offer is a save too, and has no head of its own to offer
            return
        # Under write_back, SGLang frees the host rows of nodes that are also on the device. Older
        # releases lose an offer's lock when its node is split, so we could save another request's
        # rows. The policy can change while the server runs.
        if self._controller.write_policy == "write_back":
            return
        passes_keys = tree.hicache_storage_pass_prefix_keys
        with self._lock:
            earlier = set(tree.ongoing_backup)
            self._is_offering, tree.hicache_storage_pass_prefix_keys = True, False
            try:
                for node in nodes:
                    tree.write_backup_storage(node)
            finally:
                self._is_offering, tree.hicache_storage_pass_prefix_keys = False, passes_keys
            self._offers = (self._offers & earlier) | (tree.ongoing_backup.keys() - earlier)


def head_of(tree: UnifiedRadixCache, node_id: int) -> Iterator[int]:
    """Less the nodes that are being saved, and those whose host rows are not yet filled."""
    busy = {node for node, _ in tree.ongoing_backup.values()}
    busy.update(node for *_, nodes in tree.ongoing_write_through.values() for node in nodes)
    parent = _parent(tree, node_id)
    while parent is not None and not tree.is_root(parent):
        if parent not in busy:
            yield parent
        parent = _parent(tree, parent)


def nodes_name_parents(tree: UnifiedRadixCache, node_id: int) -> int | None:
    return int(tree.tree_core.node_by_id(node_id).parent.id)


def snapshots_name_parents(tree: UnifiedRadixCache, node_id: int) -> int | None:
    """These releases may keep the tree in Rust, where only a snapshot shows a node's parent.

    Only a node on the device has a snapshot. That is enough: a node is on the device when it is
    written through, and so are its ancestors.
    """
    snapshot = tree.tree_core.snapshot_buffer_backup(node_id, False)
    return None if snapshot is None else int(snapshot.parent_node_id)


def trees_name_parents(tree: UnifiedRadixCache, node_id: int) -> int | None:
    parent: int | None = tree.tree_core.get_parent_node_id(node_id)
    return parent


_parent = variant("sglang", nodes_name_parents, snapshots_name_parents, trees_name_parents)
