"""The scheduler's half: turns vLLM's requests and steps into the planner's terms."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.config import Settings, environment_warnings
from ucm_adapt.errors import ConfigError, UnsupportedError
from ucm_adapt.keys import Medium
from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Metrics, Snapshot, StoreMeter
from ucm_adapt.params import LAST_BLOCK, read_params
from ucm_adapt.store import Store, markers
from ucm_adapt.vllm import events
from ucm_adapt.vllm.messages import Plan, Report
from ucm_adapt.vllm.metadata import Handshake
from ucm_adapt.vllm.namespace.fields import image_settings
from ucm_adapt.vllm.namespace.selection import select_namespace
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.planner import Launch, Offer, Planner
from ucm_adapt.vllm.planner.request_state import Adapter, Inputs
from ucm_adapt.vllm.scheduler import checkpoints, media
from ucm_adapt.vllm.scheduler.block_pool import EnginePool, groups_of
from ucm_adapt.vllm.scheduler.idle_steps import IdleSteps
from ucm_adapt.vllm.scheduler.provenance import Origins
from ucm_adapt.vllm.scheduler.remote_kv_waits import Parked
from ucm_adapt.vllm.scheduler.tracing import Tracing
from ucm_adapt.vllm.startup import layerwise, other_connectors, outputs, support

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class SchedulerSide:
    planner: Planner  # these, once the workers have shaken hands
    parked: Parked
    _origins: Origins
    _pool: EnginePool
    _groups: Groups
    _launch: Launch

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        from vllm.v1.core.sched.scheduler import Scheduler

        self.engine: Scheduler | None = enclosing(Scheduler)
        self._config = config
        self._settings = settings
        self._image_settings = image_settings(config)
        self._ranks: list[Handshake] = []
        self._requests: dict[str, Request] = {}
        self._offers: dict[str, tuple[int, Offer]] = {}  # with the engine's own hit, in tokens
        self._unlogged: set[str] = set()
        self._tally = Metrics()
        self._meters: list[StoreMeter] = []
        self._reports = True  # unless another child of a MultiConnector does so for us
        self._warn_of_params = ThrottledWarning()
        self._warn_of_origin = ThrottledWarning()
        self.tracing = Tracing(settings)
        self._may_mix_weights = False  # the engine's prefix cache dates from before an update
        for warning in (*settings.warnings, *environment_warnings(bool(settings.sparse))):
            logger.warning("%s", warning)
        # Only workers hold or write blocks. This store is for looking them up.
        self.store: Store | None = None
        if settings.store.is_shared:
            self.store = Store(settings.store.for_lookups())
        self.idle_steps = IdleSteps(config, settings, self.store)
        # As a child of MultiConnector, we are given a copy of the configuration.
        whole = config if self.engine is None else self.engine.vllm_config
        _recompute_failed_loads(whole)
        self._is_offloaded = other_connectors.has_offloading(whole.kv_transfer_config)

    def shake_hands(self, handshakes: Sequence[Handshake]) -> None:
        if self.engine is None:
            raise UnsupportedError("UCMConnector has to be built by vLLM's scheduler")
        ranks = self._verified(handshakes)
        if self._ranks:  # vLLM asks again after a sleep
            return
        self._ranks = ranks
        self._pool = EnginePool(self.engine.kv_cache_manager)
        self.parked = Parked(self.engine)
        self._groups = groups_of(self.engine.kv_cache_manager, ranks)
        if not self._groups.is_plain:
            support.require_hybrid_recovery()
        if self._groups.states and any(rank.lookahead for rank in ranks):
            support.require_sound_states_with_a_draft()
        # Of a MultiConnector's children, one hands over: vLLM crashes if two give the same key.
        elders = [s for s in events.schedulers_of(self.engine) if isinstance(s, SchedulerSide)]
        if self._settings.enable_metrics:
            self._start_metrics(elders)
        role, is_shared = self._config.kv_transfer_config, self.store is not None
        if not is_shared and role.is_kv_producer != role.is_kv_consumer:
            logger.warning("a %s can hand nothing over: store_pipeline is only Cache", role.kv_role)
        names = role.is_kv_producer and not any(half._launch.names_last_block for half in elders)
        waits = role.is_kv_consumer and not any(half._launch.handoff_timeout for half in elders)
        self._launch = launch = Launch(
            ranks=len(ranks),
            engine_shares_blocks=self._config.cache_config.enable_prefix_caching,
            may_save=role.is_kv_producer,
            may_prefetch=self._settings.store.has_memory_tier and is_shared,
            layerwise=self._loads_layerwise(self.engine),
            draft_tokens=self._config.num_speculative_tokens,
            lookahead=max(rank.lookahead for rank in ranks),
            has_memory_tier=self._settings.store.has_memory_tier,
            names_last_block=names and is_shared,
            only_prefills=not role.is_kv_consumer,
            handoff_timeout=self._settings.handoff_timeout_ms / 1000 if waits and is_shared else 0,
            keeps_states_inside_blocks=self._keeps_states_inside_blocks(self.engine),
        )
        namespace = self._namespace()
        self.planner = Planner(self.store, self._pool, namespace, self._groups, launch, self._tally)
        self._origins = Origins(self.engine, self.planner.adapters, _adapter)
        events.add_scheduler(self)

    def serves(self, engine: object) -> bool:
        """Whether that is our scheduler, or its cache manager. A process can have several."""
        return self.engine is not None and engine in (self.engine, self.engine.kv_cache_manager)

    def uncovered_input(self, request: Request) -> str | None:
        return support.uncovered_input(request) or media.uncovered(request, self._config)

    def arrive(self, request: Request) -> None:
        request_id = request.request_id
        self._requests[request_id] = request
        self._unlogged.add(request_id)
        if adapter := _adapter(request):
            self.planner.adapters.note_use(adapter)
        self._origins.arrive(request)
        if uncovered := self.uncovered_input(request):
            logger.info("request_id: %s bypasses the cache: it has %s", request_id, uncovered)
            return
        inputs = self._inputs(request)
        params = read_params(request.kv_transfer_params, self._warn_of_params)
        # A trace's ids would outlast the request, as its blocks would.
        if params.save and params.max_saved_tokens >= request.num_prompt_tokens:
            self.tracing.begin(request_id, self.planner.namespace, inputs, request.prompt_token_ids)
        if request.num_prompt_tokens >= self._settings.persist_token_threshold:
            self.planner.arrive(request_id, inputs, outputs.may_load(request), params)

    def offer(self, request: Request, local_tokens: int) -> Offer | None:
        request_id, unverified = request.request_id, self.planner.unverified
        if unverified and unverified.hold_up(request_id, request.all_token_ids, local_tokens):
            return None
        if self.parked.must_yield(request):
            return None
        offer = self.planner.offer(request_id, request.num_tokens, local_tokens)
        if offer is None:
            return None
        # A step from before its preemption would be taken for the one that loads it. And a pass
        # that is thrown away can use up a seeded request's random numbers.
        sampling: SamplingParams = request.sampling_params
        if request.num_in_flight_tokens or sampling.seed is not None:
            offer = offer._replace(layerwise=False)
        # vLLM ends a step there, so that there is a state to save for the next such prompt.
        request.shared_prefix_boundary = max(request.shared_prefix_boundary, offer.junction)
        self._offers[request_id] = local_tokens, offer
        self._origins.offer(request, local_tokens)
        return offer

    def place(self, request: Request, tokens_to_load: int) -> None:
        request_id, span = request.request_id, self._groups.span
        # vLLM calls this a second time, with no new offer, when a request's load has ended.
        is_first_call = request_id in self._offers
        local_tokens, offer = self._offers.pop(request_id, (0, Offer()))
        if is_first_call:
            self._origins.place(request_id, local_tokens, tokens_to_load)
        self.planner.place(request_id)
        if tokens_to_load:
            self.planner.load(request_id, offer._replace(tokens=tokens_to_load))
            if not offer.layerwise:
                self.parked.add(request)
        else:
            self.parked.remove(request)
        if request_id in self._unlogged:
            self._unlogged.remove(request_id)
            if self._reports:
                tokens = request.num_prompt_tokens
                self._tally.count_prompt(tokens, local_tokens, tokens_to_load, span)
            else:
                self._tally.count_hit(tokens_to_load, span)
            logger.info(
                "request_id: %s, total_blocks_num: %d, hit hbm: %d, hit external: %d",
                request_id,
                request.num_prompt_tokens // span,
                local_tokens // span,
                -(-tokens_to_load // span),
            )

    def plan(self, step: SchedulerOutput) -> Plan:
        planner, scheduled = self.planner, step.num_scheduled_tokens
        self.idle_steps.note_step()
        for request_id in step.preempted_req_ids or ():
            planner.preempt(request_id)
            planner.saves.make_room()
        for request_id, (token, reason) in self._origins.step(step, self._requests).items():
            if planner.limit_saves(request_id, token):
                self._warn_of_origin(
                    f"request_id: {request_id} saves nothing from token {token} on: {reason}"
                )
        cached = step.scheduled_cached_reqs
        new = [each.req_id for each in step.scheduled_new_reqs]
        grown = itertools.compress(cached.req_ids, cached.new_block_ids)
        states = checkpoints.of_step(step)
        for request_id in dict.fromkeys([*new, *grown, *states, *planner.watched]):
            request: Request = self._requests[request_id]
            start = request.num_computed_tokens
            settled = start - request.num_in_flight_tokens
            end = start + scheduled.get(request_id, 0)
            planner.run(request_id, settled, start, end, states.get(request_id, ()))
        return planner.plan(scheduled)

    def absorb(self, report: Report) -> None:
        self.planner.absorb(report)
        for request_id, _ in report.stalled:
            # vLLM would have it compute in the very blocks that its load failed to fill.
            if request_id in self._requests:
                self.parked.discard_load(self._requests[request_id])
        if self.planner.namespace in report.outdated:
            self._may_mix_weights = True
            self._origins.weights_were_replaced()
            self._move("the weights were replaced")

    def take_figures(self) -> Snapshot | None:
        if not self._reports:
            return None
        for meter in self._meters:
            meter.read_if_due()
        figures = self._tally.take()
        return figures if self._settings.enable_metrics else None

    def finish(self, request: Request) -> dict[str, str] | None:
        """Returns the answer's `kv_transfer_params`."""
        request_id = request.request_id
        self._requests.pop(request_id, None)
        self._offers.pop(request_id, None)
        self._unlogged.discard(request_id)
        self._origins.finish(request)
        self.tracing.end(request_id, request.num_output_tokens)
        # vLLM counts a token as computed once it is scheduled.
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        last_block = self.planner.finish(request_id, settled)
        return None if last_block is None else {LAST_BLOCK: last_block.hex()}

    def on_weights_may_have_changed(self) -> None:
        self.planner.weights_in_doubt = True

    def on_step_output(
        self, scheduled: Mapping[str, int], invalid_blocks: set[int], restart: Callable[[str], None]
    ) -> None:
        if unverified := self.planner.unverified:
            for request_id in unverified.end_step(scheduled, invalid_blocks):
                restart(request_id)
                unverified.disown(request_id)

    def reset_despite_saves(self, reset: Callable[[], bool]) -> bool:
        """vLLM would take our pins for running requests. A reset reuses no block, so lift them."""
        with self._lifted(self.planner.pins()):
            done = reset()
        if done and self._may_mix_weights and self.planner.has_saved_local_hits:
            self._move("vLLM's prefix cache had outlived the weights")
        if done and not self._is_offloaded:
            self.on_engine_caches_emptied()
        return done

    def on_engine_caches_emptied(self) -> None:
        """vLLM has reset its prefix cache, and whatever it had offloaded to host memory."""
        waiting = filter(None, map(_adapter, self._requests.values()))
        self.planner.adapters.engine_cache_was_reset(waiting)
        self._origins.engine_cache_was_reset()
        self._may_mix_weights = False

    def reset_despite_loads(self, reset: Callable[[], bool]) -> bool:
        """For a reset that preempts every request. It reuses no block that a load may write to."""
        kept = self.parked.start_over()
        for request_id in kept:
            self.planner.give_up_load(request_id)
        with self._lifted([block_id for blocks in kept.values() for block_id in blocks]):
            return reset()

    @contextlib.contextmanager
    def _lifted(self, pins: Sequence[int]) -> Iterator[None]:
        for block_id in pins:  # singly, since a block can have several
            self._pool.unpin([block_id])
        try:
            yield
        finally:
            self._pool.pin(pins)

    def _verified(self, handshakes: Sequence[Handshake]) -> list[Handshake]:
        if not all(isinstance(handshake, Handshake) for handshake in handshakes):
            raise UnsupportedError(
                "MultiConnector gave us another child's handshake; "
                "set ENABLE_UCM_PATCH=1, which keeps them apart"
            )
        ranks = sorted(handshakes, key=lambda handshake: handshake.rank)
        store = self._settings.store
        unseen = [(r.rank, root) for r in ranks for root in markers.collect_markers(store, r.marks)]
        if unseen:
            raise ConfigError(
                f"{store.origin}: the scheduler cannot see what worker {unseen[0][0]} wrote in "
                f'"{unseen[0][1]}"; mount one shared directory there on every host'
            )
        heard = [rank.rank for rank in ranks]
        if heard != list(range(support.ranks_of_a_model(self._config.parallel_config))):
            raise UnsupportedError(f"expected one worker for each rank, but heard from {heard}")
        return ranks

    def _start_metrics(self, elders: Sequence[SchedulerSide]) -> None:
        """vLLM tells a MultiConnector's children apart only by class, so they share a tally."""
        for elder in elders:
            if elder._settings.enable_metrics:
                self._tally, self._meters, self._reports = elder._tally, elder._meters, False
        if self.store is not None:
            self._meters.append(StoreMeter(self.store, self._tally))
        self.idle_steps.start(self._tally)

    def _loads_layerwise(self, engine: Scheduler) -> bool:
        if not self._settings.use_layerwise:
            return False
        states, hookless = self._groups.states, [r.hookless for r in self._ranks if r.hookless]
        has_draft = any(rank.lookahead for rank in self._ranks)
        reasons = layerwise.obstacles(self._settings, has_states=bool(states), has_draft=has_draft)
        obstacles = {
            f"the layer {min(hookless, default='')} has no hook": hookless,
            # vLLM then moves cached states into blocks that we could not take back.
            "vLLM's hits can end inside a block": self._keeps_states_inside_blocks(engine),
            # Those of a pass that is thrown away would be kept for later requests.
            "vLLM keeps each token's routed experts": outputs.returns_routing(self._config),
            # The graphs were chosen from the flags alone, in another process.
            "full CUDA graphs replay the layers without their hooks": (
                self._config.compilation_config.cudagraph_mode.has_full_cudagraphs()
            ),
        }
        reasons += [reason for reason, applies in obstacles.items() if applies]
        if reasons:
            logger.warning("loading whole blocks in spite of use_layerwise: %s", reasons[0])
        return not reasons

    def _keeps_states_inside_blocks(self, engine: Scheduler) -> bool:
        return any(engine.hash_block_size < group.block_tokens for group in self._groups.states)

    def _namespace(self, private: bool = False) -> bytes:
        fields = [rank.fields for rank in self._ranks]
        return select_namespace(self._config, self._settings, self._groups.unit, fields, private)

    def _move(self, why: str) -> None:
        logger.warning("%s, so this server moves to a private namespace", why)
        self.planner.move_to(self._namespace(private=True))

    def _inputs(self, request: Request) -> Inputs:
        images = []
        feature: MultiModalFeatureSpec
        for feature in request.mm_features:
            content = self._image_settings + feature.identifier.encode()
            images.append(Medium(feature.mm_position.offset, feature.mm_position.length, content))
        inputs = Inputs(request.all_token_ids, request.cache_salt, images, _adapter(request))
        return inputs._replace(exact=request.num_prompt_tokens) if self._settings.sparse else inputs


def _adapter(request: Request) -> Adapter | None:
    lora: LoRARequest | None = request.lora_request
    return None if lora is None else Adapter(lora.lora_int_id, lora.lora_name, lora)


def _recompute_failed_loads(config: VllmConfig) -> None:
    """vLLM's default fails the request. It reads the policy just after it builds us."""
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        config.kv_transfer_config.kv_load_failure_policy = "recompute"
        logger.info("set kv_load_failure_policy to recompute, so that a failed load is a miss")
