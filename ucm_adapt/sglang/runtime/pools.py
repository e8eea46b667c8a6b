"""Describes HiCache's host pools to the store, from the addresses that SGLang gives for a page."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ucm_adapt.compat.matrix import variant
from ucm_adapt.sglang.startup.support import refusal
from ucm_adapt.sglang.storage.pages import KV, Pool
from ucm_adapt.store import Fragment, Memory

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

    HostPool: TypeAlias = MHATokenToKVPoolHost | MLATokenToKVPoolHost | MambaPoolHost

# A pool's place here is its group in the store.
_KNOWN = (KV, "mamba")
# Others spread a page over ranks, or move pages about.
_CLASSES = (
    *("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost"),
    *("MLATokenToKVPoolHost", "MambaPoolHost"),
)


def name_of(pool: object) -> str:
    """SGLang names pools with an enumeration of strings, or with plain ones."""
    return str(getattr(pool, "value", pool))


def has_one_pool_module(host: Any) -> list[Any]:
    from sglang.srt.mem_cache.memory_pool_host import HostPoolGroup

    return host.entries if isinstance(host, HostPoolGroup) else []


def has_a_pool_package(host: Any) -> list[Any]:
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup

    return host.entries if isinstance(host, HostPoolGroup) else []


_entries_of = variant("sglang", has_one_pool_module, has_a_pool_package)


def host_pools(controller: HiCacheController) -> dict[str, HostPool]:
    host: Any = controller.mem_pool_host  # one pool, or a group of them
    entries = _entries_of(host)
    pools = {name_of(entry.name): entry.host_pool for entry in entries} if entries else {KV: host}
    if unknown := [name for name in pools if name not in _KNOWN]:
        raise refusal(f"a model with a cache pool of the kind {unknown[0]}")
    if unknown := [type(p).__name__ for p in pools.values() if type(p).__name__ not in _CLASSES]:
        raise refusal(f"the host pool {unknown[0]}")
    return pools


def open_pool(name: str, host: HostPool, shard: int) -> Pool:
    pages = host.size // host.page_size
    first, second, last = (_pieces(name, host, page) for page in (0, 1, pages - 1))
    fragments = [
        Fragment(address, size, following - address)
        for (address, size), (following, _) in zip(first, second, strict=True)
    ]
    if last != [(f.address + (pages - 1) * f.stride, f.size) for f in fragments]:
        raise refusal(f"the {name} pool, whose pages are unevenly spaced in {host.layout}")
    # Or a page would come back with something missing, such as its scales.
    if sum(fragment.size for fragment in fragments) < host.page_size * host.size_per_token:
        raise refusal(f"the {name} pool, which gives no address for part of a page")
    memory = Memory([fragments], pages, host, element_size=host.dtype.itemsize)
    return Pool(memory, host.page_size, _KNOWN.index(name), shard)


def describe(name: str, host: HostPool) -> dict[str, Any]:
    """All that decides what a page's bytes mean, and nothing that depends on the pool's size."""
    sizes = [size for _, size in _pieces(name, host, 0)]
    types = {key: str(value) for key, value in vars(host).items() if isinstance(value, torch.dtype)}
    return {
        "class": type(host).__name__,
        "layout": host.layout,
        "format": _format(host),
        "pieces": len(sizes),
        "bytes": sum(sizes),
        **types,
    }


def has_one_format(host: HostPool) -> object:
    return None


def tags_its_format(host: HostPool) -> object:
    return host.storage_format_tag


_format = variant("sglang", has_one_format, tags_its_format)


def _pieces(name: str, host: HostPool, page: int) -> list[tuple[int, int]]:
    rows = torch.arange(page * host.page_size, (page + 1) * host.page_size)
    try:
        addresses, sizes = host.get_page_buffer_meta(rows)
    except (NotImplementedError, ValueError) as error:
        raise refusal(f"the {name} pool in --hicache-mem-layout {host.layout} ({error})") from None
    return [(int(at), int(size)) for at, size in zip(addresses, sizes, strict=True) if size]
