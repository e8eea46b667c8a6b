"""The scheduler's half without the engine: follows requests, and plans each step's transfers."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ucm_adapt.keys import Chain
from ucm_adapt.metrics import Metrics
from ucm_adapt.params import NO_PARAMS, Params
from ucm_adapt.store import Store
from ucm_adapt.vllm.messages import Hint, Plan, Report
from ucm_adapt.vllm.planner.coverage import Coverage
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.handoff import Promise
from ucm_adapt.vllm.planner.layerwise_guard import Unverified
from ucm_adapt.vllm.planner.loads import Loads
from ucm_adapt.vllm.planner.lookup import Shelves
from ucm_adapt.vllm.planner.lora_keys import LoraKeys
from ucm_adapt.vllm.planner.options import Launch
from ucm_adapt.vllm.planner.pool import Pool
from ucm_adapt.vllm.planner.prefetches import PREFETCH_AHEAD, Prefetches
from ucm_adapt.vllm.planner.prefix_repair import Heads
from ucm_adapt.vllm.planner.quarantine import Quarantine
from ucm_adapt.vllm.planner.request_state import Checkpoint, Inputs, Tracked
from ucm_adapt.vllm.planner.save_schedule import GENERATED_TOKENS_PER_SAVE, Pace
from ucm_adapt.vllm.planner.saves import Saves

__all__ = ["GENERATED_TOKENS_PER_SAVE", "PREFETCH_AHEAD", "Launch", "Offer", "Planner"]


class Offer(NamedTuple):
    tokens: int = 0  # that we can load after the engine's own hit
    layerwise: bool = False
    # Where this prompt parts from a stored one, if there is no state to resume from there.
    junction: int = 0


class Planner:
    """A request that has not arrived here bypasses the cache, and is offered nothing."""

    def __init__(
        self,
        store: Store | None,
        pool: Pool,
        namespace: bytes,
        groups: Groups,
        launch: Launch,
        tally: Metrics | None = None,
    ) -> None:
        self.namespace = namespace
        self.tally = Metrics() if tally is None else tally
        self.saves = Saves(pool, launch.ranks, launch.draft_tokens > 0, self.tally)
        self._quarantine = Quarantine(pool, launch.ranks)
        self._pace = Pace(self.saves, groups, launch.lookahead)
        self.unverified = Unverified(pool, groups)
        # The running requests that `run` has to hear of in every step, not only with new blocks.
        self.watched = self._pace.watched
        self.weights_in_doubt = False
        self.has_saved_local_hits = False  # in this namespace
        self._pool = pool
        self._groups = groups
        self._launch = launch
        self._shelves = Shelves(store, groups, launch.has_memory_tier)
        self._loads = Loads(
            self._shelves, pool, launch.engine_shares_blocks, self.saves.saved_lately, self.tally
        )
        self._heads = Heads(self._shelves)
        self._prefetches = Prefetches(self._loads)
        self.adapters = LoraKeys(launch.ranks)
        self._requests: dict[str, Tracked] = {}
        self._unkeyed: dict[str, tuple[Inputs, bool, Params]] = {}  # until adapters are hashed
        self._unplaced: dict[str, int] = {}  # the tokens of requests that lack only blocks
        self._whole_block_ranks: set[int] = set()
        self._touches: list[Hint] = []
        self._clear_cache = False

    def arrive(
        self, request_id: str, inputs: Inputs, may_load: bool, params: Params = NO_PARAMS
    ) -> None:
        launch, key = self._launch, None
        if inputs.adapter is not None and (key := self.adapters.key(inputs.adapter)) is None:
            self.adapters.ask(inputs.adapter)
            self._unkeyed[request_id] = inputs, may_load, params
            return
        chain = Chain(
            self.namespace,
            self._groups.unit,
            inputs.salt,
            adapter=key.digests if key else (),
            media=inputs.media,
            lookahead=launch.lookahead,
        )
        saved = [0 for _ in self._groups]
        inputs = inputs.saved_up_to(params.max_saved_tokens)
        request = Tracked(request_id, inputs, chain, may_load and params.load, saved, key)
        request.params, request.may_save = params, launch.may_save and params.save
        request.coverage = Coverage(self._groups) if self._groups.fleeting else None
        self._requests[request_id] = request
        hands_over = launch.names_last_block and (params.do_remote_decode or launch.only_prefills)
        if hands_over and request.may_save and not self.saves.failing:
            request.promise = Promise(self._groups, len(inputs.tokens), launch.lookahead)
        if params.last_block and launch.handoff_timeout and request.may_load:
            self._loads.expect(request, params.last_block, launch.handoff_timeout)
        self._loads.look_up(request)
        # A request that hands over has looked in storage itself.
        if request.may_save and request.promise is None:
            self._heads.arrive(request)
        if launch.may_prefetch:
            self._prefetches.queue(request_id)

    def offer(self, request_id: str, all_tokens: int, local_tokens: int) -> Offer | None:
        """None means that we have to be asked again."""
        offer: Offer | None = None if request_id in self._unkeyed else Offer()
        if (request := self._requests.get(request_id)) is not None:
            self.preempt(request_id)  # a request that is running would not be asked about
            offer = self._offer(request, local_tokens)
        if offer is None:
            self._prefetches.skip(request_id)
        else:
            self._unplaced[request_id] = all_tokens
        return offer

    def place(self, request_id: str) -> None:
        """The engine has found blocks for the request."""
        self._unplaced.pop(request_id, None)
        self._prefetches.drop(request_id)

    def load(self, request_id: str, offer: Offer) -> None:
        """The engine has taken the offer."""
        request = self._requests[request_id]
        load = self._loads.start(request, offer.tokens, offer.layerwise)
        if offer.layerwise:
            self.unverified.add(load, request.inputs.tokens, request.local_tokens)
        if request.inputs.adapter is not None:
            self.adapters.ask(request.inputs.adapter)

    def give_up_load(self, request_id: str) -> None:
        """The engine has dropped what we loaded for the request, which now computes it."""
        if (request := self._requests.get(request_id)) is not None:
            request.load_failed = True

    def limit_saves(self, request_id: str, tokens: int) -> bool:
        """Save none of the request's KV from there on. Returns whether we might have."""
        if (request := self._requests.get(request_id)) is not None:
            request.inputs = request.inputs.saved_up_to(tokens)
            return request.may_save
        if request_id in self._unkeyed:
            inputs, may_load, params = self._unkeyed[request_id]
            self._unkeyed[request_id] = inputs.saved_up_to(tokens), may_load, params
        return request_id in self._unkeyed

    def run(
        self,
        request_id: str,
        settled: int,
        start: int,
        end: int,
        checkpoints: Sequence[Checkpoint] = (),
    ) -> None:
        """This step computes the request's tokens from `start` to `end`, which may be none.

        `settled` leaves out what earlier steps are still computing.
        """
        if checkpoints:
            self.unverified.add_blocks(request_id, (each.block_id for each in checkpoints))
        request = self._requests.get(request_id)
        is_first_step = request is not None and not request.running
        if request is not None and is_first_step:
            request = self._begin(request, start, end)
        if request is not None and request.may_save:
            self._heads.check(request, end)
            if self._heads.mend(request, is_first_step):
                self.watched.add(request_id)
            self._pace.hold_checkpoints(request, start, checkpoints)
            self._pace.step(request, settled, start, end)

    def preempt(self, request_id: str) -> None:
        """The request has lost its blocks. What it saved can be loaded when it resumes."""
        if (request := self._requests.get(request_id)) is not None and request.running:
            self._stop(request)
            request.preemptions, request.rechecked = request.preemptions + 1, None
            self._loads.look_up(request)

    def finish(self, request_id: str, settled: int) -> bytes | None:
        """Call this before the engine frees its blocks. Returns the one to name, if any."""
        self.place(request_id)
        self._unkeyed.pop(request_id, None)
        if (request := self._requests.pop(request_id, None)) is None:
            return None
        last_block = None
        if request.running and request.may_save:
            self._heads.mend(request)
            self._pace.finish(request, settled)
            if request.promise is not None and not self.saves.failing:
                last_block = request.promise.last_block(request.chain, request.saved)
        self._stop(request)
        return last_block

    def plan(self, scheduled: Mapping[str, int]) -> Plan:
        if self._unplaced and not self._fits(max(self._unplaced.values())):
            self.saves.make_room()
        if self.unverified:
            self.unverified.begin_step(scheduled)
        saves, cancelled_saves = self.saves.take()
        loads = self._loads.take()
        self._quarantine.watch(loads)
        # In a step with nothing to do, the engine may be asleep, and its weights unmapped.
        recheck = self.weights_in_doubt and bool(scheduled or loads)
        plan = Plan(
            namespace=self.namespace,
            loads=loads,
            saves=saves,
            cancelled_saves=cancelled_saves,
            touches=self._touches,
            prefetches=self._prefetches.take(self._requests),
            adapters_to_hash=self.adapters.take_asks(),
            recheck_weights=recheck,
            clear_cache=self._clear_cache,
        )
        self._touches, self._clear_cache = [], False
        self.weights_in_doubt &= not recheck
        return plan

    def absorb(self, report: Report) -> None:
        self._quarantine.absorb(report)
        for request_id, shortfall in report.loaded:
            if (request := self._requests.get(request_id)) is not None:
                self._loads.report(request, shortfall)
                if request.load is not None:
                    self._unplaced[request_id] = len(request.inputs.tokens)
        for save_id in report.copied:
            self.saves.copied(save_id)
        for save_id, stored in report.saved:
            self.saves.finished(save_id, stored)
        for rank, changes in report.cache_changes:
            self._shelves.residents.update(rank, changes)
        for rank, able in report.layerwise:
            (self._whole_block_ranks.discard if able else self._whole_block_ranks.add)(rank)
        for figures in report.figures:
            self.tally.merge(figures)
        if report.adapters:
            self._learn_adapters(report)

    def pins(self) -> list[int]:
        return self.saves.pins(self._requests.values()) + self._quarantine.pins()

    def reset(self) -> None:
        """Drop pending saves and the workers' memory tiers. Files are shared, and stay."""
        self.saves.cancel_all()
        self._shelves.residents.clear()
        self._clear_cache = True
        self.weights_in_doubt = True  # a reset usually follows an update

    def move_to(self, namespace: bytes) -> None:
        self.namespace, self.has_saved_local_hits = namespace, False
        self._shelves.residents.clear()
        self._clear_cache = True
        self._rekey(lambda request: True)

    def _offer(self, request: Tracked, local_tokens: int) -> Offer | None:
        tokens = self._loads.offer(request, local_tokens)
        if tokens is None:
            return None
        end, search = local_tokens + tokens, request.search
        # With one token left to compute, there is nothing to overlap the load with.
        partial = tokens > 0 and end + 1 < len(request.inputs.tokens)
        layerwise = partial and self._launch.layerwise and not self._whole_block_ranks
        # vLLM forgets to count the block for a state that is loaded in the same step, and
        # crashes if the pool then runs out.
        if layerwise and self._groups.states:
            layerwise = self._fits(len(request.inputs.tokens))
        junction = search.reach if search and self._groups.states and search.reach > end else 0
        # Of a prompt that ends on a boundary, the engine would keep only the last state.
        if request.promise is not None and self._groups.states and request.promise.reach > end:
            ends_on_one = len(request.inputs.tokens) % self._groups.span == 0
            junction = request.promise.reach if ends_on_one else junction
        # The engine would keep its only state inside a block, where no key of ours ends.
        if self._launch.keeps_states_inside_blocks and request.may_save and not junction:
            longest = self._groups.longest_hit(len(request.inputs.tokens), self._launch.lookahead)
            junction = longest if longest > end else 0
        # The part of its prompt that a request lets us save is no good without a state at its end.
        limit = request.params.max_saved_tokens // self._groups.span * self._groups.span
        if self._groups.states and request.may_save and end < limit < len(request.inputs.tokens):
            junction = limit
        return Offer(tokens, layerwise, junction)

    def _begin(self, request: Tracked, start: int, end: int) -> Tracked | None:
        """Returns None for a request that will save nothing."""
        has_loaded = request.load is not None
        if request.load is None:
            request.used_at_ns = time.time_ns()
        elif request.load.layerwise:
            self._loads.fill_running_states(request, request.load, end)
        # A hit in the engine's own cache is a use, or the store would lose its hottest heads.
        for group in self._groups if request.local_tokens else ():
            run = request.run(group, group.needed(request.local_tokens), [], request.used_at_ns)
            self._touches.append(Hint(request.id, run))
        self._loads.stop(request)
        request.given, request.prefill = start, len(request.inputs.tokens)
        # Tokens that we did not load come from the engine's cache, or from another connector's.
        if request.local_tokens or (start and not has_loaded):
            self.has_saved_local_hits = True
            adapter = request.inputs.adapter
            if adapter is not None and self.adapters.is_ambiguous(adapter):
                del self._requests[request.id]
                return None
        if request.may_save:
            self.watched.add(request.id)
        return request

    def _stop(self, request: Tracked) -> None:
        self._loads.stop(request)
        self.saves.let_go(request)
        self.watched.discard(request.id)
        request.given = None

    def _rekey(self, is_outdated: Callable[[Tracked], bool]) -> None:
        """Waiting requests start afresh. The others have KV of the old weights, and bypass."""
        for request in list(filter(is_outdated, self._requests.values())):
            has_kv = request.running or request.load is not None
            self._stop(self._requests.pop(request.id))
            self._prefetches.drop(request.id)
            if not has_kv:
                self.arrive(request.id, request.inputs, request.may_load, request.params)

    def _learn_adapters(self, report: Report) -> None:
        unreadable = self.adapters.update(report.adapters)
        key = self.adapters.key
        self._rekey(lambda r: r.inputs.adapter is not None and key(r.inputs.adapter) != r.adapter)
        for request_id, (inputs, may_load, params) in list(self._unkeyed.items()):
            if inputs.adapter is not None and inputs.adapter.id in unreadable:
                del self._unkeyed[request_id]
            elif inputs.adapter is not None and key(inputs.adapter):
                del self._unkeyed[request_id]
                self.arrive(request_id, inputs, may_load, params)

    def _fits(self, tokens: int) -> bool:
        return self._launch.blocks_for(self._groups, tokens) <= self._pool.free()
