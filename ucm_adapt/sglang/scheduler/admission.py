"""What happens to a request as it joins the scheduler's queue."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from ucm_adapt.compat.matrix import variant
from ucm_adapt.sglang.scheduler import outputs, request_keys
from ucm_adapt.sglang.scheduler import request_params as opt_outs
from ucm_adapt.sglang.startup.rank import Rank

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
    from sglang.srt.session.session_controller import Session


class Admission:
    def __init__(self, scheduler: Scheduler, rank: Rank) -> None:
        self._scheduler = scheduler
        self._rank = rank
        self._admitted: WeakSet[Req] = WeakSet()
        self._not_loading: WeakSet[Req] = WeakSet()
        self._streaming: WeakSet[Session] = WeakSet()
        store = rank.pages.store.config
        self._evicts = any(
            (store.has_memory_tier, store.uses_mooncake, store.capacity_bytes, store.max_age_hours)
        )

    def admit(self, request: Req, enqueue: Callable[[], None]) -> None:
        """SGLang queues a request again after it retracts it."""
        self._note_streaming(request)
        if request in self._admitted:
            enqueue()
            return
        self._admitted.add(request)
        loads, saves = opt_outs.allowed(request)
        loads = loads and not outputs.needs_every_token(request)
        if not loads:
            self._not_loading.add(request)
        # SGLang saves all that enters its tree under a shared key. So a request that is not to be
        # saved either stays out of the tree, or takes a key under which it can load nothing.
        stays_out = not saves and loads and request.session is None and _keep_out(request)
        request_keys.stamp(self._scheduler, request, self._rank.secret, not (saves or stays_out))
        if self._evicts:  # eviction has to know a page's depth, and the pages before it
            tree: UnifiedRadixCache = self._scheduler.tree_cache
            tree.hicache_storage_pass_prefix_keys = True
        enqueue()
        self._rank.pages.count_prompt(len(request.origin_input_ids), _local_tokens(request))
        if saves and not request_keys.bypasses(request.extra_key):
            self._rank.reporter.trace(request)

    def may_load(self, request: Req) -> bool:
        return request not in self._not_loading

    def _note_streaming(self, request: Req) -> None:
        """Once a streaming session holds KV, SGLang's own look for more ends its scheduler."""
        session: Session | None = request.session
        if session is not None and session.streaming:
            if session in self._streaming:
                self._not_loading.add(request)
            self._streaming.add(session)


def cannot_skip_tree_insert(request: Req) -> bool:
    """A prefill in chunks would never advance if its request were kept out of the tree."""
    return False


def skips_tree_insert(request: Req) -> bool:
    request.skip_radix_cache_insert = True
    return True


def lists_prefix(request: Req) -> int:
    return int(len(request.prefix_indices) + request.host_hit_length)


def counts_prefix(request: Req) -> int:
    return int(request.prefix_len + request.host_hit_length)


# Keeps a request's KV out of SGLang's tree, if the release allows it, and says whether it did.
_keep_out = variant("sglang", cannot_skip_tree_insert, skips_tree_insert)
_local_tokens = variant("sglang", lists_prefix, counts_prefix)
