"""Finds HiCache's host pools, and describes them by the addresses that SGLang gives for a page.

A pool can have pages of no bytes. DeepSeek V4's pool of KV only hands out the indices that its
sidecars follow, and a pipeline stage may lack a kind of layer. Such a page is stored as a *marker*
of a few zeros, so that it is looked up, repaired and counted like any other.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from sglang.srt.mem_cache.memory_pool_host import (
    DeepSeekV4PagedHostPool,
    DeepSeekV4StateHostPool,
    LogicalHostPool,
)
from sglang.srt.mem_cache.pool_host.base import HostKVCache

from ucm_adapt.compat.matrix import flag, variant
from ucm_adapt.sglang.runtime.pool_records import KINDS, name_of, require_safe_transfers
from ucm_adapt.sglang.runtime.refusals import refusal
from ucm_adapt.sglang.storage.chunking import split_into_parts
from ucm_adapt.sglang.storage.transfers import KV, Pool
from ucm_adapt.store import Fragment, Memory

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

    HostPool: TypeAlias = MHATokenToKVPoolHost | MLATokenToKVPoolHost | MambaPoolHost

_MARKER_BYTES = 16


def entries_from_pool_module(host: Any) -> list[Any]:
    from sglang.srt.mem_cache.memory_pool_host import HostPoolGroup

    return host.entries if isinstance(host, HostPoolGroup) else []


def entries_from_pool_package(host: Any) -> list[Any]:
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup

    return host.entries if isinstance(host, HostPoolGroup) else []


_entries_of = variant("sglang", entries_from_pool_module, entries_from_pool_package)


def host_pools(controller: HiCacheController) -> dict[str, HostPool]:
    """Returns the controller's host pools by name, and refuses those that we cannot cache."""
    host: Any = controller.mem_pool_host  # one pool, or a group of them
    entries = _entries_of(host)
    for entry in entries:
        has_own_indices = entry.host_evict_fn or entry.device_alloc_fn
        if has_own_indices and name_of(entry.name) not in KINDS:
            raise refusal(f"a model with a cache pool of the kind {name_of(entry.name)}")
    pools = {name_of(entry.name): entry.host_pool for entry in entries} if entries else {KV: host}
    for name, pool in pools.items():
        require_cacheable(name, pool)
    return pools


def require_cacheable(name: str, host: object) -> None:
    """Refuses a pool that spreads a page over several ranks, or moves pages in memory."""
    require_safe_transfers(name)
    is_fixed = isinstance(host, HostKVCache | LogicalHostPool)
    if flag("sglang", "has_shared_allocation_domain") and isinstance(host, HostKVCache):
        is_fixed = host.shared_allocation_domain is None
    if not is_fixed:
        raise refusal(f"the host pool {type(host).__name__}")


def context_ranks_of(host: HostPool) -> int:
    """Returns how many ranks share out the tokens of a page, under decode context parallelism."""
    return 1 if isinstance(host, LogicalHostPool) else int(host.dcp_size)


def indices_per_page(host: HostPool) -> int:
    """Returns how many host indices belong to one of SGLang's page hashes."""
    if flag("sglang", "has_l3_page_span"):
        from sglang.srt.mem_cache.hicache_storage import l3_page_span

        return int(l3_page_span(host))
    return int(host.page_size) * context_ranks_of(host)


def open_pool(name: str, host: HostPool, shard: int) -> Pool:
    """Describes a host pool's memory as format 1 holds it: a page is one part.

    Format 1 has two cache groups, for the KV and for the states.
    """
    fragments, owner = _locate(name, host)
    memory = Memory([fragments], _pages(host), owner, element_size=host.dtype.itemsize)
    return Pool(memory, indices_per_page(host), 0 if name == KV else 1, shard)


def memory_in_chunks(name: str, host: HostPool, chunk_pages: int, layout: str) -> Memory:
    """Describes a host pool's memory for chunks of up to `chunk_pages`."""
    fragments, owner = _locate(name, host)
    return Memory(
        split_into_parts(fragments, chunk_pages),
        _pages(host),
        owner,
        element_size=host.dtype.itemsize,
        chunk_blocks=chunk_pages,
        block_tokens=indices_per_page(host),
        layout=layout,
    )


def describe(name: str, host: HostPool) -> dict[str, Any]:
    """Returns the pool's layout for the namespace.

    That is all that decides what a page's bytes mean, and nothing that depends on the pool's size.
    """
    sizes = [size for _, size in _page_fragments(name, host, 0)]
    types = {key: str(value) for key, value in vars(host).items() if isinstance(value, torch.dtype)}
    return {
        "class": type(host).__name__,
        "layout": host.layout,
        "format": _format(host),
        "pieces": len(sizes),
        "bytes": sum(sizes),
        **types,
    }


def _format(host: HostPool) -> object:
    if flag("sglang", "has_storage_format_tag") and not isinstance(host, LogicalHostPool):
        return host.storage_format_tag
    return None


def _pages(host: HostPool) -> int:
    return int(host.logical_size) // indices_per_page(host)


def _locate(name: str, host: HostPool) -> tuple[list[Fragment], object]:
    """Returns where a pool's pages lie, and the object that owns that memory.

    A page lies in one or more fragments, such as one for each layer's keys and one for its values.
    Pages 0 and 1 give each fragment's address and stride, and the last page confirms them.
    """
    pages = _pages(host)
    first, second, last = (_page_fragments(name, host, page) for page in (0, 1, pages - 1))
    fragments = [
        Fragment(address, size, following - address)
        for (address, size), (following, _) in zip(first, second, strict=True)
    ]
    if last != [(f.address + (pages - 1) * f.stride, f.size) for f in fragments]:
        raise refusal(f"the {name} pool, whose pages are unevenly spaced in {host.layout}")
    # If the fragments do not cover a page, a load would leave part of it out, such as its scales.
    if sum(fragment.size for fragment in fragments) < _declared_bytes(host):
        raise refusal(f"the {name} pool, which gives no address for part of a page")
    if fragments:
        return fragments, host
    markers = torch.zeros(pages, _MARKER_BYTES, dtype=torch.uint8, device="cpu")
    return [Fragment(markers.data_ptr(), _MARKER_BYTES, _MARKER_BYTES)], markers


def _declared_bytes(host: HostPool) -> int:
    """The size of a page. In some pools, `size_per_token` is that of one layer of a whole page."""
    if isinstance(host, DeepSeekV4PagedHostPool | DeepSeekV4StateHostPool):
        return int(host.get_dummy_flat_data_page().nbytes)
    return int(indices_per_page(host) // context_ranks_of(host) * host.size_per_token)


def _page_fragments(name: str, host: HostPool, page: int) -> list[tuple[int, int]]:
    """Returns the address and size of each fragment of a page."""
    if not host.size_per_token:
        return []
    span = indices_per_page(host)
    try:
        addresses, sizes = host.get_page_buffer_meta(torch.arange(page * span, (page + 1) * span))
        fragments = zip(addresses, sizes, strict=True)
        return [(int(address), int(size)) for address, size in fragments if size]
    except (NotImplementedError, TypeError, ValueError) as error:
        raise refusal(f"the {name} pool in --hicache-mem-layout {host.layout} ({error})") from None
