"""The connector's worker side, which receives the hooks that vLLM calls in a worker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import torch

from ucm_adapt.chain import chunk_size
from ucm_adapt.config import Settings
from ucm_adapt.log import logger
from ucm_adapt.sizes import GIB
from ucm_adapt.store import Store, markers
from ucm_adapt.vllm import events
from ucm_adapt.vllm.layers import specs
from ucm_adapt.vllm.messages import Load, Plan, Shortfall
from ucm_adapt.vllm.metadata import Handshake
from ucm_adapt.vllm.startup import support
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.transfer.transfers import Transfers
from ucm_adapt.vllm.worker import context_parallel, hosts, kv_formats, scales
from ucm_adapt.vllm.worker.identity import ModelIdentity, calling_worker
from ucm_adapt.vllm.worker.kv_cache import RegisteredKVCache

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.kv_cache_interface import KVCacheConfig

_Part = TypeVar("_Part")


class WorkerSide:
    """Owns one worker's store, and translates between vLLM's hooks and `Transfers`.

    vLLM sets it up in three calls: the constructor opens the store, `register` gives it the KV
    tensors, and `handshake` identifies the model to the scheduler. The last two can be repeated
    after a sleep. Each step then calls `start`, and `poll` after its forward pass. `start` comes
    before the pass if the step has a layerwise load. Otherwise, newer releases call it after.
    """

    def __init__(
        self, config: VllmConfig, kv_cache_config: KVCacheConfig, settings: Settings
    ) -> None:
        support.require_supported_layers(config)
        parallel = config.parallel_config
        self._config = config
        self._metered = settings.enable_metrics
        self._blocks: int = kv_cache_config.num_blocks
        self._groups = specs.layers_by_group(kv_cache_config, parallel.decode_context_parallel_size)
        self._chunk_tokens = chunk_size(
            settings.chunk_tokens, specs.alignment(kv_cache_config, config)
        )
        self._rank: int = parallel.rank % support.ranks_of_a_model(parallel)
        self._kv_cache: RegisteredKVCache | None = None  # `register` builds this and the next.
        self._transfers: Transfers | None = None
        self._identity: ModelIdentity | None = None  # The first `handshake` builds this.
        # The failures of loads, until vLLM collects them.
        self._invalid_blocks: set[int] = set()
        self._failed_requests: set[str] = set()
        has_state = any(layer.is_state for group in self._groups for layer in group.values())
        hybrid = has_state or len(self._groups) > 1
        ranks = hosts.ranks_sharing_memory(parallel)
        self.store = Store(settings.store, ranks=ranks, hybrid=hybrid)

    @property
    def transfers(self) -> Transfers:
        return _built(self._transfers, by="register")

    # Start-up.

    def register(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Takes each layer's KV tensor, and prepares the store to copy their blocks."""
        scales.initialize_before_loads(self._groups, self._config)
        kv_cache = self._kv_cache = RegisteredKVCache(
            self._config,
            self._groups,
            self._blocks,
            kv_caches,
            self.store,
            self._rank,
            self._chunk_tokens,
        )
        for shard in kv_cache.shards.values():
            self.store.prepare(shard.memory)
        self._log_sizes(kv_cache)
        shards = ShardedStore(self.store, kv_cache.shards, self._rank)
        self._transfers = Transfers(shards, kv_cache.layers_in_build_order(), self._metered)

    def handshake(self) -> Handshake:
        """Describes this rank to the scheduler. This can be a collective call."""
        kv_cache = _built(self._kv_cache, by="register")
        if self._identity is None:
            worker = calling_worker()
            self._identity = ModelIdentity(self._config, worker, self._groups, kv_cache.layouts)
        events.add_worker(self)
        parallel = self._config.parallel_config
        fields = self._identity.fields | kv_formats.fields(self._groups, self._config)
        own = Handshake(
            rank=self._rank,
            shards={group: shard.index for group, shard in kv_cache.shards.items()},
            layer_without_hook=kv_cache.layer_without_hook(),
            lookahead=self._identity.lookahead,
            fields=fields | context_parallel.namespace_fields(parallel),
            markers=markers.write_markers(self.store.config),
            format_1_shards={g: shard.format_1_index for g, shard in kv_cache.shards.items()},
            compressed_groups={
                index
                for index, group in enumerate(self._groups)
                if any(layer.is_compressed for layer in group.values())
            },
        )
        return context_parallel.with_peers(own, parallel)

    # A step.

    def start(self, plan: Plan) -> None:
        """Starts the work that the scheduler has planned for this step."""
        kv_cache = _built(self._kv_cache, by="register")
        if plan.recheck_weights or plan.adapters_to_hash:
            self._identify_weights(plan)
        for load in plan.loads:
            if load.layerwise:
                kv_cache.zero_states(load)
        has_copies = plan.loads or plan.saves
        self.transfers.start(plan, kv_cache.compute_stream() if has_copies else 0)

    def wait_for_layer(self, layer: str) -> None:
        """Returns once the step's layerwise loads have brought the layer's KV, or have failed."""
        if (layerwise_pass := self.transfers.layerwise_pass) is not None:
            layerwise_pass.wait_for(layer)

    def layer_is_done(self) -> None:
        """Starts to load a further layer, while the device runs the one that was just launched."""
        if (layerwise_pass := self.transfers.layerwise_pass) is not None:
            layerwise_pass.read_ahead()

    def poll(self, finished_requests: Iterable[str]) -> set[str]:
        """Returns the requests that wait for remote KV, and whose loads have just ended."""
        ended = self.transfers.poll(finished_requests)
        for load, shortfall in ended:
            if shortfall:
                self._record_failure(load, shortfall)
        return {load.request_id for load, _ in ended if not load.layerwise}

    def take_invalid_blocks(self) -> set[int]:
        """Returns the blocks that failed loads did not fill, which vLLM has to compute."""
        invalid, self._invalid_blocks = self._invalid_blocks, set()
        return invalid

    def take_failed_requests(self) -> set[str]:
        """Returns the requests whose loads have failed as a whole, so that none of it is kept."""
        failed, self._failed_requests = self._failed_requests, set()
        return failed

    # The events that the patches report through `ucm_adapt.vllm.events`.

    def on_weights_replaced(self) -> None:
        """Stops loading and saving in this namespace, which stands for the old weights."""
        self.transfers.on_weights_replaced()

    def on_lora_loaded(self, lora_id: int, digest: bytes) -> None:
        """Records which weights the id stands for from now on, and tells the scheduler."""
        self.transfers.on_lora_loaded(lora_id, digest)

    def before_sleep(self) -> None:
        """Ends every copy to or from the KV cache, which vLLM is about to unmap."""
        self.transfers.before_sleep()

    def _identify_weights(self, plan: Plan) -> None:
        """Fingerprints the model again, and hashes LoRA adapters, as far as the plan asks."""
        identity = _built(self._identity, by="handshake")
        if plan.recheck_weights and identity.recheck_weights():
            self.on_weights_replaced()
        request: LoRARequest
        for request in plan.adapters_to_hash:
            self.on_lora_loaded(request.lora_int_id, identity.lora_digest(request))

    def _record_failure(self, load: Load, shortfall: Shortfall) -> None:
        """Records a failed load in vLLM's terms: by its request if possible, or by its blocks."""
        if load.all_or_nothing and not load.layerwise and support.FAILS_REQUESTS:
            self._failed_requests.add(load.request_id)
            return
        for run in load.runs:
            if run.group in shortfall:
                loaded_blocks = shortfall[run.group] - run.use.depth
                self._invalid_blocks.update(run.block_ids[loaded_blocks:])

    def _log_sizes(self, kv_cache: RegisteredKVCache) -> None:
        sizes = [str(sum(shard.memory.part_sizes)) for shard in kv_cache.shards.values()]
        logger.info(
            "rank %d: blocks of %s bytes in %s; %.1f GiB of host memory for the Cache stage",
            *(self._rank, " + ".join(sizes), kv_cache.device, self.store.cache_bytes / GIB),
        )
        if lent := self.store.lent_bytes:
            logger.info("rank %d lends %.1f GiB of host memory to Mooncake", self._rank, lent / GIB)


def _built(part: _Part | None, *, by: str) -> _Part:
    """Returns a part of `WorkerSide` that its method `by` must have built by now."""
    if part is None:
        raise RuntimeError(f"vLLM used the connector's worker side before calling its {by}()")
    return part
