"""The summaries' device memory, which vLLM does not count when it sizes the KV cache."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import CacheConfig

_FOR_SELECTION = 0.01  # of the device, for a step's temporary tensors


def require(cache: CacheConfig, device: torch.device, summary_bytes: int) -> None:
    """They might fit even so, in what is kept for activations: a long prefill would then fail."""
    sized_by_hand = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    if sized_by_hand or (total := device_bytes(device)) is None:
        return
    most = math.floor(100 * (1 - summary_bytes / total - _FOR_SELECTION)) / 100
    if _utilisation(cache) > most:
        raise shortage(summary_bytes, f"set --gpu-memory-utilization to {most:g} or less")


def shortage(summary_bytes: int, advice: str) -> ConfigError:
    size = f"{summary_bytes / 2**20:.0f} MiB"
    return ConfigError(f"sparse attention's summaries need {size} beside the KV cache: {advice}")


def device_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None


def takes_a_set_share(cache: CacheConfig) -> float:
    return float(cache.gpu_memory_utilization)


def may_take_all_memory(cache: CacheConfig) -> float:
    return float(cache.resolved_gpu_memory_utilization)


_utilisation = variant("vllm", takes_a_set_share, may_take_all_memory)
