"""Reads the path from the root of SGLang's radix tree to a node, in the same form on every release.

SGLang locks a node in the host pool while it is backed up. That also protects the KV of every node
before it, even if they are split meanwhile, since SGLang frees only the host pages of leaves. It
does not protect their states, or their pages of a sliding window. Under `write_back` it protects
nothing more, and no path is read.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.matrix import variant
from ucm_adapt.sglang.storage.backup import Node
from ucm_adapt.sglang.storage.chunking import Chunking

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.mem_cache.hiradix_cache import HiRadixCache
    from sglang.srt.mem_cache.radix_cache import TreeNode
    from sglang.srt.mem_cache.unified_cache.unified_tree_core import StorageBackupSpec
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class PathNode(NamedTuple):
    """A node on a path."""

    handle: Any  # what the tree's `write_backup_storage` takes
    pages: Node
    has_state: bool
    is_busy: bool  # whether a backup of it is queued, or will be once it has reached the host pool


def forms_chunks(controller: HiCacheController) -> bool:
    """Whether a node that SGLang backs up has all the nodes before it in the host pool.

    Under `write_back` a node gets there only when it leaves the device, before its ancestors do.
    Ask each time, since the policy can change while the server runs.
    """
    return bool(controller.write_policy != "write_back")


def chunking_of(page_size: int, chunk_tokens: int) -> Chunking:
    """Returns the sizes of the objects for the tree that is building the backend.

    An EAGLE draft's KV at a token depends on the next token. So with such a draft, SGLang keys its
    tree by pairs of tokens, unless the model has states.
    """
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    tree: UnifiedRadixCache | None = enclosing(UnifiedRadixCache)
    if tree is None:  # an older release's tree, which has neither a window nor a draft
        return Chunking.of(page_size, chunk_tokens)
    window_tokens, lookahead = tree.sliding_window_size or 0, int(tree.tree_core.is_eagle)
    return Chunking.of(page_size, chunk_tokens, window_tokens, lookahead)


def path_in_unified(tree: UnifiedRadixCache, node_id: int) -> list[PathNode]:
    """Returns the nodes from the root on, or none if one of them has no pages in the host pool."""
    # The patches import this module, and must not import SGLang's pools.
    from ucm_adapt.sglang.runtime.pool_records import STATES, WINDOW, name_of

    unfilled = {node for *_, nodes in tree.ongoing_write_through.values() for node in nodes}
    busy = unfilled | {node for node, _ in tree.ongoing_backup.values()}
    path = []
    at: int | None = node_id
    while at is not None and not tree.is_root(at):
        spec: StorageBackupSpec | None = tree.tree_core.build_storage_backup_spec(at, False)
        if spec is None:
            return []
        others = {
            name_of(each.name): each.host_indices
            for transfers in spec.comp_xfers.values()
            for each in transfers
        }
        window = others.get(WINDOW)
        if window is not None and len(window) != len(spec.host_value):
            window = None
        pages = Node(spec.token_ids, spec.host_value, at not in unfilled, window)
        path.append(PathNode(at, pages, STATES in others, at in busy))
        at = _parent(tree, at)
    return [] if at is None else path[::-1]


def path_in_hiradix(tree: HiRadixCache, node: TreeNode) -> list[PathNode]:
    """Does as `path_in_unified` in an older release's tree for models that are not hybrid."""
    saving = {each.id for each in tree.ongoing_backup.values()}
    path = []
    while node is not tree.root_node:
        if not node.backuped:
            return []
        is_filled = node.write_through_pending_id is None
        pages = Node(node.key.token_ids, node.host_value, is_filled)
        path.append(PathNode(node, pages, False, node.id in saving or not is_filled))
        node = node.parent
    return path[::-1]


def parent_from_node(tree: UnifiedRadixCache, node_id: int) -> int | None:
    return int(tree.tree_core.node_by_id(node_id).parent.id)


def parent_from_snapshot(tree: UnifiedRadixCache, node_id: int) -> int | None:
    """These releases may keep the tree in Rust, where only a snapshot shows a node's parent.

    Only a node on the device has a snapshot. That is enough, because a node and its ancestors are
    on the device when the node is written through to the host pool, or a prefill starts there.
    """
    snapshot = tree.tree_core.snapshot_buffer_backup(node_id, False)
    return None if snapshot is None else int(snapshot.parent_node_id)


def parent_from_tree(tree: UnifiedRadixCache, node_id: int) -> int | None:
    parent: int | None = tree.tree_core.get_parent_node_id(node_id)
    return parent


_parent = variant("sglang", parent_from_node, parent_from_snapshot, parent_from_tree)
