"""What happens to a request as it joins the scheduler's queue."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from ucm_adapt.compat.matrix import variant
from ucm_adapt.sglang import request_keys
from ucm_adapt.sglang.startup import Rank

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class Admission:
    def __init__(self, scheduler: Scheduler, rank: Rank) -> None:
        self._scheduler = scheduler
        self._rank = rank
        self._admitted: WeakSet[Req] = WeakSet()
        store = rank.pages.store.config
        self._evicts = any(
            (store.caches, store.uses_mooncake, store.capacity_bytes, store.max_age_hours)
        )

    def admit(self, request: Req, enqueue: Callable[[], None]) -> None:
        """SGLang queues a request again after it retracts it."""
        if request in self._admitted:
            enqueue()
            return
        self._admitted.add(request)
        request_keys.stamp(self._scheduler, request, self._rank.secret)
        if self._evicts:  # eviction has to know a page's depth, and the pages before it
            tree: UnifiedRadixCache = self._scheduler.tree_cache
            tree.hicache_storage_pass_prefix_keys = True
        enqueue()
        self._rank.pages.count_prompt(len(request.origin_input_ids), _local_tokens(request))
        if not request_keys.bypasses(request.extra_key):
            self._rank.reporter.trace(request)


def lists_prefix(request: Req) -> int:
    return int(len(request.prefix_indices) + request.host_hit_length)


def counts_prefix(request: Req) -> int:
    return int(request.prefix_len + request.host_hit_length)


_local_tokens = variant("sglang", lists_prefix, counts_prefix)
