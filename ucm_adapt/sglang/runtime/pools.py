"""Describes HiCache's host pools to the store, from the addresses that SGLang gives for a page."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ucm_adapt.compat.matrix import flag, variant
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

# The kinds of pool that we can cache. A kind's index here is its cache group in the store.
_POOL_NAMES = (KV, "mamba")
# The classes that we can cache. Others spread a page over several ranks, or move pages in memory.
_POOL_CLASSES = (
    *("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost"),
    *("MLATokenToKVPoolHost", "MambaPoolHost"),
)


def name_of(pool: object) -> str:
    """Returns a pool's name, which SGLang gives either as a member of an enum or as a string."""
    return str(getattr(pool, "value", pool))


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
    pools = {name_of(entry.name): entry.host_pool for entry in entries} if entries else {KV: host}
    if unknown := [name for name in pools if name not in _POOL_NAMES]:
        raise refusal(f"a model with a cache pool of the kind {unknown[0]}")
    classes = [type(pool).__name__ for pool in pools.values()]
    if unknown := [name for name in classes if name not in _POOL_CLASSES]:
        raise refusal(f"the host pool {unknown[0]}")
    return pools


def open_pool(name: str, host: HostPool, shard: int) -> Pool:
    """Describes a host pool's memory to the store, as format 1 holds it: a page is one part."""
    pages = host.size // host.page_size
    memory = Memory([_fragments(name, host)], pages, host, element_size=host.dtype.itemsize)
    return Pool(memory, host.page_size, _POOL_NAMES.index(name), shard)


def memory_in_chunks(name: str, host: HostPool, chunk_pages: int, layout: str) -> Memory:
    """Describes a host pool's memory to the store, for chunks of up to `chunk_pages`."""
    return Memory(
        split_into_parts(_fragments(name, host), chunk_pages),
        host.size // host.page_size,
        host,
        element_size=host.dtype.itemsize,
        chunk_blocks=chunk_pages,
        block_tokens=host.page_size,
        layout=layout,
    )


def _fragments(name: str, host: HostPool) -> list[Fragment]:
    """Returns where a pool's pages lie.

    A page lies in one or more fragments, such as one for each layer's keys and one for its values.
    Pages 0 and 1 give each fragment's address and stride, and the last page confirms them.
    """
    pages = host.size // host.page_size
    first, second, last = (_page_fragments(name, host, page) for page in (0, 1, pages - 1))
    fragments = [
        Fragment(address, size, following - address)
        for (address, size), (following, _) in zip(first, second, strict=True)
    ]
    if last != [(f.address + (pages - 1) * f.stride, f.size) for f in fragments]:
        raise refusal(f"the {name} pool, whose pages are unevenly spaced in {host.layout}")
    # If the fragments do not cover a page, a load would leave part of it out, such as its scales.
    if sum(fragment.size for fragment in fragments) < host.page_size * host.size_per_token:
        raise refusal(f"the {name} pool, which gives no address for part of a page")
    return fragments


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
    return host.storage_format_tag if flag("sglang", "has_storage_format_tag") else None


def _page_fragments(name: str, host: HostPool, page: int) -> list[tuple[int, int]]:
    """Returns the address and size of each fragment of a page."""
    host_indices = torch.arange(page * host.page_size, (page + 1) * host.page_size)
    try:
        addresses, sizes = host.get_page_buffer_meta(host_indices)
    except (NotImplementedError, ValueError) as error:
        raise refusal(f"the {name} pool in --hicache-mem-layout {host.layout} ({error})") from None
    fragments = zip(addresses, sizes, strict=True)
    return [(int(address), int(size)) for address, size in fragments if size]
