"""The digest of a LoRA adapter, which is in the seed of a request's chain.

It is taken from the tensors as the checkpoint has them, before an engine renames, stacks, casts or
shards them. So it is the same on every rank and under every engine. docs/format.md is the
specification, and a change here turns every adapter's stored chunks into misses.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

import torch

from ucm_adapt.keys import SCHEME_2, digest


def tensors_digest(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Hashes every element of a checkpoint's tensors. Pass the very tensors that were read."""
    fields = []
    for name, tensor in sorted(tensors.items()):
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        header = _canonical([name, _name_of(tensor.dtype), tensor.shape])
        fields += [header, hashlib.sha256(data).digest()]
    return digest(*fields)


def adapter_digest(
    tensors: bytes,
    scaling: float | Mapping[str, float],
    dtype: torch.dtype,
    settings: Mapping[str, object] | None = None,
) -> bytes:
    """Joins a `tensors_digest` with all else that decides what the adapter does to KV.

    `scaling` is what the engine multiplies the adapter by, for all modules or for each by name.
    `dtype` is the type that the engine casts the tensors to. `settings` has, as JSON values, any
    setting that makes the engine apply the tensors in another way than its default. With none, two
    engines get the same digest.
    """
    if isinstance(scaling, Mapping):
        by_module = {module: float(factor) for module, factor in scaling.items()}
        factors = set(by_module.values())
        scaling = factors.pop() if len(factors) == 1 else by_module
    else:
        scaling = float(scaling)
    applied = {"scaling": scaling, "dtype": _name_of(dtype), "settings": dict(settings or {})}
    return digest(SCHEME_2, b"adapter", tensors, _canonical(applied))


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
