"""Presents vLLM's `KVCacheManager` as the planner's `Groups` and `BlockPool`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm_adapt.vllm.layers import managers
from ucm_adapt.vllm.layers.record import Kind
from ucm_adapt.vllm.metadata import Handshake
from ucm_adapt.vllm.planner.groups import Group, GroupKind, Groups, in_chunks
from ucm_adapt.vllm.startup.support import refusal

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

_KINDS = {
    Kind.FULL_ATTENTION: GroupKind.FULL_ATTENTION,
    Kind.SLIDING_WINDOW: GroupKind.SLIDING_WINDOW,
    # Its window starts anew at fixed positions, which the manager's skipped tokens show.
    Kind.CHUNKED_LOCAL: GroupKind.SLIDING_WINDOW,
    Kind.RECURRENT: GroupKind.RECURRENT,
    Kind.RING: GroupKind.RING,
}


def groups_of(cache: KVCacheManager, ranks: Sequence[Handshake], chunk_tokens: int = 1) -> Groups:
    """The cache groups that vLLM has built. Raises `UnsupportedError` for an unknown kind.

    `ranks` are in order, and `chunk_tokens` is the setting of that name.
    """
    groups, kinds = [], set()
    manager: SingleTypeKVCacheManager
    for index, manager in enumerate(cache.coordinator.single_type_managers):
        kind = managers.kind_of(type(manager), f"group {index}")
        kinds.add(kind)
        shards = tuple((rank.rank, rank.shards[index]) for rank in ranks if index in rank.shards)
        is_replayed = kind is Kind.SLIDING_WINDOW and not shards  # No worker stores it.
        group = Group(
            index,
            manager.block_size,
            GroupKind.REPLAYED_WINDOW if is_replayed else _KINDS[kind],
            shards,
            functools.partial(_skipped_tokens, manager),
            format_1_shards=tuple((rank, ranks[rank].format_1_shards[index]) for rank, _ in shards),
            is_compressed=any(index in rank.compressed_groups for rank in ranks),
        )
        groups.append(group)
    if not any(group.is_stored for group in groups):
        raise refusal("a model with no KV cache")
    if kinds == {Kind.CHUNKED_LOCAL}:  # It would hit at each chunk's end, with nothing to load.
        raise refusal("a model with chunked local attention in every layer")
    return in_chunks(groups, chunk_tokens)


def _skipped_tokens(manager: SingleTypeKVCacheManager, tokens: int) -> int:
    return int(manager.get_num_skipped_tokens(tokens))


class VllmBlockPool:
    """The planner's `BlockPool`. A pin is one more `ref_cnt` on a block, just as a request's is."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._pool: BlockPool = cache.block_pool

    def size(self) -> int:
        return int(self._pool.num_gpu_blocks)

    def free(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def table(self, request_id: str, group: int, first: int, end: int | None = None) -> list[int]:
        blocks: list[KVCacheBlock] = self._cache.coordinator.get_blocks(request_id)[group]
        return [block.block_id for block in blocks[first:end]]

    def is_cached(self, block_id: int, tokens: int) -> bool:
        block: KVCacheBlock = self._pool.blocks[block_id]
        return block.block_hash is not None and bool(block.block_hash_num_tokens == tokens)

    def pin(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[i] for i in block_ids])

    def unpin(self, block_ids: Sequence[int]) -> None:
        # Like vLLM, we free the last block first, so that its cache keeps the prefix longest.
        self._pool.free_blocks([self._pool.blocks[i] for i in reversed(block_ids)])

    def forget(self, block_ids: set[int]) -> None:
        self._pool.evict_blocks(block_ids)
