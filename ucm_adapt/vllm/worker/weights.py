"""Fingerprints a vLLM model, some of whose parameters can be placeholders."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch

from ucm_adapt.model.fingerprint import fingerprint_model

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.model_executor.offloader.prefetch import _BaseParamOffloader, _ModuleOffloader


def fingerprint(
    model: torch.nn.Module, except_at: Collection[int] = (), config: ModelConfig | None = None
) -> str:
    """Leaves out the tensors at the addresses `except_at`. `config` locates the checkpoint."""
    names = functools.partial(_checkpoint_names, config)
    values = _offloaded() | _never_loaded(model)
    return fingerprint_model(model, except_at, real_values=values, checkpoint_names=names)


def _offloaded() -> dict[int, Callable[[], torch.Tensor]]:
    """Maps the `id` of each offloaded parameter to a function that returns its real values.

    With --offload-group-size, such a parameter points at a buffer that several layers reuse, and
    the offloader keeps its values in host memory.
    """
    from vllm.model_executor.offloader import PrefetchOffloader, get_offloader

    offloader = get_offloader()
    if not isinstance(offloader, PrefetchOffloader):
        return {}
    found: dict[int, Callable[[], torch.Tensor]] = {}
    layer: _ModuleOffloader
    parameter: _BaseParamOffloader
    for layer in offloader.module_offloaders:
        for parameter in layer._param_offloaders.values():
            found[id(parameter._param)] = parameter._cpu_storage.detach
    return found


def _never_loaded(model: torch.nn.Module) -> dict[int, Callable[[], torch.Tensor]]:
    """Maps the `id` of each parameter that vLLM neither loads nor reads to an empty tensor.

    With --language-model-only, vLLM replaces a multimodal tower by a `StageMissingLayer`, and the
    parameters beside the tower stay on the meta device.
    """
    from vllm.model_executor.models.utils import StageMissingLayer

    return {
        id(parameter): lambda: torch.empty(0)
        for module in model.modules()
        if any(isinstance(child, StageMissingLayer) for child in module.children())
        for parameter in module.parameters(recurse=False)
        if parameter.is_meta
    }


def _checkpoint_names(config: ModelConfig | None) -> Collection[str]:
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    if config is None:
        return ()
    return list(get_safetensors_params_metadata(config.model, revision=config.revision))
