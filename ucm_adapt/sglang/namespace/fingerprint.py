"""Takes the fingerprint of a rank's weights, wherever SGLang keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest
from ucm_adapt.model.fingerprint import fingerprint_model

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler


def fingerprint_rank(scheduler: Scheduler) -> str:
    """Returns a hash of this rank's weights and KV scales. A separate file can give the scales."""
    from sglang.srt.layers.radix_attention import RadixAttention

    model: torch.nn.Module = scheduler.tp_worker.model_runner.model
    scales = [
        (layer.k_scale, layer.v_scale)
        for layer in model.modules()
        if isinstance(layer, RadixAttention)
    ]
    return digest(fingerprint_weights(model).encode(), repr(_as_numbers(scales)).encode()).hex()


def fingerprint_weights(model: torch.nn.Module) -> str:
    """Returns a hash of the weights, including those that SGLang has offloaded."""
    if any(map(_has_paged_experts, model.modules())):
        raise UnsupportedError(
            "ucm-adapt cannot cache --enable-paged-experts, whose parameters hold only the experts "
            "in use: start without it, or with another storage backend"
        )
    return fingerprint_model(model, real_values=dict(_offloaded()))


def _as_numbers(value: Any) -> object:
    """Replaces tensors by their numbers, as a tensor's `repr` names its device too."""
    if isinstance(value, (list, tuple)):
        return [_as_numbers(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _has_paged_experts(layer: torch.nn.Module) -> bool:
    return ".paged_experts." in type(getattr(layer, "quant_method", None)).__module__


def _offloaded() -> Iterator[tuple[int, Callable[[], torch.Tensor]]]:
    """Yields the `id` of each offloaded parameter, with a function that returns its real values.

    With --offload-mode shm_cpu or sharded_gpu, the model keeps only a placeholder on the meta
    device, which has no bytes to sample.
    """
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


def offloaded_by_utils_module() -> list[Any]:
    from sglang.srt.utils.offloader import OffloaderV2, get_offloader

    offloader = get_offloader()
    layers = offloader.offloaders if isinstance(offloader, OffloaderV2) else []
    return [each for layer in layers for each in layer._param_offloaders.values()]


def offloaded_by_layers_package() -> list[Any]:
    from sglang.srt.layers.offloader import OffloaderV2, get_offloader

    offloader = get_offloader()
    layers = offloader.offloaders if isinstance(offloader, OffloaderV2) else []
    return [each for layer in layers for each in layer._param_offloaders.values()]


_offloaded_parameters = variant("sglang", offloaded_by_utils_module, offloaded_by_layers_package)
