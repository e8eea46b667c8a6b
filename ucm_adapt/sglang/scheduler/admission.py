"""Decides, as a request joins the scheduler's queue, whether it may load and be saved."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from ucm_adapt.compat.matrix import flag, variant
from ucm_adapt.metrics.hit_log import log_hits
from ucm_adapt.sglang.runtime.trees import forms_chunks
from ucm_adapt.sglang.scheduler import outputs, request_keys, request_params
from ucm_adapt.sglang.startup.rank import Rank

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
    from sglang.srt.session.session_controller import Session


class Admission:
    """Sees every request as it is queued, on the scheduler's thread. It needs the patches."""

    def __init__(self, scheduler: Scheduler, rank: Rank) -> None:
        self._scheduler = scheduler
        self._rank = rank
        self._admitted: WeakSet[Req] = WeakSet()
        self._logged: WeakSet[Req] = WeakSet()
        self._not_loading: WeakSet[Req] = WeakSet()
        self._not_saving: WeakSet[Req] = WeakSet()
        self._streaming_sessions: WeakSet[Session] = WeakSet()
        store = rank.pages.store.config
        self._store_evicts = any(
            (store.has_memory_tier, store.uses_mooncake, store.capacity_bytes, store.max_age_hours)
        )

    def admit(self, request: Req, enqueue: Callable[[], None]) -> None:
        """Keys `request`, calls `enqueue` to queue it, and counts it in the metrics and trace."""
        self._note_streaming_turn(request)
        if request in self._admitted:  # SGLang queues a request again after it has retracted it
            enqueue()
            return
        self._admitted.add(request)
        loads, saves = request_params.allowed(request)
        is_decode = self._scheduler.disaggregation_mode.value == "decode"
        loads = loads and not is_decode and not outputs.needs_every_token(request)
        # SGLang marks a decode server's warm-ups and health checks so. No prefill gives them KV.
        saves = saves and not (is_decode and request.skip_radix_cache_insert)
        if not loads:
            self._not_loading.add(request)
        if not saves:
            self._not_saving.add(request)
        # SGLang saves whatever enters its radix tree. So a request that must not be saved either
        # stays out of the tree, or gets a bypass key, under which it cannot load either.
        needs_bypass_key = not saves
        if not saves and loads and request.session is None:
            needs_bypass_key = not _keep_out(request)
        request_keys.stamp(self._scheduler, request, self._rank.secret, needs_bypass_key)
        has_single_pages = self._rank.sources.format_1 or not forms_chunks(self._rank.controller)
        if self._store_evicts and has_single_pages:
            # Eviction has to know a page's depth in its prompt, and the pages before it.
            tree: UnifiedRadixCache = self._scheduler.tree_cache
            tree.hicache_storage_pass_prefix_keys = True
        enqueue()
        if not is_decode:  # the prefill server counts the prompt
            self._rank.pages.count_prompt(len(request.origin_input_ids), local_tokens(request))
        if saves and not request_keys.bypasses(request.extra_key):
            self._rank.reporter.trace(request)

    def log_hits(self, batch: ScheduleBatch) -> None:
        """Logs each request's hits at its first prefill step, when they are final."""
        if self._rank.place.rank != 0:
            return
        for request, hit in zip(batch.reqs, batch.prefix_lens, strict=True):
            if request not in self._logged:
                self._logged.add(request)
                prompt, loaded = len(request.origin_input_ids), request.cached_tokens_storage
                log_hits(request.rid, prompt, hit - loaded, loaded, self._rank.controller.page_size)

    def may_load(self, request: Req) -> bool:
        return request not in self._not_loading

    def may_save(self, request: Req) -> bool:
        return request not in self._not_saving

    def _note_streaming_turn(self, request: Req) -> None:
        """Lets only the first turn of a streaming session load.

        Once such a session holds KV, a prefetch for a later turn crashes SGLang's scheduler.
        """
        session: Session | None = request.session
        if session is not None and session.streaming:
            if session in self._streaming_sessions:
                self._not_loading.add(request)
            self._streaming_sessions.add(session)


def _keep_out(request: Req) -> bool:
    """Keeps the request's KV out of the radix tree if the release allows it. Says if it did."""
    if not flag("sglang", "can_skip_radix_insert"):
        return False
    request.skip_radix_cache_insert = True
    return True


def local_hit_from_prefix_indices(request: Req) -> int:
    return int(len(request.prefix_indices) + request.host_hit_length)


def local_hit_from_prefix_len(request: Req) -> int:
    return int(request.prefix_len + request.host_hit_length)


# Returns the request's local hit: its tokens that SGLang has on the device or in the host pool.
local_tokens = variant("sglang", local_hit_from_prefix_indices, local_hit_from_prefix_len)
