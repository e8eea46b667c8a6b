"""The fields for a model whose attention is sparse or compressed.

Kernels pack an indexer's keys and compressed KV to suit the GPU, into pools of plain bytes. So
those pools' layout does not show how a page is encoded.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from sglang.srt import environ

from ucm_adapt.sglang.runtime.pool_records import KINDS, is_of_draft

# SGLang has dozens of variables for these models, and adds more with every release.
_VARIABLES = re.compile(r"SGLANG_.*(DSA|NSA|QSA|DSV4|MINIMAX|INDEXER|_COMPRESS|FLASHMLA|SWA_KV)")


def is_used(ranks: Sequence[Mapping[str, Any]]) -> bool:
    """Whether any rank, of those whose fields are `ranks`, has such a pool."""
    return any("sparse_attention" in rank for rank in ranks)


def rank_fields(pools: Iterable[str], device: str) -> dict[str, Any]:
    """Returns more fields for a rank that has pools of these names. Most have none."""
    if all(name in KINDS or is_of_draft(name) for name in pools):
        return {}
    return {"sparse_attention": {"device": _generation(device), "variables": _variables()}}


def _variables() -> dict[str, str]:
    """Only those that SGLang declares count, since another could put a secret in the manifest."""
    declared: dict[str, environ.EnvField] = {
        name: each for name, each in vars(environ.Envs).items() if _VARIABLES.match(name)
    }
    return {
        name: str(each.get())
        for name, each in declared.items()
        if each.is_set() and each.get() != each.default
    }


def _generation(device: str) -> str:
    """ROCm's devices are also called `cuda`, and their minor version decides the 8-bit float."""
    if device != "cuda":
        return device
    major, minor = torch.cuda.get_device_capability()
    if not torch.version.hip:
        return f"cuda {major}"
    from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa

    # The order of an indexer's bytes depends on what the installed AITER can read.
    order = "preshuffled" if aiter_can_use_preshuffle_paged_mqa() else "plain"
    return f"rocm {major}.{minor}, {order}"
