"""Plans each backup as SGLang queues it, and queues the backups that SGLang would leave out.

SGLang saves a node only once, as the node enters the host pool. We add a backup where a whole
prompt has hit SGLang's own cache, and one for each earlier node of a saved path that has a state or
a part of its last window. Those go through SGLang's own queue because that keeps their pages in the
host pool until the backend has dealt with them. Every rank has to queue the same operations, so
nothing here depends on the time or on what a rank has found in the store.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ucm_adapt.chain import LINK_TOKENS, owner_tag
from ucm_adapt.sglang.runtime.operations import Plans
from ucm_adapt.sglang.runtime.pool_records import STATES, WINDOW
from ucm_adapt.sglang.runtime.trees import PathNode, forms_chunks
from ucm_adapt.sglang.storage.backup import Backup, Path, Reason
from ucm_adapt.sglang.storage.chunking import Seed
from ucm_adapt.sglang.storage.sources import Sources
from ucm_adapt.sglang.storage.transfers import KV
from ucm_adapt.sglang.storage.windows import Window

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController, StorageOperation
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

# The most prefill steps that are remembered until their backup. A forgotten one only costs a tail.
_MAX_STEPS = 1024


class Backups:
    """Runs on the scheduler's thread, except for `has_backlog`."""

    def __init__(self, controller: HiCacheController, sources: Sources, plans: Plans) -> None:
        self._controller = controller
        self._sources = sources
        self._plans = plans
        self._chunking = sources.chunks.chunking
        # The last few tokens of each prefill step that ended inside its prompt, by where it ended.
        self._steps: dict[int, list[int]] = {}
        self._hit_prompt: Sequence[int] | None = None  # set while we back up a local hit
        self._is_queueing_ancestors = False

    def prefill_starts(self, batch: ScheduleBatch, may_save: Callable[[Req], bool]) -> None:
        """Sees where each request's next step ends, which SGLang's backups do not tell apart."""
        if not forms_chunks(self._controller):
            return
        tree: UnifiedRadixCache = batch.tree_cache
        steps = zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True)
        for request, start, tokens in steps:
            prompt: Sequence[int] = request.origin_input_ids
            self._note_step(prompt, self._whole_pages(start + tokens))
            is_whole_hit = 0 < start == self._whole_pages(len(prompt) - 1)
            # A hit in a model with states or a window can end only where those were saved, with
            # their tails. A session's node may not be in the tree.
            is_plain = self._sources.chunks.pools.keys().isdisjoint((STATES, WINDOW))
            if is_whole_hit and is_plain and request.session is None and may_save(request):
                self._hit_prompt = prompt
                try:
                    tree.write_backup_storage(request.last_node)
                finally:
                    self._hit_prompt = None

    def queue(
        self,
        tree: Any,
        seed: Seed,
        read_path: Callable[[], list[PathNode]],
        enqueue: Callable[[], None],
    ) -> None:
        """`tree` is about to back up a node. This calls `enqueue` to let it, if there is a need."""
        if self._is_queueing_ancestors:  # each of those runs the same patch once more
            enqueue()
            return
        nodes = read_path() if forms_chunks(self._controller) else []
        if self._hit_prompt is not None and (not nodes or nodes[-1].is_busy):
            return
        if not nodes:
            with self._plans.planning(lambda _: self._sources.pages_of(owner_tag(seed.salt))):
                enqueue()
            return
        nodes = self._without_early_windows(nodes)
        pages = [node.pages for node in nodes]
        end = sum(len(each.host_indices) for each in pages)
        if self._hit_prompt is not None:
            path, reason = Path(pages, seed, self._hit_prompt[end:]), Reason.LOCAL_HIT
        else:
            is_step = self._take_step(end, nodes[-1]) and not nodes[-1].has_state
            # SGLang keeps few windows, so a hit may end at each of them, and at no other node.
            if WINDOW in self._sources.chunks.pools:
                is_step = pages[-1].window_indices is None
            path, reason = Path(pages, seed), Reason.STEP if is_step else Reason.END
        with self._plans.planning(_backup_of(path, end, reason)):
            enqueue()
        self._queue_ancestors(tree, path, nodes[:-1])

    def has_backlog(self) -> bool:
        """Whether the pages that wait to be saved fill more than half of the host pool.

        SGLang cannot evict such a page, and loads need the other half of the pool.
        """
        queued = [each for each in list(self._controller.backup_queue.queue) if each is not None]
        # Repairs do not count. However long its prefix, a repair nearly always takes one lookup.
        waiting_tokens = sum(len(each.host_indices) for each in queued if not self._is_repair(each))
        pool = self._sources.pages.pools[KV]
        return 2 * waiting_tokens > pool.memory.slots * pool.page_size

    def _without_early_windows(self, nodes: list[PathNode]) -> list[PathNode]:
        """Leaves only the pages of a sliding window that the last node's backup will read."""
        if not self._chunking.window_pages:
            return nodes
        size = self._chunking.page_size
        ends = list(accumulate(len(node.pages.host_indices) // size for node in nodes))
        start = ends[-2] if len(ends) > 1 else 0
        first = self._chunking.chunk_start(min(start, Window(self._chunking).first_page(ends[-1])))
        kept = len(nodes)
        while kept and ends[kept - 1] > first and nodes[kept - 1].pages.window_indices is not None:
            kept -= 1
        early = [n._replace(pages=n.pages._replace(window_indices=None)) for n in nodes[:kept]]
        return early + nodes[kept:]

    def _queue_ancestors(self, tree: Any, path: Path, ancestors: Sequence[PathNode]) -> None:
        """These backups follow the path's own, so they keep their nodes locked until it is done."""
        self._is_queueing_ancestors = True
        try:
            for node, end in zip(ancestors, path.ends, strict=False):
                repairs_state = node.has_state and not node.is_busy
                if repairs_state or node.pages.window_indices is not None:
                    reason = Reason.EARLIER_STATE if repairs_state else Reason.HOLD
                    with self._plans.planning(_backup_of(path, end, reason)):
                        tree.write_backup_storage(node.handle)
        finally:
            self._is_queueing_ancestors = False

    def _is_repair(self, operation: StorageOperation) -> bool:
        plan = self._plans.of(operation)
        return isinstance(plan, Backup) and plan.is_repair

    def _whole_pages(self, tokens: int) -> int:
        """The tokens in the whole pages that SGLang keeps of a sequence of `tokens`."""
        keyed = tokens - self._chunking.lookahead
        return keyed - keyed % self._chunking.page_size

    def _note_step(self, prompt: Sequence[int], end: int) -> None:
        last_tokens = list(prompt[max(end - LINK_TOKENS, 0) : end])
        if end < self._whole_pages(len(prompt)):
            self._steps[end] = last_tokens
            if len(self._steps) > _MAX_STEPS:
                del self._steps[next(iter(self._steps))]
        elif self._steps.get(end) == last_tokens:  # this prompt ends where another's step did
            del self._steps[end]

    def _take_step(self, end: int, node: PathNode) -> bool:
        """Whether a prefill step ended with this node, which ends at the token `end`."""
        length = len(node.pages.host_indices)
        last_tokens = list(node.pages.tokens[max(length - LINK_TOKENS, 0) : length])
        if self._steps.get(end, [])[-len(last_tokens) :] != last_tokens:
            return False
        del self._steps[end]
        return True


def _backup_of(path: Path, end: int, reason: Reason) -> Callable[[StorageOperation], Backup]:
    """An operation can cover several of the path's last nodes, if they were one when it began."""

    def plan(operation: StorageOperation) -> Backup:
        return Backup(path, end, reason, len(operation.host_indices))

    return plan
