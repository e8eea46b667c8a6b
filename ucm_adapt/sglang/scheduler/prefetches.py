"""Plans each prefetch as SGLang queues it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag
from ucm_adapt.sglang.runtime.operations import Plans
from ucm_adapt.sglang.runtime.trees import forms_chunks
from ucm_adapt.sglang.scheduler import request_keys
from ucm_adapt.sglang.scheduler.admission import local_tokens
from ucm_adapt.sglang.storage.chunking import Prompt
from ucm_adapt.sglang.storage.prefetch import Prefetch
from ucm_adapt.sglang.storage.sources import Sources

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import (
        HiCacheController,
        PrefetchOperation,
        StorageOperation,
    )
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.mem_cache.radix_cache import RadixKey


class Prefetches:
    """A plan only copies the request's tokens. They are hashed later, on a storage thread."""

    def __init__(self, controller: HiCacheController, sources: Sources, plans: Plans) -> None:
        self._controller = controller
        self._sources = sources
        self._plans = plans

    def planning(self, request: Req) -> AbstractContextManager[None]:
        """The span in which SGLang matches `request` in its tree, and may queue a prefetch."""
        return self._plans.planning(lambda operation: self._plan(request, operation))

    def loading(self, operation: PrefetchOperation) -> AbstractContextManager[None]:
        """The span in which a storage thread loads the operation's pages."""
        plan = self._plans.of(operation)
        if not isinstance(plan, Prefetch):
            return nullcontext()
        indices = operation.host_indices.tolist()
        start = operation.storage_start if flag("sglang", "has_storage_start") else None
        return plan.loading(operation.hash_value, indices, lambda: operation.is_terminated(), start)

    def _plan(self, request: Req, operation: StorageOperation) -> Prefetch:
        page_size: int = self._controller.page_size
        seed = request_keys.seed_of(request.extra_key, request.cache_salt)
        lookahead = self._sources.chunks.chunking.lookahead
        prompt = Prompt(request.full_untruncated_fill_ids, seed, page_size, lookahead)
        start = local_tokens(request) // page_size
        key: RadixKey = operation.token_ids
        owner = None if forms_chunks(self._controller) else prompt.owner
        pages = self._sources.single_pages(owner)
        return Prefetch(self._sources.chunks, pages, prompt, start, key.token_ids[: len(key)])
