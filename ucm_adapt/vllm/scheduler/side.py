"""The connector's scheduler side: turns vLLM's requests and steps into calls on the planner."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.config import Settings, environment_warnings
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Snapshot
from ucm_adapt.params import LAST_BLOCK, read_params
from ucm_adapt.store import Store
from ucm_adapt.vllm import events
from ucm_adapt.vllm.messages import Plan, Report
from ucm_adapt.vllm.metadata import Handshake
from ucm_adapt.vllm.namespace.selection import select_private, select_shared
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.planner import Match, Planner
from ucm_adapt.vllm.scheduler import bypass, checkpoints, handshake
from ucm_adapt.vllm.scheduler.block_pool import VllmBlockPool, groups_of
from ucm_adapt.vllm.scheduler.idle_steps import IdleSteps
from ucm_adapt.vllm.scheduler.media.items import MediaItems
from ucm_adapt.vllm.scheduler.prefills import VllmPrefills
from ucm_adapt.vllm.scheduler.provenance.tracker import Provenance
from ucm_adapt.vllm.scheduler.remote_kv_waits import RemoteKVWaits
from ucm_adapt.vllm.scheduler.reporting import Reporting
from ucm_adapt.vllm.scheduler.requests import inputs_of, lora_adapter_of
from ucm_adapt.vllm.scheduler.tracing import Tracing
from ucm_adapt.vllm.startup import other_connectors

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class SchedulerSide:
    """vLLM builds this before its KV cache manager, so it is complete only after `on_handshake`."""

    # `on_handshake` sets these, before vLLM admits any request.
    planner: Planner
    _groups: Groups
    _options: PlannerOptions
    _pool: VllmBlockPool
    _prefills: VllmPrefills
    _provenance: Provenance
    _remote_kv_waits: RemoteKVWaits

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        from vllm.v1.core.sched.scheduler import Scheduler

        # vLLM does not pass a connector the scheduler that builds it.
        self.engine: Scheduler | None = enclosing(Scheduler)
        self._config = config
        self._settings = settings
        self._media = MediaItems(config)
        self._ranks: list[Handshake] = []
        self._requests: dict[str, Request] = {}  # also those that bypass the cache
        self._matches: dict[str, tuple[int, Match]] = {}  # with the local hit, until allocation
        self._unreported: set[str] = set()  # the requests whose hit has yet to be logged
        self._prefix_cache_is_stale = False  # vLLM's, which can hold KV of the old weights
        self._reporting = Reporting(is_enabled=False, store=None, earlier_siblings=())
        self._tracing = Tracing(settings)
        self._warn_of_params = ThrottledWarning()
        self._warn_of_taint = ThrottledWarning()
        for warning in (*settings.warnings, *environment_warnings(bool(settings.sparse))):
            logger.warning("%s", warning)
        # Only the workers hold or write blocks. This store is for looking them up.
        self.store = Store(settings.store.for_lookups()) if settings.store.is_shared else None
        self._idle_steps = IdleSteps(config, settings, self.store)
        # A MultiConnector gives each child a copy of the configuration, which vLLM does not read.
        engine_config = config if self.engine is None else self.engine.vllm_config
        _recompute_failed_loads(engine_config)
        self._engine_offloads = other_connectors.has_offloading(engine_config.kv_transfer_config)

    def on_handshake(self, handshakes: Sequence[Handshake]) -> None:
        """Chooses the namespace from what the workers have found, and builds the planner."""
        if self.engine is None:
            raise UnsupportedError("UCMConnector has to be built by vLLM's scheduler")
        config, settings = self._config, self._settings
        ranks = handshake.verified_ranks(handshakes, config, settings)
        if self._ranks:  # vLLM repeats the handshake after a sleep
            return
        self._ranks = ranks
        self._pool = VllmBlockPool(self.engine.kv_cache_manager)
        self._groups = groups_of(self.engine.kv_cache_manager, ranks, settings.chunk_tokens)
        handshake.require_supported_groups(self._groups, ranks)

        siblings = [s for s in events.schedulers_of(self.engine) if isinstance(s, SchedulerSide)]
        self._reporting = Reporting(
            settings.enable_metrics, self.store, [sibling._reporting for sibling in siblings]
        )
        metrics = self._reporting.metrics
        if settings.enable_metrics:
            self._idle_steps.start(metrics)
        self._options = handshake.planner_options(
            config, settings, self.engine, self._groups, ranks, [s._options for s in siblings]
        )
        groups, fields = self._groups, [rank.fields for rank in ranks]
        shared = select_shared(
            config, settings, groups.hash_block_size, groups.chunk_tokens, fields
        )
        self._prefills = VllmPrefills(self.engine, self._options.draft_tokens)
        self.planner = Planner(
            *(self.store, self._pool, shared.id, groups, self._options, metrics),
            format_1_namespace=shared.format_1,
            prefills=self._prefills,
        )
        self._provenance = Provenance(self.engine, self.planner.lora_keys)
        self._remote_kv_waits = RemoteKVWaits(self.engine)
        events.add_scheduler(self)

    def close(self, timeout: float) -> None:
        """Stops our threads, and waits up to `timeout` seconds for the trace to be written."""
        events.remove_scheduler(self)
        self._idle_steps.close()
        self._tracing.close(timeout)

    # One request's way.

    def bypass_reason(self, request: Request) -> str | None:
        """An input that shapes the request's KV and that our hashes do not cover, if it has one."""
        return bypass.uncovered_input(request) or self._media.bypass_reason(request)

    def on_new_request(self, request: Request) -> None:
        """Hands the request to the planner, which starts its lookup, unless it has to bypass."""
        request_id = request.request_id
        self._requests[request_id] = request
        self._unreported.add(request_id)
        if adapter := lora_adapter_of(request):
            self.planner.lora_keys.note_use(adapter)
        self._provenance.on_new_request(request)
        if reason := self.bypass_reason(request):
            logger.info("request_id: %s bypasses the cache: it has %s", request_id, reason)
            return
        inputs = inputs_of(request, self._media.of(request))
        if self._settings.sparse:  # tokens that are decoded with sparse attention have inexact KV
            inputs = inputs.with_save_limit(request.num_prompt_tokens)
        params = read_params(request.kv_transfer_params, self._warn_of_params)
        # A request that opts out of saving is not traced, since a trace is a stored record too.
        if params.save and params.max_saved_tokens >= request.num_prompt_tokens:
            namespace = self.planner.namespace
            self._tracing.begin(request_id, namespace, inputs, request.prompt_token_ids)
        if request.num_prompt_tokens >= self._settings.persist_token_threshold:
            self.planner.add_request(request_id, inputs, bypass.may_load(request), params)

    def match(self, request: Request, local_hit: int) -> Match | None:
        """What we can load for the request. None makes vLLM ask again in its next step."""
        request_id, guard = request.request_id, self.planner.layerwise_guard
        if guard and guard.must_wait(request_id, request.all_token_ids, local_hit):
            return None
        if self._remote_kv_waits.must_yield(request):
            return None
        match = self.planner.match(request_id, request.num_tokens, local_hit)
        if match is None:
            return None
        # A step that is still in flight from before a preemption would be mistaken for the step
        # that loads. And a pass that is thrown away would use up a seeded request's random numbers.
        sampling: SamplingParams = request.sampling_params
        if request.num_in_flight_tokens or sampling.seed is not None:
            match = match._replace(layerwise=False)
        boundary = max(request.shared_prefix_boundary, match.shared_prefix_boundary)
        request.shared_prefix_boundary = boundary
        self._matches[request_id] = local_hit, match
        self._provenance.on_matched(request, local_hit)
        return match

    def on_allocated(self, request: Request, tokens_to_load: int) -> None:
        """vLLM has allocated the request's blocks, and we are to load that many tokens into them.

        vLLM calls this again when the load has ended, with no tokens and no new match before it.
        """
        request_id = request.request_id
        is_newly_matched = request_id in self._matches
        local_hit, match = self._matches.pop(request_id, (0, Match()))
        if is_newly_matched:
            self._provenance.on_allocated(request_id, local_hit, tokens_to_load)
        self.planner.on_allocated(request_id)
        if tokens_to_load:
            self.planner.start_load(request_id, match._replace(tokens=tokens_to_load))
            if not match.layerwise:
                self._remote_kv_waits.add(request)
        else:
            self._remote_kv_waits.remove(request)
        if request_id in self._unreported:
            self._unreported.remove(request_id)
            prompt, alignment = request.num_prompt_tokens, self._groups.alignment
            self._reporting.record_hit(request_id, prompt, local_hit, tokens_to_load, alignment)

    def on_finished(self, request: Request) -> dict[str, str] | None:
        """Saves the rest of the request. Returns the `kv_transfer_params` of its answer."""
        request_id = request.request_id
        self._requests.pop(request_id, None)
        self._matches.pop(request_id, None)
        self._unreported.discard(request_id)
        self._prefills.on_finished()
        self._provenance.on_finished(request)
        self._tracing.end(request_id, request.num_output_tokens)
        # vLLM counts a token as computed once it is scheduled, so those in flight are taken off.
        committed = request.num_computed_tokens - request.num_in_flight_tokens
        last_block = self.planner.on_finished(request_id, committed)
        return None if last_block is None else {LAST_BLOCK: last_block.hex()}

    # Each step.

    def build_plan(self, step: SchedulerOutput) -> Plan:
        """Tells the planner what vLLM has scheduled, and returns the workers' part of the step."""
        planner, scheduled = self.planner, step.num_scheduled_tokens
        self._idle_steps.on_step()
        self._prefills.on_step(step)
        for request_id in step.preempted_req_ids or ():
            planner.on_preempted(request_id)
            planner.saves.cancel_slow()
        for request_id, (token, reason) in self._provenance.on_step(step, self._requests).items():
            if planner.limit_saves(request_id, token):
                self._warn_of_taint(
                    f"request_id: {request_id} saves nothing from token {token} on: {reason}"
                )
        # Most requests in a decode step have nothing to save, and are left out to spare the time.
        cached = step.scheduled_cached_reqs
        new = [each.req_id for each in step.scheduled_new_reqs]
        with_new_blocks = itertools.compress(cached.req_ids, cached.new_block_ids)
        states = checkpoints.of_step(step)
        for request_id in dict.fromkeys(
            [*new, *with_new_blocks, *states, *planner.active_requests]
        ):
            request: Request = self._requests[request_id]
            start = request.num_computed_tokens
            end = start + scheduled.get(request_id, 0)
            committed = start - request.num_in_flight_tokens  # `start` counts those in flight too
            planner.on_scheduled(request_id, committed, start, end, states.get(request_id, ()))
        return planner.build_plan(scheduled)

    def on_loads_ended(self, request_ids: set[str]) -> None:
        """Every rank has ended the loads of these requests, which wait for remote KV."""
        self._remote_kv_waits.on_loads_ended(request_ids)

    def apply_report(self, report: Report) -> None:
        """Takes in what the workers have done since their last report."""
        self.planner.apply_report(report)
        for request_id, _ in report.stalled:
            # vLLM would have the request compute in blocks that the stalled copy can overwrite.
            if request_id in self._requests:
                self._remote_kv_waits.discard_load(self._requests[request_id])
        if self.planner.namespace in report.outdated:
            self._prefix_cache_is_stale = True
            self._provenance.on_weights_replaced()
            self._go_private("the weights were replaced")

    def take_metrics(self) -> Snapshot | None:
        return self._reporting.take_snapshot()

    def wants_step(self) -> bool:
        """Whether an engine with no request has to keep stepping, for transfers or for metrics."""
        if self.planner.saves.has_pending or self._remote_kv_waits.has_pending_loads:
            return True
        self._idle_steps.send_stats_if_paused()
        return self._idle_steps.wants_step

    def will_free_blocks(self) -> bool:
        """vLLM has run out of blocks. Returns whether it gets some back once our saves end."""
        self.planner.saves.cancel_slow()
        return self.planner.saves.pins_unused_blocks

    # The events of events.py.

    def serves(self, engine: object) -> bool:
        """Whether `engine` is this side's `Scheduler`, or that scheduler's `KVCacheManager`."""
        return self.engine is not None and engine in (self.engine, self.engine.kv_cache_manager)

    def on_weights_may_have_changed(self) -> None:
        """Has the workers fingerprint their weights again."""
        self.planner.recheck_weights()

    def on_step_output(
        self, scheduled: Mapping[str, int], invalid_blocks: set[int], restart: Callable[[str], None]
    ) -> None:
        """Restarts each request whose layerwise load failed, and evicts what it computed."""
        if guard := self.planner.layerwise_guard:
            for request_id in guard.end_step(scheduled, invalid_blocks):
                restart(request_id)
                guard.evict_blocks(request_id)

    def reset_despite_saves(self, reset: Callable[[], bool]) -> bool:
        """Resets vLLM's prefix cache, which refuses to be reset while any block is referenced."""
        with self._unpinned(self.planner.pins()):
            was_reset = reset()
        if was_reset and self._prefix_cache_is_stale and self.planner.has_used_local_hits:
            # What we saved since the update may rest on KV of the old weights.
            self._go_private("vLLM's prefix cache had outlived the weights")
        if was_reset and not self._engine_offloads:
            self.on_engine_caches_emptied()
        return was_reset

    def reset_despite_loads(self, reset: Callable[[], bool]) -> bool:
        """Runs a reset that preempts every request, and restarts those that wait for a load too."""
        held = self._remote_kv_waits.restart_all()
        for request_id in held:
            self.planner.give_up_load(request_id)
        with self._unpinned([block_id for blocks in held.values() for block_id in blocks]):
            return reset()

    def on_engine_caches_emptied(self) -> None:
        """vLLM has reset its prefix cache, and whatever it had offloaded to host memory."""
        adapters = filter(None, map(lora_adapter_of, self._requests.values()))
        self.planner.lora_keys.on_prefix_cache_reset(adapters)
        self._provenance.on_prefix_cache_reset()
        self._prefix_cache_is_stale = False

    @contextlib.contextmanager
    def _unpinned(self, pins: Sequence[int]) -> Iterator[None]:
        """Drops these references during a reset. That is safe, since a reset allocates no block."""
        for block_id in pins:  # one at a time, since a block can have several pins
            self._pool.unpin([block_id])
        try:
            yield
        finally:
            self._pool.pin(pins)

    def _go_private(self, why: str) -> None:
        logger.warning("%s, so this server moves to a private namespace", why)
        self.planner.move_to(select_private(self._settings).id)


def _recompute_failed_loads(config: VllmConfig) -> None:
    """By default, vLLM fails a request whose load fails. It reads this just after it builds us."""
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        config.kv_transfer_config.kv_load_failure_policy = "recompute"
        logger.info("set kv_load_failure_policy to recompute, so that a failed load is a miss")
