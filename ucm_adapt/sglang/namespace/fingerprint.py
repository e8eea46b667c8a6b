"""What only the model that SGLang has built can show: where its weights are, and how it scales."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.model import length_scaling
from ucm_adapt.model.fingerprint import fingerprint_model
from ucm_adapt.model.length_scaling import Rescaling

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


def fingerprint(model: torch.nn.Module) -> str:
    if any(map(_pages_its_experts, model.modules())):
        raise UnsupportedError(
            "ucm-adapt cannot cache --enable-paged-experts, whose parameters hold only the experts "
            "in use: start without it, or with another storage backend"
        )
    return fingerprint_model(model, real_values=dict(_offloaded()))


def require_fixed_scales(model: torch.nn.Module, config: ModelConfig) -> None:
    """It reads only the layers, so it can run before they have weights."""
    from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding

    # One position beyond the trained length gives its whole batch the long factors.
    own = [
        Rescaling("LongRoPE", layer.original_max_position_embeddings)
        for layer in model.modules()
        if isinstance(layer, Phi3LongRoPEScaledRotaryEmbedding)
    ]
    length_scaling.require_fixed_scales(model, config.context_len, "--context-length", own)


def require_plain_attention(backends: list[str]) -> None:
    """These scale attention, or turn from dense to sparse, by the length of the whole request."""
    for backend in backends:
        if backend.startswith(("dual_chunk", "minicpm")):
            raise UnsupportedError(
                f"ucm-adapt cannot cache a model that runs with the attention backend {backend}, "
                "which makes a prefix's KV depend on the length of its request: serve this model "
                "with another storage backend"
            )


def _pages_its_experts(layer: torch.nn.Module) -> bool:
    return ".paged_experts." in type(getattr(layer, "quant_method", None)).__module__


def _offloaded() -> Iterator[tuple[int, Callable[[], torch.Tensor]]]:
    """Two of --offload-mode's kinds leave a parameter on the meta device, with no bytes."""
    for parameter in _offloaded_parameters():
        if parameter._param.is_meta:
            if hasattr(parameter, "shm_cpu_data"):
                yield id(parameter._param), parameter.shm_cpu_data.detach
            elif hasattr(parameter, "sharded_param_handles"):
                yield id(parameter._param), parameter.create_device_tensor
            else:
                raise UnsupportedError(
                    "ucm-adapt cannot cache --offload-mode meta, which runs on uninitialised "
                    "weights: choose another mode"
                )


def offloads_in_utils() -> list[Any]:
    from sglang.srt.utils.offloader import OffloaderV2, get_offloader

    offloader = get_offloader()
    layers = offloader.offloaders if isinstance(offloader, OffloaderV2) else []
    return [each for layer in layers for each in layer._param_offloaders.values()]


def offloads_in_layers() -> list[Any]:
    from sglang.srt.layers.offloader import OffloaderV2, get_offloader

    offloader = get_offloader()
    layers = offloader.offloaders if isinstance(offloader, OffloaderV2) else []
    return [each for layer in layers for each in layer._param_offloaders.values()]


_offloaded_parameters = variant("sglang", offloads_in_utils, offloads_in_layers)
