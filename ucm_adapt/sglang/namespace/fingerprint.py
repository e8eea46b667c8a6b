"""Takes the fingerprint of a rank's weights, wherever SGLang keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.compat.matrix import flag
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest
from ucm_adapt.model.fingerprint import fingerprint_model
from ucm_adapt.sglang.runtime.drafts import draft_runners

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner


def fingerprint_rank(scheduler: Scheduler) -> str:
    """Returns a hash of this rank's weights and KV scales, and those of its drafts.

    A separate file can give the scales.
    """
    models = _models_of(scheduler)
    texts = [text for each in models for text in (fingerprint_weights(each), kv_scales(each))]
    return digest(*(text.encode() for text in texts)).hex()


def has_fingerprint(scheduler: Scheduler, expected: str) -> bool:
    """Whether this rank's weights are still those that had the fingerprint `expected`.

    At its first forward pass, SGLang's MLA gives one of its projections a second name. Without CUDA
    graphs that pass comes after the first fingerprint, and so adds entries that it did not have.
    """
    if fingerprint_rank(scheduler) == expected:
        return True

    def drop_second_names(_: torch.nn.Module, state: dict[str, Any], *__: object) -> None:
        for name in [name for name in state if ".attn_mha.kv_b_proj." in name]:
            del state[name]

    with ExitStack() as hooks:
        for model in _models_of(scheduler):
            hooks.enter_context(model.register_state_dict_post_hook(drop_second_names))
        return fingerprint_rank(scheduler) == expected


def _models_of(scheduler: Scheduler) -> list[torch.nn.Module]:
    runners: list[ModelRunner] = [scheduler.tp_worker.model_runner, *draft_runners(scheduler)]
    return [runner.model for runner in runners]


def kv_scales(model: torch.nn.Module) -> str:
    """Returns the factors by which this rank scales its keys and values, as text."""
    from sglang.srt.layers.radix_attention import RadixAttention

    scales = [
        (layer.k_scale, layer.v_scale)
        for layer in model.modules()
        if isinstance(layer, RadixAttention)
    ]
    return repr(_as_numbers(scales))


def fingerprint_weights(model: torch.nn.Module) -> str:
    """Returns a hash of the weights, including those that SGLang has offloaded."""
    return fingerprint_model(model, real_values=dict(_offloaded()))


def _as_numbers(value: Any) -> object:
    """Replaces tensors by their numbers, as a tensor's `repr` names its device too."""
    if isinstance(value, (list, tuple)):
        return [_as_numbers(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _offloaded() -> Iterator[tuple[int, Callable[[], torch.Tensor]]]:
    """Yields the `id` of each offloaded parameter, with a function that returns its real values.

    With --offload-mode shm_cpu or sharded_gpu, the model keeps only a placeholder on the meta
    device, which has no bytes to sample.
    """
    if flag("sglang", "has_offloader_in_layers"):
        from sglang.srt.layers import offloader as offloading
    else:
        from sglang.srt.utils import offloader as offloading

    offloader = offloading.get_offloader()
    if not isinstance(offloader, offloading.OffloaderV2):
        return
    layers: list[offloading._ModuleOffloader] = offloader.offloaders
    for layer in layers:
        parameters: dict[str, offloading._BaseParamOffloader] = layer._param_offloaders
        for parameter in parameters.values():
            placeholder: torch.Tensor = parameter._param
            if not placeholder.is_meta:
                continue
            if isinstance(parameter, offloading._ShmCpuParamOffloader):
                values: torch.Tensor = parameter.shm_cpu_data
                yield id(placeholder), values.detach
            elif isinstance(parameter, offloading._ShardedGpuParamOffloader):
                gather: Callable[[], torch.Tensor] = parameter.create_device_tensor
                yield id(placeholder), gather
            else:
                raise UnsupportedError(
                    "ucm-adapt cannot cache --offload-mode meta, which runs on uninitialised "
                    "weights: choose another mode"
                )
