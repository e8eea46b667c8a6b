"""Makes a decode server's KV offload save the objects that the next turn will look for.

SGLang offloads an answer page by page, from the end of the prompt, and frees each host page once it
is saved. No chunk could be formed from that. So an answer is offloaded in one piece when it is
finished, from the start of the chunk in which its prompt ends. The prefill server has saved the
chunks before that one.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant
from ucm_adapt.sglang.runtime.operations import Plans
from ucm_adapt.sglang.scheduler import request_keys
from ucm_adapt.sglang.storage.backup import Backup, Node, Path, Reason
from ucm_adapt.sglang.storage.chunking import Chunking

if TYPE_CHECKING:
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import (
        DecodeKVCacheOffloadManager,
    )
    from sglang.srt.managers.cache_controller import StorageOperation
    from sglang.srt.managers.schedule_batch import Req


class Offloads:
    """Runs on the scheduler's thread."""

    def __init__(self, chunking: Chunking, plans: Plans) -> None:
        self._chunking = chunking
        self._plans = plans

    def prepare(self, manager: DecodeKVCacheOffloadManager, request: Req) -> bool:
        """Says whether `request` is to be offloaded now. If so, tells `manager` where to start."""
        if not request.finished() or request_keys.bypasses(request.extra_key):
            return False
        prompt, page_size = len(request.origin_input_ids), self._chunking.page_size
        with_kv = prompt + len(request.output_ids) - 1  # the last token has none
        if with_kv // page_size <= prompt // page_size:
            return False
        _start_at(manager, request, self._start_of(request))
        return True

    def planning(self, request: Req) -> AbstractContextManager[None]:
        """The span in which SGLang queues the backup of what `request` has in the host pool."""
        return self._plans.planning(lambda operation: self._plan(request, operation))

    def _start_of(self, request: Req) -> int:
        prompt = len(request.origin_input_ids)
        return prompt - prompt % self._chunking.chunk_tokens

    def _plan(self, request: Req, operation: StorageOperation) -> Backup:
        start, tokens = self._start_of(request), len(operation.host_indices)
        elsewhere = Node(request.origin_input_ids, range(start), is_filled=False)
        offloaded = Node(operation.token_ids, operation.host_indices)
        seed = request_keys.seed_of(request.extra_key, request.cache_salt)
        return Backup(Path([elsewhere, offloaded], seed), start + tokens, Reason.END, tokens)


def offload_from_prefill_len(
    manager: DecodeKVCacheOffloadManager, request: Req, start: int
) -> None:
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import OffloadedState

    manager.offloaded_state[request.rid] = OffloadedState(prefill_len=start)


def offload_from_increment(manager: DecodeKVCacheOffloadManager, request: Req, start: int) -> None:
    """These releases count from the prompt's last whole page, so an earlier start is negative."""
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import OffloadedState

    increment = start - manager._prefill_offloaded_len(request)
    manager.offloaded_state[request] = OffloadedState(inc_len=increment)


# Gives the manager a state for the request, from which it offloads the tokens from `start` on. For
# a request without a state, it would also hash the whole prompt, page by page.
_start_at = variant("sglang", offload_from_prefill_len, offload_from_increment)
