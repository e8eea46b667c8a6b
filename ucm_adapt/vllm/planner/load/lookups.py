"""Starts each request's lookup, and decides when its result is good enough to act on."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.planner.chains import AnyChain
from ucm_adapt.vllm.planner.handoff import ConsumerState, named_tokens
from ucm_adapt.vllm.planner.request_state import RequestState
from ucm_adapt.vllm.planner.save.saves import Saves
from ucm_adapt.vllm.planner.search.format_1_lookup import Format1Lookup
from ucm_adapt.vllm.planner.search.prefix_lookup import PrefixLookup
from ucm_adapt.vllm.planner.search.tiers import Tiers

# The scheduler waits this long for a lookup, but only while lookups have been this quick. A local
# disk answers well within it, so a miss starts in the same step in which it arrived.
QUICK_LOOKUP_S = 0.001


class Lookups:
    """The owner of each request's `LookupState`."""

    def __init__(self, tiers: Tiers, saves: Saves, metrics: Metrics, exact: bool = True) -> None:
        """Without `exact`, a lookup may overlook a hole in storage, which its load then finds."""
        self._tiers = tiers
        self._format_1_tiers = tiers.in_format_1()
        self._exact = exact
        self._groups = tiers.groups
        self._saves = saves
        self._metrics = metrics
        self._lookups_are_quick = True
        self._warn_of_error = ThrottledWarning()
        self._warn_of_handoff = ThrottledWarning()

    def expect_handoff(self, request: RequestState, last_block: bytes, timeout: float) -> None:
        """Makes the request wait until it hits as far as the block that a prefill server named."""
        # During an upgrade, the prefill server may still write format 1.
        for chain in filter(None, [request.chain, request.format_1_chain]):
            self._hash_all_tokens(request, chain)
            if tokens := named_tokens(chain, last_block):
                request.lookup.consumer = ConsumerState(tokens, timeout)
                return
        advice = "compare the namespaces, unless it is one of a list of prompts"
        self._note_missed_handoff(request, f"its prompt has no such block here: {advice}")

    def start(self, request: RequestState, known: Sequence[int] = ()) -> None:
        """Starts a lookup on the store's threads. `known` is as for `PrefixLookup`."""
        state = request.lookup
        if not state.may_load or request.load.has_failed:
            return
        self._hash_all_tokens(request, request.chain)
        tokens = request.inputs.tokens
        is_consumer, is_producer = state.consumer is not None, request.save.producer is not None
        state.current = PrefixLookup(
            self._tiers,
            request.chain,
            len(tokens),
            # An NFS client may remember "not found" for a chunk that is written a moment later.
            fresh=is_consumer,
            # A producer has to save whatever the consumer cannot see.
            shared_only=is_producer,
            known=known,
            exact=self._exact or is_consumer or is_producer,
        )
        if (chain := request.format_1_chain) is not None:
            state.in_format_1 = Format1Lookup(
                self._format_1_tiers, chain, tokens, state.current, is_consumer, self._exact
            )
        state.is_pending = True

    def restart(self, request: RequestState) -> None:
        """Looks up a request that was preempted, which can load what it has saved meanwhile."""
        request.lookup.retried_miss = None
        self.start(request)

    def stop(self, request: RequestState) -> None:
        """The request runs or has gone, so nobody needs its lookup any more."""
        state = request.lookup
        for lookup in filter(None, [state.current, state.in_format_1]):
            lookup.cancel()
        state.current = state.in_format_1 = None

    def final_hit(self, request: RequestState) -> int | None:
        """How many leading tokens the request can load, or None if it has to wait some more."""
        state = request.lookup
        if state.current is None or request.load.has_failed:
            return 0
        if not self._has_result(request, state.current):
            return None
        while self._should_retry(request, state.current):
            self.start(request)
            if not self._has_result(request, state.current):
                return None
        if state.consumer and self._awaits_handoff(request, state.consumer, state.current):
            return None
        return self.allowed_hit(request, state.best or state.current)

    def is_done(self, request: RequestState, lookup: PrefixLookup) -> bool:
        """Whether the request's current lookup has its result. This never waits for storage."""
        return self._poll(request, lookup, 0) and self._has_result(request, lookup)

    def allowed_hit(self, request: RequestState, lookup: PrefixLookup) -> int:
        """As much of the lookup's hit as the request's own `max_load_tokens` lets us load."""
        limit = request.local_hit + request.params.max_loaded_tokens
        if lookup.hit <= limit:
            return lookup.hit
        # The lookup found a window or a state only for the end of the whole hit.
        return 0 if self._groups.windowed else self._groups.align_down(limit)

    def _hash_all_tokens(self, request: RequestState, chain: AnyChain) -> None:
        tokens = request.inputs.tokens
        chain.extend(tokens, len(tokens) // chain.unit)

    def _poll(self, request: RequestState, lookup: PrefixLookup, timeout: float) -> bool:
        older = request.lookup.in_format_1
        return lookup.poll(timeout) and (older is None or older.poll(timeout))

    def _has_result(self, request: RequestState, lookup: PrefixLookup) -> bool:
        """Polls the lookup. The first time that it is done, this also takes its result in."""
        if not request.lookup.is_pending:
            return True
        if not self._poll(request, lookup, QUICK_LOOKUP_S if self._lookups_are_quick else 0):
            return False
        request.lookup.is_pending = False
        if lookup.slowest_round_s:
            self._lookups_are_quick = lookup.slowest_round_s <= QUICK_LOOKUP_S
        self._saves.skip_stored(request, lookup.stored_blocks, lookup.hit)
        # The prompt shares more with a stored one than it can load, for lack of a window where the
        # two diverge. Once it has saved that window, the next prompt with this prefix loads it all.
        if lookup.hit < lookup.full_attention_hit:
            self._saves.add_tail(request, lookup.full_attention_hit)
        self._count(lookup)
        older = request.lookup.in_format_1
        if error := lookup.error or (older and older.result and older.result.error):
            hit = (request.lookup.best or lookup).hit
            beyond = f" beyond {hit} tokens" if hit else ""
            self._warn_of_error(f"a lookup counts as a miss{beyond}: {error}")
        return True

    def _count(self, lookup: PrefixLookup) -> None:
        tier, metrics = catalogue.TIERS["cache"], self._metrics
        if lookup.uses_memory:
            metrics.add(tier.lookup_blocks, lookup.memory_lookups)
            metrics.add(tier.lookup_hits, lookup.memory_hits)
            metrics.add(catalogue.CACHE_MISSES, lookup.memory_lookups - lookup.memory_hits)
        if lookup.slowest_round_s or lookup.error:
            metrics.count_lookup(lookup.slowest_round_s, bool(lookup.error))

    def _should_retry(self, request: RequestState, lookup: PrefixLookup) -> bool:
        """Whether a block that the lookup missed has been stored while the request was queued.

        Each miss is retried once, so a block that storage has lost again cannot cause a loop.
        """
        if lookup.first_missing == request.lookup.retried_miss:
            return False
        in_memory, was_saved = self._tiers.memory_index.has, self._saves.was_saved_recently
        if not any(was_saved(*block) or in_memory(*block) for block in lookup.first_missing):
            return False
        request.lookup.retried_miss = lookup.first_missing
        return True

    def _awaits_handoff(
        self, request: RequestState, consumer: ConsumerState, lookup: PrefixLookup
    ) -> bool:
        """Whether the request goes on waiting for a prefill server's blocks.

        It gives up only after a lookup that started past the deadline. So a request that sat in
        vLLM's queue for longer than the timeout still gets one fresh lookup.
        """
        hit = (request.lookup.best or lookup).hit
        has_arrived = max(hit, request.local_hit) >= consumer.tokens
        if not (has_arrived or lookup.error or lookup.started >= consumer.deadline):
            if consumer.should_look_again(lookup.started):
                self.start(request, known=lookup.stored_blocks)
            return True
        request.lookup.consumer = None
        self._metrics.observe(catalogue.HANDOFF_MS, (time.monotonic() - consumer.started) * 1e3)
        if not has_arrived:
            late = f"{hit} of {consumer.tokens} tokens came within handoff_timeout_ms"
            self._note_missed_handoff(request, lookup.error or late)
        return False

    def _note_missed_handoff(self, request: RequestState, why: str) -> None:
        self._metrics.add(catalogue.MISSED_HANDOFFS)
        self._warn_of_handoff(f"request_id: {request.id} goes on without its last block: {why}")
