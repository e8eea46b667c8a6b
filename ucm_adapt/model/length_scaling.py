"""Refuses a model in which a token's KV depends on how long its forward pass was.

Dynamic RoPE and LongRoPE, as transformers runs them, choose their frequencies by the greatest
position in the pass. The first 200 tokens of a prompt of 900 then have other KV than the same 200
alone, and no key could tell the two apart. An engine that fixes the frequencies at its start, as
vLLM's own layers do, has no such fault.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ucm_adapt.errors import UnsupportedError

_ROTARY_CLASS = re.compile("rotary|rope(?![a-z])", re.IGNORECASE)
# An image or a sound goes through its encoder alone and whole, whatever else is in the batch.
_ENCODER = re.compile("vision|visual|audio")
_DYNAMIC = re.compile("dynamic(?!.*alpha)", re.IGNORECASE)  # with an alpha, it is fixed
_LONG_ROPE = re.compile("longrope|suscaled|^su$", re.IGNORECASE)


class Rescaling(NamedTuple):
    what: str
    beyond: int  # the greatest length at which it does not happen


def require_fixed_scales(
    model: torch.nn.Module, length: int, flag: str, engines_own: Iterable[Rescaling] = ()
) -> None:
    """`length` is the longest request that the server takes, and `flag` sets it."""
    first = min([*engines_own, *_rescalings(model)], key=lambda each: each.beyond, default=None)
    if first is not None and length > first.beyond:
        raise UnsupportedError(
            f"ucm-adapt cannot cache a model with {first.what} at a length of {length}: beyond "
            f"{first.beyond} tokens, a prefix's KV depends on what else was in its forward pass. "
            f"Pass {flag} {first.beyond} or less"
        )
    if any(map(_scales_by_place_in_the_pass, model.modules())):
        raise UnsupportedError(
            "ucm-adapt cannot cache attention temperature tuning as transformers runs it, by a "
            "token's place in its batch: use the engine's own model (--model-impl auto)"
        )


def has_dynamic_rope(model: torch.nn.Module) -> bool:
    """Even if the engine has turned it off, because this server is too short to need it."""
    return any(
        _DYNAMIC.search(kind or "")
        for module in _foreign_rotary_layers(model)
        for kind in (type(module).__name__, *(p.get("rope_type") for p in _rope_parameters(module)))
    )


def _rescalings(model: torch.nn.Module) -> Iterator[Rescaling]:
    for module in _foreign_rotary_layers(model):
        yield from _of_rotary_layer(module)


def _scales_by_place_in_the_pass(module: torch.nn.Module) -> bool:
    """transformers' Llama 4 numbers the tokens of each pass from 0, whatever their positions."""
    is_tuned = getattr(module, "attn_temperature_tuning", False)
    return bool(is_tuned) and _is_foreign(module) and not getattr(module, "use_rope", False)


def _foreign_rotary_layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Those of transformers, copies of them, and a model's own (--trust-remote-code)."""
    for name, module in model.named_modules():
        is_rotary = _ROTARY_CLASS.search(type(module).__name__)
        is_copy = hasattr(module, "max_seq_len_cached")
        if is_rotary and (_is_foreign(module) or is_copy) and not _ENCODER.search(name):
            yield module


def _is_foreign(module: torch.nn.Module) -> bool:
    """An engine may give a layer of transformers' a subclass of its own."""
    return any(kind.__module__.startswith("transformers") for kind in type(module).__mro__)


def _of_rotary_layer(module: torch.nn.Module) -> Iterator[Rescaling]:
    # The engine turns rescaling off by changing this, and leaves the configuration as it is.
    # Older code has no such attribute, but a class for each kind.
    kinds = getattr(module, "rope_type", None) or type(module).__name__
    for kind in kinds.values() if isinstance(kinds, Mapping) else [kinds]:
        if _DYNAMIC.search(kind):
            yield Rescaling("dynamic RoPE", _length(module, "max_position_embeddings"))
        elif _LONG_ROPE.search(kind):
            yield Rescaling("LongRoPE", _length(module, "original_max_position_embeddings"))


def _length(module: torch.nn.Module, name: str) -> int:
    owners = [*_rope_parameters(module), vars(module), _config(module)]
    lengths = [owner[name] for owner in owners if owner.get(name)]
    if not lengths:
        raise UnsupportedError(
            f"ucm-adapt cannot cache a model with {type(module).__name__} layers: they rescale "
            f"positions by the length of a forward pass, and have no {name} to say from where"
        )
    return int(min(lengths))


def _rope_parameters(module: torch.nn.Module) -> list[Mapping[str, Any]]:
    """One set, or one for each type of layer."""
    parameters = _config(module).get("rope_parameters") or {}
    return [parameters, *(each for each in parameters.values() if isinstance(each, Mapping))]


def _config(module: torch.nn.Module) -> Mapping[str, Any]:
    config = getattr(module, "config", None)
    return {} if config is None else config.to_dict()
