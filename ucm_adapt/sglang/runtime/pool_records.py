"""Says what each of HiCache's host pools is, from what SGLang declares of it.

A model has the pool of attention KV, and may have a sliding window's and one of recurrent states.
Every other pool is a *sidecar*, such as an indexer's keys, a draft model's KV or compressed KV. A
sidecar has no indices of its own, but follows those of one of the three.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from ucm_adapt.compat.matrix import flag
from ucm_adapt.sglang.runtime.refusals import refusal
from ucm_adapt.sglang.storage.transfers import KV, Kind

if TYPE_CHECKING:
    from sglang.srt.mem_cache.pool_host.base import HostKVCache


def name_of(pool: object) -> str:
    """Returns a pool's name, which SGLang gives either as a member of an enum or as a string."""
    return str(getattr(pool, "value", pool))


WINDOW, STATES, INDEXER = map(name_of, (PoolName.SWA, PoolName.MAMBA, PoolName.INDEXER))
# The pools that SGLang can save on every rank, although it saves the model's KV on the first.
DRAFTS_WITH_HEADS = (name_of(PoolName.DRAFT), name_of(PoolName.DRAFT_SWA))
# The pools that have indices of their own: one for each component of SGLang's radix tree.
KINDS = {KV: Kind.PAGES, WINDOW: Kind.WINDOW, STATES: Kind.STATE}
_POLICIES = {
    Kind.PAGES: PoolHitPolicy.ALL_PAGES,
    Kind.WINDOW: PoolHitPolicy.TRAILING_PAGES,
    Kind.STATE: PoolHitPolicy.TRAILING_PAGES,
}
# Stored pages have these cache groups. Other pools take the next numbers, in SGLang's order.
_FIXED_GROUPS = (KV, STATES)


class PoolRecord(NamedTuple):
    """One host pool."""

    name: str
    host: HostKVCache
    group: int  # its cache group in the store
    kind: Kind | None  # None for a sidecar, whose kind is that of the pool that it follows
    is_replicated: bool  # All tensor-parallel ranks hold the same pages, as with MLA.


def record_of(name: str, host: HostKVCache, names: list[str], is_latent: bool) -> PoolRecord:
    """Returns the record of one of the pools `names`.

    `is_latent` says that SGLang takes the model's KV to be the same on every rank. That does not
    extend to states, or to a draft that has KV heads.
    """
    group = list(dict.fromkeys([*_FIXED_GROUPS, *names])).index(name)
    is_divided = name == STATES or (name != KV and has_heads(host))
    return PoolRecord(name, host, group, KINDS.get(name), is_latent and not is_divided)


def has_heads(host: HostKVCache) -> bool:
    return isinstance(host, MHATokenToKVPoolHost)


def is_of_draft(name: str) -> bool:
    return name.startswith(name_of(PoolName.DRAFT))


def kind_in(transfer: PoolTransfer) -> Kind:
    """Returns the kind of a transfer's pool.

    A sidecar has the kind of the pool that it follows. SGLang has not declared that pool when it
    builds the backend, but names it in each transfer. If it names none, the sidecar follows the KV.
    """
    followed = name_of(transfer.indices_from_pool or transfer.name)
    kind = KINDS.get(followed, Kind.PAGES)
    if transfer.hit_policy != _POLICIES[kind]:
        raise refusal(f"the {transfer.name} pool, whose hit policy is {transfer.hit_policy}")
    return kind


def require_safe_transfers(name: str) -> None:
    """Refuses a pool whose pages this release may hand out again while the store is using them."""
    if name == WINDOW and not flag("sglang", "splits_keep_window_locks"):
        remedy = "upgrade SGLang, or pass --disable-hybrid-swa-memory if the model allows it"
        raise refusal("a sliding-window pool in this release of SGLang", remedy)
    if name not in KINDS and not flag("sglang", "awaits_sidecar_loads"):
        raise refusal(f"the {name} pool in this release of SGLang", "upgrade SGLang")
