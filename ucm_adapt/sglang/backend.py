"""The HiCache storage backend."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, NoReturn

from sglang.srt.managers.cache_controller import HiCacheController, StorageOperation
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
from ucm_adapt.sglang import events as live
from ucm_adapt.sglang import hits
from ucm_adapt.sglang.runtime.pools import name_of
from ucm_adapt.sglang.scheduler.admission import Admission
from ucm_adapt.sglang.scheduler.bypass_guard import Sharing
from ucm_adapt.sglang.scheduler.prefix_repair import Heads
from ucm_adapt.sglang.startup.rank import Rank
from ucm_adapt.sglang.storage.pages import KV

if TYPE_CHECKING:
    import torch

_CLOSE_S = 2.0
_BY_ADDRESS = "ucm-adapt moves pages by address, through the _v1 and _v2 calls"


class UnifiedCacheStore(HiCacheStorage):
    """SGLang calls it from its storage threads, which an exception would end. So none escapes."""

    def __init__(self, storage_config: HiCacheStorageConfig, kwargs: object = None) -> None:
        scheduler: Scheduler | None = enclosing(Scheduler)
        controller: HiCacheController | None = enclosing(HiCacheController)
        if scheduler is None or controller is None:
            raise UnsupportedError("ucm-adapt works only in the HiCache of an SGLang scheduler")
        self._controller = controller
        self._rank = Rank(scheduler, controller, storage_config)
        self._pages = self._rank.pages
        self.sharing = Sharing(scheduler, controller, self._rank.weights)
        self.admission = Admission(scheduler, self._rank)
        self.heads = Heads(controller)
        self._warn = ThrottledWarning()
        # SGLang reads this next. Without it, it would copy every page once more.
        storage_config.extra_config["interface_v1"] = 1
        live.backends.add(self)

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        return sum(self._each(keys, lambda: self._pages.find(KV, keys, prefix=True)))

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._load(KV, keys, host_indices, extra_info)

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._save(KV, keys, host_indices, extra_info)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        keys = keys[: self.batch_exists(keys)]
        ends, furthest = set(range(1, len(keys) + 1)), {KV: len(keys)}
        for transfer in pool_transfers or ():
            own = self._ends(transfer, keys)
            furthest[transfer.name] = max(own, default=0)
            ends &= own
        return _result(sorted(ends), furthest)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {
            one.name: self._load(name_of(one.name), one.keys or [], one.host_indices, extra_info)
            for one in transfers
        }

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {
            one.name: self._save(name_of(one.name), one.keys or [], one.host_indices, extra_info)
            for one in transfers
        }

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
        """Other servers share the store, so this one looks away instead of deleting."""
        self._rank.go_private()
        logger.warning(
            "this server shares no pages from now on; `ucm-adapt store prune` deletes them"
        )

    def close(self) -> None:
        live.backends.discard(self)
        self._rank.close(_CLOSE_S)

    def _ends(self, transfer: PoolTransfer, keys: list[str]) -> Set[int]:
        pool, trails = name_of(transfer.name), transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
        needed = max(1, len(transfer.keys or ())) if trails else None
        return hits.ends(
            self._each(keys, lambda: self._pages.find_ends(pool, keys, needed)), needed
        )

    def _load(
        self, pool: str, keys: list[str], rows: torch.Tensor, info: HiCacheStorageExtraInfo | None
    ) -> list[bool]:
        return self._each(keys, lambda: self._pages.load(pool, keys, rows.tolist(), _before(info)))

    def _save(
        self, pool: str, keys: list[str], rows: torch.Tensor, info: HiCacheStorageExtraInfo | None
    ) -> list[bool]:
        def save() -> list[bool]:
            # SGLang does not pass us the operation that it is working on.
            operation: StorageOperation | None = enclosing(StorageOperation, "operation")
            if operation is not None and self.heads.is_offer(operation.id):
                if not self._is_behind():
                    self._pages.save_lost(pool, keys, rows.tolist())
                return [True] * len(keys)
            if self._is_behind():
                self._pages.drop(len(keys))
                return [False] * len(keys)
            return self._pages.save(pool, keys, rows.tolist(), _before(info))

        # Of a page that is kept back on purpose, SGLang would log a failure.
        return self._each(keys, save, bypassed=True)

    def _is_behind(self) -> bool:
        """A page that waits to be saved cannot be evicted, and loads need half of the pool."""
        waiting = [each for each in list(self._controller.backup_queue.queue) if each is not None]
        # An offer is nearly always answered by a lookup, however long its head is.
        rows = sum(len(each.host_indices) for each in waiting if not self.heads.is_offer(each.id))
        pool = self._pages.pools[KV]
        return 2 * rows > pool.memory.slots * pool.rows

    def _each(
        self, keys: Sequence[str], call: Callable[[], list[bool]], bypassed: bool = False
    ) -> list[bool]:
        try:
            return call() if keys and self.sharing.allows() else [bypassed] * len(keys)
        except Exception:  # noqa: BLE001 (a miss costs a recompute, and a dead thread a hang)
            self._warn(f"{threading.current_thread().name}: {traceback.format_exc()}")
            return [False] * len(keys)


def _before(info: HiCacheStorageExtraInfo | None) -> Sequence[str]:
    return (info and info.prefix_keys) or ()


def reports_longest_hit(ends: list[int], furthest: dict[str, int]) -> PoolTransferResult:
    return PoolTransferResult(max(ends, default=0), furthest)


def reports_every_hit(ends: list[int], furthest: dict[str, int]) -> PoolTransferResult:
    return PoolTransferResult(max(ends, default=0), furthest, ends)


_result = variant("sglang", reports_longest_hit, reports_every_hit)
