"""The fingerprint of a vLLM model, whose offloader keeps some weights outside it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch

from ucm_adapt.model import fingerprint as weights
from ucm_adapt.model.fingerprint import SAMPLES

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.model_executor.offloader.prefetch import _BaseParamOffloader, _ModuleOffloader

__all__ = ["SAMPLES", "fingerprint"]


def fingerprint(
    model: torch.nn.Module, except_at: Collection[int] = (), config: ModelConfig | None = None
) -> str:
    """`config` says where the checkpoint is."""
    names = functools.partial(_checkpoint_names, config)
    values = _offloaded() | _left_out(model)
    return weights.fingerprint(model, except_at, real_values=values, checkpoint_names=names)


def _offloaded() -> dict[int, Callable[[], torch.Tensor]]:
    """With --offload-group-size, a parameter is a buffer that several layers take turns to use."""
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


def _left_out(model: torch.nn.Module) -> dict[int, Callable[[], torch.Tensor]]:
    """With --language-model-only, the parameters beside a tower get no values, and are not read."""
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
