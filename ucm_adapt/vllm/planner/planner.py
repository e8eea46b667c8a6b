"""Follows each request through vLLM's scheduler, and plans each step's loads and saves.

The scheduler side calls these methods, in this order, for a request that hits:

    add_request     The request has arrived, and its lookup starts.
    match           vLLM asks how many tokens we can load. It asks in each step until we know.
    on_allocated    vLLM has allocated the request's blocks.
    start_load      vLLM has taken our match, so the next plan has the load.
    on_scheduled    A step computes some of its tokens, and those of earlier steps are saved.
    on_finished     The rest is saved, before vLLM frees the request's blocks.

Each step ends with `build_plan`, and the workers' answers come back through `apply_report`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from ucm_adapt.metrics import Metrics
from ucm_adapt.params import NO_PARAMS, Params
from ucm_adapt.store import Store
from ucm_adapt.vllm.messages import LoraKey, Plan, Report, Shortfall
from ucm_adapt.vllm.planner.chains import chain_in_format_1, chain_in_format_2
from ucm_adapt.vllm.planner.chunk_ends import ChunkEnds
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.handoff import ProducerState
from ucm_adapt.vllm.planner.inputs import Checkpoint, Inputs
from ucm_adapt.vllm.planner.load.layerwise_guard import LayerwiseGuard
from ucm_adapt.vllm.planner.load.load_choices import LoadChoices, Prefills
from ucm_adapt.vllm.planner.load.loads import Loads
from ucm_adapt.vllm.planner.load.lookups import Lookups
from ucm_adapt.vllm.planner.load.prefetches import Prefetches
from ucm_adapt.vllm.planner.load.quarantine import Quarantine
from ucm_adapt.vllm.planner.load.state_boundary import shared_prefix_boundary
from ucm_adapt.vllm.planner.load.touches import Touches
from ucm_adapt.vllm.planner.lora_keys import LoraKeys
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.pool import BlockPool
from ucm_adapt.vllm.planner.rates.write_backlog import WriteBacklog
from ucm_adapt.vllm.planner.request_state import (
    LookupState,
    RequestState,
    RequestStatus,
    SaveState,
)
from ucm_adapt.vllm.planner.save.prefix_repair import PrefixRepair
from ucm_adapt.vllm.planner.save.save_schedule import SaveSchedule
from ucm_adapt.vllm.planner.save.saves import Saves
from ucm_adapt.vllm.planner.saved_windows import SavedWindows
from ucm_adapt.vllm.planner.search.tiers import Tiers


class Match(NamedTuple):
    """Our answer to vLLM's `get_num_new_matched_tokens`."""

    tokens: int = 0  # how many we can load after the local hit
    layerwise: bool = False  # whether they load during the first forward pass, or before it
    shared_prefix_boundary: int = 0  # where vLLM should keep a state; see state_boundary.py


class _Arrival(NamedTuple):
    """The arguments of `add_request`, for a request whose LoRA adapter has no digest yet."""

    inputs: Inputs
    may_load: bool
    params: Params


