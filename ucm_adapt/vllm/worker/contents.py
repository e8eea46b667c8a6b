"""Finds what each layer's page holds: which layer of the model, which KV heads, which channels.

vLLM's specs give only a rank's own number of heads, and the model's configuration can be wrong for
a draft or for a single layer. So the heads are read from the projection that computes the layer's
keys and values. Whatever is not certain is left opaque, and is not shared between ranks.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.call_stack import enclosing
from ucm_adapt.store.layout import ELEMENT_BYTES, Array, Heads, Opaque
from ucm_adapt.vllm.layers.record import LayerGroup
from ucm_adapt.vllm.transfer.layout import LayerLayout

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.linear import QKVParallelLinear
    from vllm.v1.worker.gpu_worker import Worker

# The backends whose rows are a key and then a value, or MLA's latent and then its rotary channels.
# Others, such as ROCM_ATTN, have the channels in tiles, which no shape or stride shows.
PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"),
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
# The indexer caches whose one key comes from weights that every tensor-parallel rank has whole,
# although vLLM does not always declare it. Under MiniMax M3, only the indexer's queries are split.
_REPLICATED_INDEXERS = {
    "DeepseekV32IndexerCache",
    "DeepseekV4IndexerCache",
    "MiniMaxM3IndexerCache",
    "QSACompressedKeyCache",
}


class _Layer(NamedTuple):
    """An attention layer's place in its model."""

    module: Attention
    number: int | None  # Its index among the layers of that model.
    is_draft: bool
    projection: QKVParallelLinear | None
    config: ModelConfig


class PageContents:
    """Answers for the layers of the worker that is calling. It knows no layer if there is none."""

    def __init__(self, config: VllmConfig) -> None:
        from vllm.v1.worker.worker_base import WorkerBase

        self._tp_size: int = config.parallel_config.tensor_parallel_size
        self._layers: dict[str, _Layer] = {}
        modules = config.compilation_config.static_forward_context
        self._replicated_indexers = {
            name for name, each in modules.items() if type(each).__name__ in _REPLICATED_INDEXERS
        }
        worker: Worker | None = enclosing(WorkerBase)
        if worker is None:
            return
        names = {id(module): name for name, module in modules.items()}
        for module, projection in _attention_layers(worker.get_model()):
            name = names.get(id(module), "")
            self._layers[name] = _Layer(
                module, _index_in(name), False, projection, config.model_config
            )
        speculation: SpeculativeConfig | None = config.speculative_config
        if speculation is not None and (draft := worker.get_draft_model()) is not None:
            for index, (module, projection) in enumerate(_attention_layers(draft)):
                self._layers[names.get(id(module), "")] = _Layer(
                    module, index, True, projection, speculation.draft_model_config
                )

    def describe(self, name: str, layout: LayerLayout, dtype: str) -> Array | Opaque:
        """Describes one layer's page. `dtype` is that of its tensor."""
        opaque = Opaque(layout.size)
        layer = self._layers.get(name)
        if layer is None or layer.number is None or not layout.axes:
            return opaque
        if layer.module.get_attn_backend().get_name() not in PLAIN_BACKENDS:
            return opaque
        heads, element = self._heads(layer), _element_type(layer.module.kv_cache_dtype, dtype)
        channels, lengths = _channels(layer.module), dict(layout.axes)
        if (
            heads is None
            or element is None
            or lengths.get("head", 1) != heads.held
            or lengths.get("channel", 1) != sum(count for _, count in channels)
        ):
            return opaque
        return Array((layer.number,), heads, element, layout.axes, channels, layer.is_draft)

    def replicas(self, layers: LayerGroup) -> int:
        """How many consecutive tensor-parallel ranks have equal KV in all of these layers."""
        attention = [
            name
            for name, layer in layers.items()
            if not (layer.is_indexer and layer.is_replicated)
            and name not in self._replicated_indexers
        ]
        if all(layers[name].is_replicated for name in attention):
            return self._tp_size
        # An MLA layer has no QKV projection, so a group that mixes it with other attention gives 1.
        # Ranks could share more there, but that would renumber the shards that are already stored.
        return math.gcd(*map(self._copies, attention))

    def _copies(self, name: str) -> int:
        """How many consecutive tensor-parallel ranks compute the same KV head of this layer."""
        layer = self._layers.get(name)
        if layer is None or layer.projection is None or layer.projection.tp_size != self._tp_size:
            return 1
        # Weights that are quantised as they load get a scale from each rank's own query heads too,
        # so the ranks round one KV head in different ways.
        architecture = layer.config.model_arch_config
        if layer.config.quantization is not None and not architecture.quantization_config:
            return 1
        return int(layer.projection.num_kv_head_replicas)

    def _heads(self, layer: _Layer) -> Heads | None:
        held: int = layer.module.num_kv_heads
        if self._tp_size == 1 or _is_latent(layer.module):
            return Heads(0, held, held)
        if (projection := layer.projection) is None:
            return None
        first = projection.tp_rank // projection.num_kv_head_replicas * held
        return Heads(first, held, projection.total_num_kv_heads)


def _attention_layers(
    model: torch.nn.Module,
) -> Iterator[tuple[Attention, QKVParallelLinear | None]]:
    """Yields each attention layer, with the fused projection beside it if there is exactly one."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.linear import (
        MinimaxM3QKVParallelLinearWithIndexer,
        QKVParallelLinear,
    )

    for parent in model.modules():
        # MiniMax M3's sparse layer is no `Attention`, and contains the projection of its own KV.
        for child in parent.children():
            if type(child) is MinimaxM3QKVParallelLinearWithIndexer:
                yield parent, child
        layers = [each for each in parent.children() if isinstance(each, (Attention, MLAAttention))]
        if not layers:
            continue
        # A LoRA wrapper puts the projection one level down. A subclass may shard in its own way.
        projections: list[QKVParallelLinear] = [
            each for each in parent.modules() if type(each) is QKVParallelLinear
        ]
        layer: Attention
        for layer in layers:
            is_its_own = len(projections) == 1 and projections[0].num_kv_heads == layer.num_kv_heads
            yield layer, projections[0] if is_its_own else None


def _index_in(name: str) -> int | None:
    """Returns 7 for "model.layers.7.self_attn.attn", and None unless there is just one number."""
    numbers = [part for part in name.split(".") if re.fullmatch("[0-9]+", part)]
    return int(numbers[0]) if len(numbers) == 1 else None


def _is_latent(module: object) -> bool:
    from vllm.model_executor.layers.attention import MLAAttention

    return isinstance(module, MLAAttention)


def _channels(module: Attention) -> tuple[tuple[str, int], ...]:
    if not _is_latent(module):
        return ("key", module.head_size), ("value", module.head_size_v)
    return _latent_channels(module)


def _latent_channels(module: MLAAttention) -> tuple[tuple[str, int], ...]:
    kinds = ("latent", module.kv_lora_rank), ("rotary", module.qk_rope_head_dim)
    return tuple((kind, count) for kind, count in kinds if count)


def _element_type(kv_cache_dtype: str, tensor_dtype: str) -> str | None:
    """vLLM holds every 8-bit type as bytes. Types with scales inside the page give None."""
    from vllm.platforms import current_platform

    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return str(current_platform.fp8_dtype()).removeprefix("torch.")
    if kv_cache_dtype == "fp8_e5m2":
        # ROCm can use its own variant of this type, which a layout has no name for.
        return None if current_platform.is_rocm() else "float8_e5m2"
    is_plain = kv_cache_dtype in ("auto", tensor_dtype) and tensor_dtype in ELEMENT_BYTES
    return tensor_dtype if is_plain else None
