"""The HiCache storage backend: the class through which SGLang looks up, loads and saves pages.

SGLang's `_v1` calls concern the pool of attention KV. Its `_v2` calls concern the other pools, such
as a sliding window's or an indexer's. Both name pages by their place in a host pool, so the store
reads and writes HiCache's own memory.

With the patches, a call's operation has a plan, which knows the request's tokens and so its chunks.
Without them, each page is an object of its own, under the hash that SGLang passes.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import compress
from typing import TYPE_CHECKING, Any, NoReturn

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
    PoolTransferResult,
)

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.sglang import events, hits
from ucm_adapt.sglang.runtime.operations import Plans, current_operation
from ucm_adapt.sglang.runtime.pool_records import kind_in, name_of
from ucm_adapt.sglang.scheduler.admission import Admission
from ucm_adapt.sglang.scheduler.backups import Backups
from ucm_adapt.sglang.scheduler.bypass_guard import BypassGuard
from ucm_adapt.sglang.scheduler.offloads import Offloads
from ucm_adapt.sglang.scheduler.prefetches import Prefetches
from ucm_adapt.sglang.startup.rank import Rank
from ucm_adapt.sglang.storage.backup import Backup, Saver
from ucm_adapt.sglang.storage.pages import KV, Pages
from ucm_adapt.sglang.storage.prefetch import Prefetch
from ucm_adapt.sglang.storage.sources import SinglePages
from ucm_adapt.sglang.storage.transfers import Kind
from ucm_adapt.store.address import UNTAGGED

if TYPE_CHECKING:
    import torch
    from sglang.srt.mem_cache.pool_host.base import HostKVCache

_CLOSE_TIMEOUT_S = 2.0
_BY_ADDRESS = "ucm-adapt moves pages by address, through the _v1 and _v2 calls"


class UnifiedCacheStore(HiCacheStorage):
    """One rank's backend. SGLang builds it in the scheduler's process.

    SGLang calls the lookups, loads and saves on its storage threads. An exception would end such a
    thread, and requests would then hang, so these methods report every failure as a miss.
    """

    # Where the first rank saves the model's KV for all, SGLang is to save each rank's draft KV.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: HiCacheStorageConfig, kwargs: object = None) -> None:
        # SGLang passes a backend neither the model nor all of the host pools.
        scheduler: Scheduler | None = enclosing(Scheduler)
        controller: HiCacheController | None = enclosing(HiCacheController)
        if scheduler is None or controller is None:
            raise UnsupportedError("ucm-adapt works only in the HiCache of an SGLang scheduler")
        self._rank = Rank(scheduler, controller, storage_config)
        self._sources = self._rank.sources
        self.bypass_guard = BypassGuard(scheduler, controller, self._rank.weights)
        self.admission = Admission(scheduler, self._rank)
        self.plans = Plans()
        self.prefetches = Prefetches(controller, self._sources, self.plans)
        self.backups = Backups(controller, self._sources, self.plans)
        self.offloads = Offloads(self._sources.chunks.chunking, self.plans)
        self._saver = Saver(self._sources.chunks, self.backups.has_backlog)
        self._warn = ThrottledWarning()
        # SGLang reads this key as soon as the backend is built. Without the key, SGLang would copy
        # every page into a tensor of its own instead of passing us the page's place in the pool.
        storage_config.extra_config["interface_v1"] = 1
        events.backend_opened(self)

    def register_mem_host_pool_v2(self, host_pool: HostKVCache, host_pool_name: str) -> None:
        """SGLang names every pool here. Only a draft's can be new, as it builds those last."""
        if (name := name_of(host_pool_name)) not in self._sources.chunks.pools:
            self._rank.add_pool(name, host_pool)

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        """Returns how many pages at the start of `keys` are stored."""
        return self._count_stored(keys, is_batch=True)

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._load(PoolTransfer(KV, host_indices, keys=keys), extra_info)

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._save(PoolTransfer(KV, host_indices, keys=keys), extra_info)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        """Returns where a hit can end, given that it needs the KV and every pool that is named."""
        keys = keys[: self._count_stored(keys, is_batch=False)]
        ends, furthest = set(range(1, len(keys) + 1)), {KV: len(keys)}
        for transfer in _every_page_first(pool_transfers or ()):
            pool_ends = self._ends(transfer, keys[: max(ends, default=0)])
            furthest[transfer.name] = max(pool_ends, default=0)
            ends &= pool_ends
        return _result(sorted(ends), furthest)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {each.name: self._load(each, extra_info) for each in transfers}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {each.name: self._save(each, extra_info) for each in _every_page_first(transfers)}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_BY_ADDRESS)

    def set(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_BY_ADDRESS)

    def batch_get(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_BY_ADDRESS)

    def batch_set(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_BY_ADDRESS)

    def clear(self) -> None:
        """Moves to a private namespace instead of deleting pages, which other servers may use."""
        self._rank.go_private()
        logger.warning(
            "this server shares no pages from now on; `ucm-adapt store prune` deletes them"
        )

    def close(self) -> None:
        events.backend_closed(self)
        self._rank.close(_CLOSE_TIMEOUT_S)

    def _reader(self) -> Prefetch | SinglePages:
        plan = self.plans.of(current_operation())
        return plan if isinstance(plan, Prefetch) else self._sources.single_pages(UNTAGGED)

    def _count_stored(self, keys: list[str], is_batch: bool) -> int:
        def look_up() -> list[bool]:
            if isinstance(reader := self._reader(), Prefetch):
                return _leading(reader.count_stored(keys, is_batch=is_batch), keys)
            return _leading(reader.count_stored(keys), keys)

        return sum(self._guarded(keys, look_up))

    def _ends(self, transfer: PoolTransfer, keys: list[str]) -> Set[int]:
        """Returns the lengths, in pages, at which the pool of `transfer` lets a hit end."""
        pool, lengths = name_of(transfer.name), range(1, len(keys) + 1)

        def look_up() -> list[bool]:
            kind, reader, ends = kind_in(transfer), self._reader(), set()
            needed = None if kind is Kind.PAGES else max(1, len(transfer.keys or ()))
            if kind is Kind.WINDOW and isinstance(reader, Prefetch):
                ends, reader = reader.window_ends(pool, len(keys), needed or 1), reader.pages
            ends |= hits.ends(reader.lookup_extra_pool(pool, keys, needed), needed)
            return [length in ends for length in lengths]

        return set(compress(lengths, self._guarded(keys, look_up)))

    def _load(
        self, transfer: PoolTransfer, extra_info: HiCacheStorageExtraInfo | None
    ) -> list[bool]:
        pool, keys = name_of(transfer.name), transfer.keys or []

        def load() -> list[bool]:
            indices, prefix_keys = transfer.host_indices.tolist(), _prefix_keys(extra_info)
            if isinstance(reader := self._reader(), Prefetch):
                loaded = reader.load(pool, keys, indices, prefix_keys, kind_in(transfer))
            else:
                loaded = reader.load(pool, keys, indices, prefix_keys)
            return _leading(loaded, keys)

        return self._guarded(keys, load)

    def _save(
        self, transfer: PoolTransfer, extra_info: HiCacheStorageExtraInfo | None
    ) -> list[bool]:
        pool, keys = name_of(transfer.name), transfer.keys or []

        def save() -> list[bool]:
            plan, indices = self.plans.of(current_operation()), transfer.host_indices.tolist()
            if isinstance(plan, Backup):
                return [self._saver.save(plan, pool, kind_in(transfer), indices)] * len(keys)
            pages = plan if isinstance(plan, Pages) else self._sources.pages
            if self.backups.has_backlog():
                pages.count_dropped(len(keys))
                return [False] * len(keys)
            return pages.save(pool, keys, indices, _prefix_keys(extra_info))

        # A page that bypasses the store is reported as saved, or SGLang would log a failure.
        return self._guarded(keys, save, if_bypassed=True)

    def _guarded(
        self, keys: Sequence[str], call: Callable[[], list[bool]], if_bypassed: bool = False
    ) -> list[bool]:
        """Runs `call`, which returns a result for each key, unless the store is to be bypassed."""
        try:
            if keys and self.bypass_guard.allows():
                return call()
            return [if_bypassed] * len(keys)
        except Exception:  # noqa: BLE001 (a miss only costs a recompute; a dead thread, a hang)
            self._warn(f"{threading.current_thread().name}: {traceback.format_exc()}")
            return [False] * len(keys)


def _leading(count: int, keys: Sequence[str]) -> list[bool]:
    """Returns a result for each key, of which the first `count` are true."""
    return [True] * count + [False] * (len(keys) - count)


def _every_page_first(transfers: Iterable[PoolTransfer]) -> list[PoolTransfer]:
    """A window or a state is of use only as far as the pools that need every page reach."""
    return sorted(transfers, key=lambda each: each.hit_policy != PoolHitPolicy.ALL_PAGES)


def _prefix_keys(extra_info: HiCacheStorageExtraInfo | None) -> Sequence[str]:
    """Returns the hashes of the prompt's earlier pages, if SGLang has passed them."""
    return (extra_info and extra_info.prefix_keys) or ()


def result_with_longest_hit(ends: list[int], furthest: dict[str, int]) -> PoolTransferResult:
    return PoolTransferResult(max(ends, default=0), furthest)


def result_with_every_hit(ends: list[int], furthest: dict[str, int]) -> PoolTransferResult:
    return PoolTransferResult(max(ends, default=0), furthest, ends)


# Newer releases take every length at which a hit can end, and older ones only the longest.
_result = variant("sglang", result_with_longest_hit, result_with_every_hit)