class Planner:
    """The owner of each `RequestState`. A request that was never added bypasses the cache."""

    def __init__(
        self,
        store: Store | None,
        pool: BlockPool,
        namespace: bytes,
        groups: Groups,
        options: PlannerOptions,
        metrics: Metrics | None = None,
        format_1_namespace: bytes | None = None,
        prefills: Prefills | None = None,
    ) -> None:
        """`store` is only for lookups, and is None if the pipeline has no shared stage.

        `format_1_namespace` has this model's blocks in format 1, which are read but not written.
        Without `prefills`, the planner does not know how fast the engine is, and loads every hit.
        """
        self.namespace = namespace
        self._format_1_namespace = format_1_namespace
        self.metrics = Metrics() if metrics is None else metrics
        self._tiers = Tiers(store, groups, options.has_memory_tier)
        in_flight_blocks = options.in_flight_tokens(groups) // groups.hash_interval
        self.saves = Saves(
            *(pool, options.ranks, options.draft_tokens > 0, self.metrics),
            backlog=WriteBacklog(options.transfer_timeout, in_flight_blocks),
            memory=self._tiers.memory_index if options.has_memory_tier else None,
        )
        self.lora_keys = LoraKeys(options.ranks)
        self.layerwise_guard = LayerwiseGuard(pool, groups)
        # Whether a request in this namespace has run on KV that it neither computed nor loaded.
        self.has_used_local_hits = False

        self._pool = pool
        self._groups = groups
        self._options = options
        # A hole that a lookup overlooks is cheap only if the load keeps the blocks before it.
        exact = options.layerwise or not groups.is_single_full_attention
        self._lookups = Lookups(self._tiers, self.saves, self.metrics, exact)
        self._choices = LoadChoices(self._tiers, pool.size(), options, self.metrics, prefills)
        self._prefetches = Prefetches(self._lookups, groups, self._choices)
        self._loads = Loads(groups, pool, options.has_prefix_cache, self.metrics)
        self._touches = Touches(groups)
        self._quarantine = Quarantine(pool, options.ranks)
        self._save_schedule = SaveSchedule(self.saves, groups, options.lookahead)
        self._prefix_repair = PrefixRepair(self._tiers, self.saves)

        self._requests: dict[str, RequestState] = {}
        self._awaiting_lora: dict[str, _Arrival] = {}
        self._awaiting_blocks: dict[str, int] = {}  # the length of each, in tokens
        self._ranks_without_layerwise: set[int] = set()
        # These two go in the next plan.
        self._must_clear_memory = False
        self._must_recheck_weights = False

    @property
    def active_requests(self) -> Set[str]:
        """The requests that need `on_scheduled` in every step, even one that adds no block."""
        return self._save_schedule.active_requests

    # One request's way.

    def add_request(
        self, request_id: str, inputs: Inputs, may_load: bool, params: Params = NO_PARAMS
    ) -> None:
        """Starts the request's lookup, or first has the workers hash its LoRA adapter."""
        lora_key = None
        if inputs.adapter is not None:
            lora_key = self.lora_keys.key(inputs.adapter)
            if lora_key is None:
                self.lora_keys.request_digest(inputs.adapter)
                self._awaiting_lora[request_id] = _Arrival(inputs, may_load, params)
                return
        request = self._new_request(request_id, inputs, may_load, params, lora_key)
        self._requests[request_id] = request
        if params.last_block and self._options.handoff_timeout and request.lookup.may_load:
            self._lookups.expect_handoff(request, params.last_block, self._options.handoff_timeout)
        self._lookups.start(request)
        self._choices.add(request)
        # A producer's lookup ignores the memory tiers, so it has asked storage about every block.
        if request.save.may_save and request.save.producer is None:
            self._prefix_repair.add(request)
        if self._options.may_prefetch:
            self._prefetches.add(request_id)

    def match(self, request_id: str, all_tokens: int, local_hit: int) -> Match | None:
        """What we can load for a waiting request. None makes vLLM ask again in its next step."""
        match: Match | None
        if (request := self._requests.get(request_id)) is not None:
            # vLLM asks only about waiting requests, and can do so before it tells of a preemption.
            self.on_preempted(request_id)
            request.local_hit = local_hit
            match = self._match(request)
        else:
            match = None if request_id in self._awaiting_lora else Match()
        if match is None:
            self._prefetches.skip_in_this_step(request_id)
        else:
            self._awaiting_blocks[request_id] = all_tokens
        return match

    def on_allocated(self, request_id: str) -> None:
        """vLLM has allocated blocks for the request."""
        self._awaiting_blocks.pop(request_id, None)
        self._prefetches.remove(request_id)
        request = self._requests.get(request_id)
        if request is not None and (declined := self._choices.on_allocated(request)):
            self._prefetches.on_declined(request, declined)
            self._touches.add_declined_hit(request)

    def start_load(self, request_id: str, match: Match) -> None:
        """vLLM has taken our match, so the next plan loads it into the request's blocks."""
        request = self._requests[request_id]
        request.status, request.used_at_ns = RequestStatus.LOADING, time.time_ns()
        load = self._loads.start(request, match.tokens, match.layerwise)
        self._choices.on_load_started(request, match.tokens, match.layerwise)
        if match.layerwise:
            self.layerwise_guard.add(load, request.inputs.tokens, request.local_hit)
        # The adapter's files may have changed since the workers last hashed it.
        if request.inputs.adapter is not None:
            self.lora_keys.request_digest(request.inputs.adapter)

    def give_up_load(self, request_id: str) -> None:
        """vLLM has dropped what we loaded for the request, which now computes it."""
        if (request := self._requests.get(request_id)) is not None:
            self._loads.give_up(request)

    def limit_saves(self, request_id: str, tokens: int) -> bool:
        """Saves none of the request's KV from `tokens` on. Returns whether it saves at all."""
        if (request := self._requests.get(request_id)) is not None:
            request.inputs = request.inputs.with_save_limit(tokens)
            return request.save.may_save
        if (arrival := self._awaiting_lora.get(request_id)) is not None:
            inputs = arrival.inputs.with_save_limit(tokens)
            self._awaiting_lora[request_id] = arrival._replace(inputs=inputs)
            return True
        return False

    def on_scheduled(
        self,
        request_id: str,
        committed: int,
        start: int,
        end: int,
        checkpoints: Sequence[Checkpoint] = (),
    ) -> None:
        """This step computes the request's tokens from `start` to `end`, which may be equal.

        `committed` is `start`, less the tokens that earlier steps are still computing.
        """
        if checkpoints:
            self.layerwise_guard.add_blocks(request_id, (each.block_id for each in checkpoints))
        if (request := self._requests.get(request_id)) is None:
            return
        is_first_step = request.status is not RequestStatus.RUNNING
        if is_first_step:
            self._start_running(request, start, end)
            if request.status is RequestStatus.FINISHED:
                return
        if not request.save.may_save:
            return
        must_save_again = self._prefix_repair.on_step(request, end, is_first_step)
        if is_first_step or must_save_again:
            self._save_schedule.activate(request)
        if checkpoints:
            self._save_schedule.pin_checkpoints(request, start, checkpoints)
        self._save_schedule.on_step(request, committed, start, end)

    def on_preempted(self, request_id: str) -> None:
        """The request has lost its blocks. It can load what it has saved when it resumes."""
        request = self._requests.get(request_id)
        if request is not None and request.status is RequestStatus.RUNNING:
            request.status = RequestStatus.WAITING
            request.preemptions += 1
            self._save_schedule.stop(request)
            self._lookups.restart(request)

    def on_finished(self, request_id: str, committed: int) -> bytes | None:
        """Call this before vLLM frees the request's blocks.

        Returns the name of the block that a decode server should wait for, if there is one.
        """
        self._awaiting_blocks.pop(request_id, None)
        self._awaiting_lora.pop(request_id, None)
        if (request := self._requests.get(request_id)) is None:
            return None
        last_block, save = None, request.save
        if request.status is RequestStatus.RUNNING and save.may_save:
            self._prefix_repair.repair(request)
            self._save_schedule.on_finished(request, committed)
            if save.producer is not None and not self.saves.is_failing:
                last_block = save.producer.last_block(request.chain, save.next_block, save.windows)
        self._remove(request)
        return last_block

    # Each step.

    def build_plan(self, scheduled: Mapping[str, int]) -> Plan:
        """The workers' part of the step. `scheduled` is vLLM's `num_scheduled_tokens`."""
        if self._awaiting_blocks and not self._fits(max(self._awaiting_blocks.values())):
            self.saves.cancel_slow()
        if self.layerwise_guard:
            self.layerwise_guard.begin_step(scheduled)
        saves, cancelled_saves = self.saves.take()
        loads = self._loads.take()
        self._quarantine.on_loads_planned(loads)
        prefetches, cancelled_prefetches = self._prefetches.take(self._requests)
        reads, ended_loads = self._choices.end_step()
        # In a step with nothing to do, the engine may be asleep and its weights unmapped.
        recheck_weights = self._must_recheck_weights and bool(scheduled or loads)
        plan = Plan(
            namespace=self.namespace,
            loads=loads,
            saves=saves,
            cancelled_saves=cancelled_saves,
            touches=self._touches.take(),
            prefetches=prefetches,
            adapters_to_hash=self.lora_keys.take_digest_requests(),
            recheck_weights=recheck_weights,
            clear_cache=self._must_clear_memory,
            format_1_namespace=self._format_1_namespace,
            reads=reads,
            ended_loads=ended_loads,
            cancelled_prefetches=cancelled_prefetches + ended_loads,
        )
        self._must_clear_memory = False
        if recheck_weights:
            self._must_recheck_weights = False
        return plan

    def apply_report(self, report: Report) -> None:
        """Takes in what the workers have done since their last report."""
        self._quarantine.apply_report(report)
        for request_id, shortfall in report.loaded:
            if (request := self._requests.get(request_id)) is not None:
                self._on_loaded(request, shortfall)
        for request_id, shortfall in report.ended_early:
            if (request := self._requests.get(request_id)) is not None:
                self._loads.on_ended_early(request, shortfall)
        for reading in report.link:
            self._choices.on_reading(reading)
        for save_id in report.copied:
            self.saves.on_copied(save_id)
        for save_id, stored in report.saved:
            self.saves.on_written(save_id, stored)
        for rank, changes in report.cache_changes:
            self._tiers.memory_index.update(rank, changes)
        for rank, can_load_layerwise in report.layerwise:
            if can_load_layerwise:
                self._ranks_without_layerwise.discard(rank)
            else:
                self._ranks_without_layerwise.add(rank)
        for snapshot in report.metrics:
            self.metrics.merge(snapshot)
        if report.adapters:
            self._on_lora_digests(report.adapters)

    # The whole engine.

    def pins(self) -> list[int]:
        """A block id for every pin that we hold in vLLM's pool."""
        return self.saves.pins(self._requests.values()) + self._quarantine.pins()

    def recheck_weights(self) -> None:
        """Has the workers fingerprint their weights again, before they next load or save."""
        self._must_recheck_weights = True

    def reset(self) -> None:
        """Drops the pending saves and the workers' memory tiers. Files are shared, and stay."""
        self.saves.cancel_all()
        self._clear_memory_tiers()
        self.recheck_weights()  # a reset usually follows an update of the weights

    def move_to(self, namespace: bytes) -> None:
        """Leaves the namespace, since it stands for weights that the workers no longer have."""
        self.namespace, self.has_used_local_hits = namespace, False
        self._format_1_namespace = None
        self.saves.leave_namespace()
        self._clear_memory_tiers()
        self._rehash(lambda request: True)

    def _new_request(
        self,
        request_id: str,
        inputs: Inputs,
        may_load: bool,
        params: Params,
        lora_key: LoraKey | None,
    ) -> RequestState:
        groups, options = self._groups, self._options
        in_format_1 = inputs, lora_key, groups.hash_block_size, options.lookahead
        in_format_2 = inputs, lora_key, groups.hash_interval, options.lookahead
        older = self._format_1_namespace
        may_save = options.may_save and params.save
        producer = None
        is_decoded_elsewhere = params.do_remote_decode or options.only_prefills
        # While storage loses our saves, a consumer would wait in vain for any block that we named.
        if (
            options.names_last_block
            and is_decoded_elsewhere
            and may_save
            and not self.saves.is_failing
        ):
            producer = ProducerState(groups, len(inputs.tokens), options.lookahead)
        return RequestState(
            request_id,
            inputs.with_save_limit(params.max_saved_tokens),
            params,
            chain_in_format_2(self.namespace, *in_format_2)
            if options.uses_chunks
            else chain_in_format_1(self.namespace, *in_format_1),
            lora_key,
            LookupState(may_load and params.load),
            SaveState(
                may_save, [0] * len(groups.all), SavedWindows(groups), ChunkEnds(groups), producer
            ),
            format_1_chain=None if older is None else chain_in_format_1(older, *in_format_1),
            prompt_tokens=len(inputs.tokens),
        )

    def _match(self, request: RequestState) -> Match | None:
        if (hit := self._lookups.final_hit(request)) is None:
            return None
        if (loadable := self._loads.loadable_tokens(request, hit)) is None:
            return None
        if (tokens := self._choices.choose(request, loadable)) is None:
            return None
        end = request.local_hit + tokens
        return Match(
            tokens,
            layerwise=tokens > 0 and self._can_load_layerwise(request, end),
            shared_prefix_boundary=shared_prefix_boundary(
                request, end, self._groups, self._options
            ),
        )

    def _can_load_layerwise(self, request: RequestState, end: int) -> bool:
        if not self._options.layerwise or self._ranks_without_layerwise:
            return False
        if not self._choices.allows_layerwise(request):
            return False
        tokens = len(request.inputs.tokens)
        if end + 1 >= tokens:  # with one token left to compute, there is nothing to overlap with
            return False
        # vLLM forgets to count the block for a state that is loaded in the same step, and crashes
        # if the pool then runs out.
        return not self._groups.recurrent or self._fits(tokens)

    def _on_loaded(self, request: RequestState, shortfall: Shortfall) -> None:
        """One rank's load has ended."""
        self._choices.on_load_ended(request)
        if shortfall:
            self._loads.on_shortfall(request, shortfall)
            for group, position in shortfall.items():
                self.saves.rewind_to(request, group, position)
        if request.status is RequestStatus.LOADING:  # it needs blocks for the rest of its prompt
            self._awaiting_blocks[request.id] = len(request.inputs.tokens)

    def _start_running(self, request: RequestState, start: int, end: int) -> None:
        has_loaded = request.status is RequestStatus.LOADING
        if has_loaded:
            self._loads.add_working_states(request, end)
        else:
            request.used_at_ns = time.time_ns()
        if request.local_hit:
            self._touches.add_local_hit(request)
        self._lookups.stop(request)
        self._loads.stop(request)
        self._choices.remove(request)
        request.status = RequestStatus.RUNNING
        request.cached_tokens, request.prefill_tokens = start, len(request.inputs.tokens)

        # Cached tokens that we did not load come from vLLM's prefix cache or another connector.
        if request.local_hit or (start and not has_loaded):
            self.has_used_local_hits = True
            adapter = request.inputs.adapter
            if adapter is not None and self.lora_keys.is_ambiguous(adapter):
                self._remove(request)  # those tokens may be from other weights, so it saves nothing

    def _remove(self, request: RequestState) -> None:
        """Stops following the request. Its saves that have started go on."""
        del self._requests[request.id]
        request.status = RequestStatus.FINISHED
        self._prefetches.remove(request.id)
        self._lookups.stop(request)
        self._loads.stop(request)
        self._choices.remove(request)
        self._save_schedule.stop(request)
        self._prefix_repair.remove(request)

    def _clear_memory_tiers(self) -> None:
        self._tiers.memory_index.clear()
        self._must_clear_memory = True

    def _rehash(self, is_outdated: Callable[[RequestState], bool]) -> None:
        """Adds each outdated request again, with new hashes, if it has no KV yet.

        A request that loads or runs has KV of the old weights, so it bypasses the cache from here.
        """
        for request in list(filter(is_outdated, self._requests.values())):
            was_waiting = request.status is RequestStatus.WAITING
            self._remove(request)
            if was_waiting:
                may_load = request.lookup.may_load
                self.add_request(request.id, request.inputs, may_load, request.params)

    def _on_lora_digests(self, digests: Sequence[tuple[int, int, bytes]]) -> None:
        unreadable = self.lora_keys.update(digests)
        self._rehash(self._has_outdated_lora_key)
        for request_id, arrival in list(self._awaiting_lora.items()):
            adapter = arrival.inputs.adapter
            if adapter is None or adapter.id in unreadable:
                del self._awaiting_lora[request_id]  # it bypasses the cache
            elif self.lora_keys.key(adapter):
                del self._awaiting_lora[request_id]
                self.add_request(request_id, *arrival)

    def _has_outdated_lora_key(self, request: RequestState) -> bool:
        adapter = request.inputs.adapter
        return adapter is not None and self.lora_keys.key(adapter) != request.lora_key

    def _fits(self, tokens: int) -> bool:
        """Whether the pool surely has the free blocks for a request of this length."""
        return self._options.blocks_for(self._groups, tokens) <= self._pool.free()
