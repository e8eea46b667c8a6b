"""A worker's half: turns vLLM's tensors and model into the store's memory and our handshake."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.store import Device, Memory, Store, mounts
from ucm_adapt.store.config import Settings
from ucm_adapt.store.config.settings import GIB
from ucm_adapt.vllm import layout, support, weights
from ucm_adapt.vllm.callers import enclosing
from ucm_adapt.vllm.messages import Plan
from ucm_adapt.vllm.transfers import Transfers
from ucm_adapt.vllm.wire import Handshake

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


class WorkerSide:
    transfers: Transfers  # once the tensors are registered
    _model: torch.nn.Module  # these two, from the handshake on
    _fingerprint: str

    def __init__(
        self, config: VllmConfig, kv_cache_config: KVCacheConfig, settings: Settings
    ) -> None:
        self._config = config
        self._blocks: int = kv_cache_config.num_blocks
        self._pages = support.pages(kv_cache_config)
        self._shard: int = config.parallel_config.rank % config.parallel_config.tensor_parallel_size
        self._layers: list[layout.LayerLayout] = []
        self._gpu: int | None = None
        self.store = Store(settings.store, ranks=_ranks_on_this_host(config.parallel_config))

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        views = {name: _view(name, tensor) for name, tensor in tensors.items()}
        device = self._open_device({tensor.device for tensor in tensors.values()})
        if missing := self._pages.keys() - views.keys():
            raise UnsupportedError(f"vLLM gave no KV tensor for {min(missing)}")
        # A layer that shares another's KV has a name here, but no bytes of its own.
        owners = {views[name].address: name for name in reversed(self._pages)}
        if strangers := [name for name, view in views.items() if view.address not in owners]:
            raise support.refusal(f"a model with KV outside its cache group ({strangers[0]})")

        self._layers = [
            layout.layer_layout(views[name], page, self._blocks)
            for name, page in self._pages.items()
            if owners[views[name].address] == name
        ]
        parts = [layer.fragments for layer in self._layers]
        element_size = min(view.element_size for view in views.values())
        memory = Memory(parts, self._blocks, dict(tensors), device, element_size)
        self.store.prepare(memory)
        logger.info(
            "shard %d: blocks of %d bytes in %s; %.1f GiB of host memory for the Cache stage",
            *(self._shard, sum(memory.part_sizes), device, self.store.cache_bytes / GIB),
        )
        self.transfers = Transfers(self.store, memory, self._shard)

    def start(self, plan: Plan) -> None:
        if plan.recheck_weights and weights.fingerprint(self._model) != self._fingerprint:
            self.transfers.retire()
        on_gpu = self._gpu is not None and (plan.loads or plan.saves)
        self.transfers.start(
            plan, torch.cuda.current_stream(self._gpu).cuda_stream if on_gpu else 0
        )

    def handshake(self) -> Handshake:
        return Handshake(self._shard, self._fields, mounts.leave_marks(self.store.config))

    def _open_device(self, devices: set[torch.device]) -> Device:
        device, *others = devices
        if others or device.type not in ("cpu", "cuda"):
            raise UnsupportedError(
                f"the KV cache is on {' and '.join(sorted(map(str, devices)))}, "
                "and ucm-adapt reaches only host memory or one CUDA device"
            )
        if device.type == "cpu":
            return Device.host()
        self._gpu, config = device.index, self.store.config
        return Device.cuda(device.index, streams=config.cache_stream_number, copy=config.cuda_copy)

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        return {
            "weights": self._fingerprints(),
            "attention_backends": self._attention_backends(),
            "kv_layout": layout.describe(self._layers),
        }

    def _fingerprints(self) -> list[str]:
        from vllm.distributed.parallel_state import get_dp_group
        from vllm.v1.worker.worker_base import WorkerBase

        worker: WorkerBase | None = enclosing(WorkerBase)
        if worker is None:
            raise UnsupportedError("cannot fingerprint the weights: no vLLM worker is calling")
        self._model = worker.get_model()
        own = self._fingerprint = weights.fingerprint(self._model)
        parallel = self._config.parallel_config
        if parallel.data_parallel_size == 1 or not parallel.is_moe_model:
            return [own]
        # Data-parallel ranks divide a model's experts, so each rank's KV depends on them all.
        shares = [own] * parallel.data_parallel_size
        torch.distributed.all_gather_object(shares, own, group=get_dp_group().cpu_group)
        return shares

    def _attention_backends(self) -> list[str]:
        """Two backends can give tensors of one shape, and arrange the channels differently."""
        from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

        names = set()
        for name, layer in self._config.compilation_config.static_forward_context.items():
            if isinstance(layer, PrefillPrefixLMAttention):
                raise support.refusal(f"a model whose prompt attends both ways ({name})")
            if isinstance(layer, AttentionLayerBase):
                names.add(layer.get_attn_backend().get_name())
        return sorted(names)


def _ranks_on_this_host(parallel: ParallelConfig) -> int:
    # Each data-parallel engine of a dense model is told that it is alone, but for its index.
    engines = max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
    return int(engines * -(-parallel.tensor_parallel_size // parallel.nnodes))


def _view(layer: str, tensor: torch.Tensor) -> layout.View:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"the KV of {layer} is a {type(tensor).__name__}, not a tensor")
    dtype = str(tensor.dtype).removeprefix("torch.")
    return layout.View(
        layer, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, tensor.element_size()
    )
