"""Refuses a model in which a token's KV depends on how long its forward pass was.

Dynamic RoPE and LongRoPE, as transformers runs them, choose their frequencies by the greatest
position in the pass. The first 200 tokens of a prompt of 900 then have other KV than the same 200
alone, and no key could tell the two apart. An engine that fixes the frequencies at its start, as
vLLM's own layers do, does not have this problem.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ucm_adapt.errors import UnsupportedError

_ROTARY_CLASS = re.compile("rotary|rope(?![a-z])", re.IGNORECASE)
# Encoders are exempt: an image or a sound goes through its encoder alone and whole, whatever else
# is in the batch.
_ENCODER = re.compile("vision|visual|audio")
# The variants with "alpha" in their names compute their frequencies once, so they are exempt.
_DYNAMIC = re.compile("dynamic(?!.*alpha)", re.IGNORECASE)
_LONG_ROPE = re.compile("longrope|suscaled|^su$", re.IGNORECASE)


class Rescaling(NamedTuple):
    """A way in which a model changes its RoPE frequencies when a forward pass is long."""

    kind: str  # Its name in the error message, such as "LongRoPE".
    max_length: int  # The greatest length at which the frequencies do not change.


def require_fixed_scales(
    model: torch.nn.Module, length: int, flag: str, engine_rescalings: Iterable[Rescaling] = ()
) -> None:
    """Raises if a request that the server accepts could make the model rescale its positions.

    `length` is the longest request that the server accepts, and `flag` is the engine's flag for it.
    `engine_rescalings` are those that the caller has found in the engine's own layers.
    """
    rescalings = [*engine_rescalings, *_rescalings(model)]
    first = min(rescalings, key=lambda rescaling: rescaling.max_length, default=None)
    if first is not None and length > first.max_length:
        raise UnsupportedError(
            f"ucm-adapt cannot cache a model with {first.kind} at a length of {length}: beyond "
            f"{first.max_length} tokens, a prefix's KV depends on what else was in its forward "
            f"pass. Pass {flag} {first.max_length} or less"
        )
    if any(map(_scales_by_index_in_batch, model.modules())):
        raise UnsupportedError(
            "ucm-adapt cannot cache attention temperature tuning as transformers runs it, by a "
            "token's place in its batch: use the engine's own model (--model-impl auto)"
        )


def has_dynamic_rope(model: torch.nn.Module) -> bool:
    """Whether the model has dynamic RoPE, even if the engine turned it off for a short server."""
    return any(
        _DYNAMIC.search(kind or "")
        for module in _transformers_rotary_layers(model)
        for kind in (type(module).__name__, *(p.get("rope_type") for p in _rope_parameters(module)))
    )


def _rescalings(model: torch.nn.Module) -> Iterator[Rescaling]:
    for module in _transformers_rotary_layers(model):
        yield from _rescalings_of_layer(module)


def _scales_by_index_in_batch(module: torch.nn.Module) -> bool:
    """transformers' Llama 4 numbers the tokens of each pass from 0, whatever their positions."""
    is_tuned = getattr(module, "attn_temperature_tuning", False)
    return (
        bool(is_tuned) and _is_from_transformers(module) and not getattr(module, "use_rope", False)
    )


def _transformers_rotary_layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields transformers' rotary layers, copies of them, and those of --trust-remote-code."""
    for name, module in model.named_modules():
        is_rotary = _ROTARY_CLASS.search(type(module).__name__)
        is_copy = hasattr(module, "max_seq_len_cached")
        if is_rotary and (_is_from_transformers(module) or is_copy) and not _ENCODER.search(name):
            yield module


def _is_from_transformers(module: torch.nn.Module) -> bool:
    """Checks the base classes too, since an engine may subclass a layer of transformers."""
    return any(kind.__module__.startswith("transformers") for kind in type(module).__mro__)


def _rescalings_of_layer(module: torch.nn.Module) -> Iterator[Rescaling]:
    # An engine turns rescaling off by changing the layer's `rope_type`, and leaves the
    # configuration as it is. Older model code has no such attribute, but a class for each kind.
    kinds = getattr(module, "rope_type", None) or type(module).__name__
    for kind in kinds.values() if isinstance(kinds, Mapping) else [kinds]:
        if _DYNAMIC.search(kind):
            yield Rescaling("dynamic RoPE", _length(module, "max_position_embeddings"))
        elif _LONG_ROPE.search(kind):
            yield Rescaling("LongRoPE", _length(module, "original_max_position_embeddings"))


def _length(module: torch.nn.Module, name: str) -> int:
    """Returns the least value that the layer or its configuration has under `name`."""
    owners = [*_rope_parameters(module), vars(module), _config(module)]
    lengths = [owner[name] for owner in owners if owner.get(name)]
    if not lengths:
        raise UnsupportedError(
            f"ucm-adapt cannot cache a model with {type(module).__name__} layers: they rescale "
            f"positions by the length of a forward pass, and have no {name} to say from where"
        )
    return int(min(lengths))


def _rope_parameters(module: torch.nn.Module) -> list[Mapping[str, Any]]:
    """Returns `rope_parameters`, and its nested mappings if it has one for each type of layer."""
    parameters = _config(module).get("rope_parameters") or {}
    return [parameters, *(each for each in parameters.values() if isinstance(each, Mapping))]


def _config(module: torch.nn.Module) -> Mapping[str, Any]:
    config = getattr(module, "config", None)
    return {} if config is None else config.to_dict()
