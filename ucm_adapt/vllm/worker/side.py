"""A worker's half: turns vLLM's tensors and model into the store's memory and our handshake."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.call_stack import enclosing
from ucm_adapt.config import Settings
from ucm_adapt.devices import current_stream, open_device
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.model.fingerprint import log_fingerprint_sources
from ucm_adapt.sizes import GIB
from ucm_adapt.store import Device, Store, markers
from ucm_adapt.vllm import events
from ucm_adapt.vllm.messages import Load, Plan
from ucm_adapt.vllm.metadata import Handshake
from ucm_adapt.vllm.namespace import derived
from ucm_adapt.vllm.startup import support
from ucm_adapt.vllm.transfer import layout
from ucm_adapt.vllm.transfer.shards import Share, Shares
from ucm_adapt.vllm.transfer.transfers import Transfers
from ucm_adapt.vllm.worker import hosts, lora, specs, weights
from ucm_adapt.vllm.worker.experts import InitialExperts
from ucm_adapt.vllm.worker.tensors import GroupMemory, Tensors

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu_worker import Worker

# The layers that wait for a layerwise load: vLLM's own two, and those of patches/hybrid_mamba.py.
_HOOKED = {"Attention", "MLAAttention", "MambaMixer2", "ShortConv", "QwenGatedDeltaNetAttention"}


class WorkerSide:
    transfers: Transfers  # these three, once the tensors are registered
    _tensors: Tensors
    _shares: dict[int, Share]
    _engine_worker: Worker  # these three, from the handshake on
    _fingerprints: list[str]
    _first_fingerprints: list[str]

    def __init__(
        self, config: VllmConfig, kv_cache_config: KVCacheConfig, settings: Settings
    ) -> None:
        support.require_supported_layers(config)
        parallel = config.parallel_config
        self._config = config
        self._metered = settings.enable_metrics
        self._blocks: int = kv_cache_config.num_blocks
        self._groups = specs.layers_by_group(kv_cache_config)
        self._rank: int = parallel.rank % support.ranks_of_a_model(parallel)
        self._memories: dict[int, GroupMemory] = {}
        self._experts: InitialExperts | None = None
        self._bad_blocks: set[int] = set()
        self._failed_requests: set[str] = set()
        has_state = any(specs.is_state(spec) for group in self._groups for spec in group.values())
        hybrid = has_state or len(self._groups) > 1
        ranks = hosts.ranks_sharing_memory(parallel)
        self.store = Store(settings.store, ranks=ranks, hybrid=hybrid)

    def register(self, kv_caches: dict[str, torch.Tensor]) -> None:
        tensors = self._tensors = Tensors(kv_caches)
        device = self._open_device(tensors)
        self._memories = tensors.memories(self._groups, self._blocks, device)
        for memory, _ in self._memories.values():
            self.store.prepare(memory)
        sizes = [str(sum(memory.part_sizes)) for memory, _ in self._memories.values()]
        logger.info(
            "rank %d: blocks of %s bytes in %s; %.1f GiB of host memory for the Cache stage",
            *(self._rank, " + ".join(sizes), device, self.store.cache_bytes / GIB),
        )
        if lent := self.store.lent_bytes:
            logger.info("rank %d lends %.1f GiB of host memory to Mooncake", self._rank, lent / GIB)
        self._shares = {group: self._share(group) for group in self._memories}
        built = {name: i for i, name in enumerate(self._model_layers)}
        layers = [name for share in self._shares.values() for name in share.layers]
        order = sorted(layers, key=lambda name: built.get(name, len(built)))
        self.transfers = Transfers(
            Shares(self.store, self._shares, self._rank), order, self._metered
        )

    def handshake(self) -> Handshake:
        fields = self._fields
        events.add_worker(self)
        speculation = self._config.speculative_config
        return Handshake(
            rank=self._rank,
            shards={group: share.shard for group, share in self._shares.items()},
            hookless=self._hookless_layer(),
            # Each of a draft's modules reads one token further ahead, and drafts at least one.
            lookahead=speculation.num_speculative_tokens if "draft_weights" in fields else 0,
            fields=fields,
            marks=markers.write_markers(self.store.config),
        )

    def start(self, plan: Plan) -> None:
        if plan.recheck_weights and (found := self._fingerprint()) != self._fingerprints:
            self._fingerprints = found
            self.transfers.note_new_weights()
        for request in plan.adapters_to_hash:
            manager = self._engine_worker.model_runner.lora_manager
            self.transfers.note_adapter(request.lora_int_id, lora.current_digest(manager, request))
        for load in plan.loads:
            if load.layerwise:
                self._zero_states(load)
        copies = plan.loads or plan.saves
        self.transfers.start(plan, current_stream(self._tensors.device) if copies else 0)

    def on_weights_replaced(self) -> None:
        """Stops loading and saving in this namespace, which stands for the old weights."""
        self.transfers.note_new_weights()

    def on_lora_loaded(self, lora_id: int, digest: bytes) -> None:
        """Records which weights the id stands for from now on, and tells the scheduler."""
        self.transfers.note_adapter(lora_id, digest)

    def before_sleep(self) -> None:
        """Ends every copy to or from the KV cache, which vLLM is about to unmap."""
        self.transfers.let_go_of_memory()

    def wait_for_layer(self, layer: str) -> None:
        if self.transfers.layered is not None:
            self.transfers.layered.wait_for(layer)

    def layer_is_done(self) -> None:
        if self.transfers.layered is not None:
            self.transfers.layered.read_ahead()

    def poll(self, finished_requests: Iterable[str]) -> set[str]:
        """The waiting requests whose loads have ended since the last call."""
        ended = self.transfers.poll(finished_requests)
        for load, shortfall in ended:
            if shortfall and load.all_or_nothing and not load.layerwise and support.FAILS_REQUESTS:
                self._failed_requests.add(load.request_id)
                continue
            for run in load.runs:
                if run.group in shortfall:
                    self._bad_blocks.update(run.block_ids[shortfall[run.group] - run.use.depth :])
        return {load.request_id for load, _ in ended if not load.layerwise}

    def take_bad_blocks(self) -> set[int]:
        """The blocks that the ended loads did not fill, which the engine has to compute."""
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def take_failed_requests(self) -> set[str]:
        """Those that have to start again from nothing."""
        failed, self._failed_requests = self._failed_requests, set()
        return failed

    @property
    def _model_layers(self) -> dict[str, object]:
        return dict(self._config.compilation_config.static_forward_context)

    def _zero_states(self, load: Load) -> None:
        """If the load fails, the pass still reads these, and vLLM leaves other types' bytes there.

        A NaN could then reach a kernel that indexes by it, as expert routing does.
        """
        for run in load.runs:
            if any(map(specs.is_state, self._groups[run.group].values())):
                self._tensors.zero(self._shares[run.group].layers, run.block_ids)

    def _open_device(self, tensors: Tensors) -> Device:
        pages = [specs.page(spec).size for group in self._groups for spec in group.values()]
        return open_device(tensors.pieces, self.store.config, min(pages, default=0))

    def _share(self, group: int) -> Share:
        memory, layers = self._memories[group]
        if not all(map(specs.is_replicated, self._groups[group].values())):
            return Share(memory, tuple(layers), self._rank)
        equals = self._config.parallel_config.tensor_parallel_size
        place = self._rank % equals
        # Without a shared stage, each rank can load only what it has put in its own memory tier.
        turns = (place, equals) if self.store.config.is_shared else (0, 1)
        return Share(memory, tuple(layers), self._rank - place, *turns)

    def _hookless_layer(self) -> str | None:
        layers = self._model_layers
        for name in (name for share in self._shares.values() for name in share.layers):
            if _HOOKED.isdisjoint(kind.__name__ for kind in type(layers.get(name)).__mro__):
                return name
        return None

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        from vllm.v1.worker.worker_base import WorkerBase

        if (worker := enclosing(WorkerBase)) is None:
            raise UnsupportedError("cannot fingerprint the weights: no vLLM worker is calling")
        self._engine_worker = worker
        model = self._engine_worker.get_model()
        support.require_fixed_scales(model, self._config.model_config)
        self._fingerprints = self._first_fingerprints = self._fingerprint()
        log_fingerprint_sources(model)
        if self._config.parallel_config.enable_eplb:
            balancer: EplbState | None = self._engine_worker.model_runner.eplb_state
            if balancer is not None:  # a pipeline stage can have no experts
                self._experts = InitialExperts(balancer, self._models())
        own, *draft = self._fingerprints
        layers = [layer for _, group in self._memories.values() for layer in group.values()]
        fields: dict[str, Any] = {
            "weights": self._with_other_experts(own),
            "attention_backends": self._attention_backends(),
            "kv_layout": layout.describe(layers),
            **derived.in_worker(model, self._config.model_config),
        }
        if draft:
            fields["draft_weights"] = draft
        if len(self._groups) > 1:
            fields["cache_groups"] = [list(group) for group in self._groups]
        return fields

    def _fingerprint(self) -> list[str]:
        models = self._models()
        if self._experts is not None and self._experts.have_only_moved(models):
            return self._first_fingerprints
        speculation: SpeculativeConfig | None = self._config.speculative_config
        configs = [self._config.model_config, speculation and speculation.draft_model_config]
        pairs = zip(models, configs, strict=False)
        return [weights.fingerprint(model, config=config) for model, config in pairs]

    def _models(self) -> list[torch.nn.Module]:
        """The model, and its draft if this rank has one."""
        models = [self._engine_worker.get_model()]
        if self._config.speculative_config is not None:
            models.append(self._engine_worker.get_draft_model())
        return [model for model in models if model is not None]

    def _with_other_experts(self, own: str) -> list[str]:
        """Data-parallel ranks divide a model's experts, so each rank's KV depends on them all."""
        from vllm.distributed.parallel_state import get_dp_group

        parallel = self._config.parallel_config
        if parallel.data_parallel_size == 1 or not parallel.is_moe_model:
            return [own]
        shares = [own] * parallel.data_parallel_size
        torch.distributed.all_gather_object(shares, own, group=get_dp_group().cpu_group)
        return shares

    def _attention_backends(self) -> list[str]:
        """Two backends can give tensors of one shape, and arrange the channels differently."""
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

        names = set()
        for layer in self._config.compilation_config.static_forward_context.values():
            if isinstance(layer, AttentionLayerBase):
                names.add(layer.get_attn_backend().get_name())
        return sorted(names)
