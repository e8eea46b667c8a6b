"""The scheduler's half: turns vLLM's requests, steps and block pool into the planner's terms."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ucm_adapt.errors import ConfigError, UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.store import Store, mounts
from ucm_adapt.store.config import Settings, environment_warnings
from ucm_adapt.vllm import support
from ucm_adapt.vllm.callers import enclosing
from ucm_adapt.vllm.messages import Plan
from ucm_adapt.vllm.namespace import namespace_of
from ucm_adapt.vllm.planner import Planner
from ucm_adapt.vllm.wire import Handshake

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class EnginePool:
    """A pin is one more reference to a block, like a request's."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    def size(self) -> int:
        return int(self._pool.num_gpu_blocks)

    def free(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def pin(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[i] for i in block_ids])

    def unpin(self, block_ids: Sequence[int]) -> None:
        # Tail first, as vLLM frees a request, so that its cache keeps the head longest.
        self._pool.free_blocks([self._pool.blocks[i] for i in reversed(block_ids)])


class SchedulerSide:
    pool: EnginePool  # bound while vLLM builds its scheduler
    planner: Planner  # once the workers have shaken hands

    def __init__(
        self, config: VllmConfig, kv_cache_config: KVCacheConfig, settings: Settings
    ) -> None:
        self._config = config
        self._settings = settings
        self._block_tokens = next(iter(support.pages(kv_cache_config).values())).tokens
        self._requests: dict[str, Request] = {}
        self._unlogged: dict[str, int] = {}  # the engine's own hit, in tokens
        self._started = False
        for warning in (*settings.warnings, *environment_warnings()):
            logger.warning("%s", warning)
        # Only workers hold or write blocks. This store is for looking up files.
        self.store: Store | None = None
        if settings.store.storage_backends:
            self.store = Store(replace(settings.store, store_pipeline="Posix", posix_capacity_gb=0))
        _recompute_failed_loads(config)

    def shake_hands(self, handshakes: Sequence[Handshake]) -> None:
        if not all(isinstance(handshake, Handshake) for handshake in handshakes):
            raise UnsupportedError(
                "MultiConnector gave us another child's handshake; "
                "set ENABLE_UCM_PATCH=1, which keeps them apart"
            )
        ranks = sorted(handshakes, key=lambda handshake: handshake.shard)
        store = self._settings.store
        unseen = [(r.shard, root) for r in ranks for root in mounts.collect_marks(store, r.marks)]
        if unseen:
            raise ConfigError(
                f"{store.origin}: the scheduler cannot see what worker {unseen[0][0]} wrote in "
                f'"{unseen[0][1]}"; mount one shared directory there on every host'
            )
        if self._started:  # vLLM asks again after a pause
            return
        shards = [rank.shard for rank in ranks]
        if shards != list(range(self._config.parallel_config.tensor_parallel_size)):
            raise UnsupportedError(f"expected one worker for each shard, but heard from {shards}")

        fields = [rank.fields for rank in ranks]
        namespace = namespace_of(
            self._config, self._block_tokens, fields, self._settings.cache_namespace
        )
        mounts.write_manifest(store, namespace.id, namespace.manifest)
        self.planner = Planner(
            self.store,
            self.pool,
            namespace.id,
            ranks=len(ranks),
            block_tokens=self._block_tokens,
            engine_shares_blocks=self._config.cache_config.enable_prefix_caching,
            may_save=self._config.kv_transfer_config.is_kv_producer,
            may_prefetch=store.caches and self.store is not None,
        )
        self._started = True
        place = ":".join(store.storage_backends) or "memory"
        logger.info("namespace %s in %s, by %s", namespace.id.hex(), place, store.store_pipeline)

    def arrive(self, request: Request) -> None:
        request_id = request.request_id
        self._requests[request_id] = request
        self._unlogged[request_id] = 0
        if uncovered := support.uncovered_input(request):
            logger.info("request_id: %s bypasses the cache: it has %s", request_id, uncovered)
        elif request.num_prompt_tokens >= self._settings.persist_token_threshold:
            self.planner.arrive(
                request_id, request.all_token_ids, request.cache_salt, support.may_load(request)
            )

    def offer(self, request: Request, local_tokens: int) -> int | None:
        if request.request_id in self._unlogged:
            self._unlogged[request.request_id] = local_tokens
        return self.planner.offer(request.request_id, request.num_tokens, local_tokens)

    def place(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        request_id, loading = request.request_id, 0
        self.planner.place(request_id)
        if tokens_to_load:
            loading = self.planner.load(request_id, blocks.get_block_ids()[0], tokens_to_load)
        if (local_tokens := self._unlogged.pop(request_id, None)) is not None:
            logger.info(
                "request_id: %s, total_blocks_num: %d, hit hbm: %d, hit external: %d",
                request_id,
                request.num_prompt_tokens // self._block_tokens,
                local_tokens // self._block_tokens,
                loading,
            )

    def plan(self, step: SchedulerOutput) -> Plan:
        for request_id in step.preempted_req_ids or ():
            self.planner.preempt(request_id)
            self.planner.saves.make_room()
        for new in step.scheduled_new_reqs:
            self._run(new.req_id, new.block_ids)
        cached = step.scheduled_cached_reqs
        grown = zip(cached.req_ids, cached.new_block_ids, strict=True)
        for request_id, block_ids in itertools.compress(grown, cached.new_block_ids):
            self._run(request_id, block_ids)
        for request_id in list(self.planner.prefilling):
            self._run(request_id, None)
        return self.planner.plan()

    def finish(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)
        self._unlogged.pop(request.request_id, None)
        self.planner.finish(request.request_id, _settled_tokens(request))

    def _run(self, request_id: str, block_ids: tuple[list[int], ...] | None) -> None:
        settled = _settled_tokens(self._requests[request_id])
        self.planner.run(request_id, block_ids[0] if block_ids else (), settled)


def _settled_tokens(request: Request) -> int:
    """vLLM counts a token as computed once it is scheduled; these have really been computed."""
    return int(request.num_computed_tokens - request.num_in_flight_tokens)


def _recompute_failed_loads(config: VllmConfig) -> None:
    """vLLM's default fails the request. It reads the policy just after it builds us."""
    from vllm.v1.core.sched.scheduler import Scheduler

    scheduler: Scheduler | None = enclosing(Scheduler)
    # As a child of MultiConnector, we are given a copy of the configuration.
    outermost: VllmConfig = config if scheduler is None else scheduler.vllm_config
    if outermost.kv_transfer_config.kv_load_failure_policy != "recompute":
        outermost.kv_transfer_config.kv_load_failure_policy = "recompute"
        logger.info("set kv_load_failure_policy to recompute, so that a failed load is a miss")
