"""The scheduler's half without the engine: follows requests, and plans each step's transfers."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Sequence

from ucm_adapt.keys import Chain
from ucm_adapt.log import logger
from ucm_adapt.store import Partition, Store, Use
from ucm_adapt.vllm.loads import Loads
from ucm_adapt.vllm.messages import Hint, Plan, Report
from ucm_adapt.vllm.request import Tracked
from ucm_adapt.vllm.residents import Residents
from ucm_adapt.vllm.saves import Pool, Saves

# How many requests at the head of the queue have their blocks read ahead.
PREFETCH_AHEAD = 4
# Generated tokens are saved this many at a time, and when their request ends. Nobody can ask
# for them sooner, and a save for each block would be most of our time in a step.
GENERATED_TOKENS_PER_SAVE = 128

_instances: weakref.WeakSet[Planner] = weakref.WeakSet()


def doubt_weights() -> None:
    """Something may have changed the workers' weights, so the next plan has them look."""
    for planner in _instances:
        planner.weights_in_doubt = True


class Planner:
    """A request that has not arrived here bypasses the cache, and is offered nothing."""

    def __init__(
        self,
        store: Store | None,
        pool: Pool,
        namespace: bytes,
        *,
        ranks: int,
        block_tokens: int,
        engine_shares_blocks: bool,
        may_save: bool,
        may_prefetch: bool = False,
    ) -> None:
        self.saves = Saves(pool, ranks)
        shards = [Partition(namespace, shard=rank) for rank in range(ranks)]
        self._residents = Residents(ranks)
        self._loads = Loads(
            store, shards, block_tokens, engine_shares_blocks, self.saves.lately, self._residents
        )
        self._may_prefetch = may_prefetch
        self._queued: dict[str, bool] = {}  # whether each has been prefetched; in order of arrival
        self._about_to_load: set[str] = set()  # in this step, they waited only for us
        # The running requests that `run` has to hear of in every step, not only with new blocks.
        self.prefilling: set[str] = set()
        self._touches: list[Hint] = []
        self._clear_cache = False
        self._pool = pool
        self._namespace = namespace
        self._block_tokens = block_tokens
        self._may_save = may_save
        self._requests: dict[str, Tracked] = {}
        self._unplaced: dict[str, int] = {}  # the tokens of requests that lack only blocks
        self._retired = False
        self.weights_in_doubt = False
        _instances.add(self)

    def arrive(
        self, request_id: str, tokens: Sequence[int], salt: str | None, may_load: bool
    ) -> None:
        if not self._retired:
            chain = Chain(self._namespace, self._block_tokens, salt)
            request = self._requests[request_id] = Tracked(request_id, tokens, chain, may_load)
            self._loads.look_up(request)
            if self._may_prefetch:
                self._queued[request_id] = False

    def offer(self, request_id: str, all_tokens: int, local_tokens: int) -> int | None:
        """How many tokens we can load after the engine's own hit, or None to be asked again."""
        offered: int | None = 0
        if (request := self._requests.get(request_id)) is not None:
            self.preempt(request_id)  # a request that is running would not be asked about
            offered = self._loads.offer(request, local_tokens)
        if offered is None:
            self._about_to_load.add(request_id)
        else:
            self._unplaced[request_id] = all_tokens
        return offered

    def place(self, request_id: str) -> None:
        """The engine has found blocks for the request."""
        self._unplaced.pop(request_id, None)
        self._queued.pop(request_id, None)

    def load(self, request_id: str, block_ids: Sequence[int], tokens: int) -> int:
        """Load what was offered into the request's block table. Returns the number of blocks."""
        return self._loads.start(self._requests[request_id], block_ids, tokens)

    def run(self, request_id: str, new_block_ids: Sequence[int], settled_tokens: int) -> None:
        """The request is running. If it was not before, `new_block_ids` is its whole table.

        `settled_tokens` leaves out what is still being computed.
        """
        if (request := self._requests.get(request_id)) is None:
            return
        if request.running:
            request.block_ids += new_block_ids
            unsaved = settled_tokens - request.saved * self._block_tokens
            if request_id in self.prefilling or unsaved >= GENERATED_TOKENS_PER_SAVE:
                self._save(request, settled_tokens, last_chance=False)
                if request.saved >= request.prefill_blocks:
                    self.prefilling.discard(request_id)
        else:
            if request.loading is None:
                request.used_at_ns = time.time_ns()
            # A hit in the engine's own cache is a use, or the store would lose its hottest heads.
            if head := request.chain.hashes[: request.local_hit]:
                self._touches.append(Hint(request_id, head, Use(request.used_at_ns)))
            self._loads.stop(request)
            request.block_ids = list(new_block_ids)
            request.given_tokens = settled_tokens
            request.prefill_blocks = len(request.tokens) // self._block_tokens
            if self._may_save and request.saved < request.prefill_blocks:
                self.prefilling.add(request_id)

    def preempt(self, request_id: str) -> None:
        """The request has lost its blocks. What it saved can be loaded when it resumes."""
        if (request := self._requests.get(request_id)) is not None and request.running:
            request.given_tokens = request.rechecked = None
            self.prefilling.discard(request_id)
            self._loads.look_up(request)

    def finish(self, request_id: str, settled_tokens: int) -> None:
        """Call this before the engine frees the request's blocks."""
        self.place(request_id)
        self.prefilling.discard(request_id)
        if (request := self._requests.pop(request_id, None)) is not None:
            self._loads.stop(request)
            self._save(request, settled_tokens, last_chance=True)
            request.given_tokens = None

    def plan(self) -> Plan:
        if self._unplaced and max(self._unplaced.values()) > self._pool.free() * self._block_tokens:
            self.saves.make_room()
        saves, cancelled_saves = self.saves.take()
        plan = Plan(
            namespace=self._namespace,
            loads=self._loads.take(),
            saves=saves,
            cancelled_saves=cancelled_saves,
            touches=self._touches,
            prefetches=self._prefetches(),
            recheck_weights=self.weights_in_doubt,
            clear_cache=self._clear_cache,
        )
        self._touches, self.weights_in_doubt, self._clear_cache = [], False, False
        return plan

    def reset(self) -> None:
        """Drop pending saves and the workers' memory tiers. Files are shared, and stay."""
        self.saves.cancel_all()
        self._residents.clear()
        self._clear_cache = True
        self.weights_in_doubt = True  # a reset usually follows an update

    def absorb(self, report: Report) -> None:
        for request_id, good_blocks in report.loaded:
            if (request := self._requests.get(request_id)) is not None:
                self._loads.report(request, good_blocks)
                self._unplaced[request_id] = len(request.tokens)
        for save_id in report.copied:
            self.saves.copied(save_id)
        for save_id, stored in report.saved:
            self.saves.finished(save_id, stored)
        for shard, changes in report.cache_changes:
            self._residents.update(shard, changes)
        if report.weights_replaced and not self._retired:
            logger.warning("the weights were replaced, so the cache is off until a restart")
            self._retired = True
            for request in self._requests.values():
                self._loads.stop(request)
            self._requests.clear()
            self._queued.clear()
            self.prefilling.clear()

    def _prefetches(self) -> list[Hint]:
        hints = []
        for request_id, done in itertools.islice(self._queued.items(), PREFETCH_AHEAD):
            if done or request_id in self._about_to_load:
                continue
            if hint := self._loads.prefetch(self._requests[request_id]):
                self._queued[request_id] = True
                hints.append(hint)
        self._about_to_load.clear()
        return [hint for hint in hints if hint.hashes]

    def _save(self, request: Tracked, settled_tokens: int, last_chance: bool) -> None:
        # Given tokens may belong to a step or a load that is yet to finish. They are in memory
        # for certain once the request has computed something on top of them.
        if request.given_tokens is None or settled_tokens <= request.given_tokens:
            return
        computed = min(settled_tokens, len(request.tokens)) // self._block_tokens
        if computed > request.saved and self._may_save:
            self.saves.add(request, computed, last_chance)
