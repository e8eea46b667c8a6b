"""The modelled machine: one 80 GB GPU that serves Llama-3-8B, and the storage behind it."""

from __future__ import annotations

from dataclasses import dataclass

from ucm_adapt.sizes import GIB

BLOCK_TOKENS = 16
# A token's KV in the modelled server, and in the simulator's tensors. A tiny block is 4 KiB, so no
# contender pads it.
TOKEN_BYTES = 128 << 10
TINY_TOKEN_BYTES = 256
SCALE = TOKEN_BYTES // TINY_TOKEN_BYTES

GPU_CACHE_BYTES = 56 * GIB
GPU_BLOCKS = GPU_CACHE_BYTES // (BLOCK_TOKENS * TOKEN_BYTES)
HOST_TIER_BYTES = 64 * GIB
MAX_TOKENS = 128 << 10
# These two are `vllm serve`'s defaults on such a GPU.
STEP_TOKENS = 8192
MAX_RUNNING = 1024


@dataclass(frozen=True)
class Gpu:
    """The time that a step takes."""

    tokens_per_s: float = 20_000
    # Every step reads the weights, and a decoding request also reads its KV.
    step_s: float = 0.008
    kv_bytes_per_s: float = 2.5e12

    def seconds(self, tokens: int, decoding_context_tokens: int) -> float:
        reading_s = decoding_context_tokens * TOKEN_BYTES / self.kv_bytes_per_s
        return self.step_s + tokens / self.tokens_per_s + reading_s


@dataclass(frozen=True)
class Storage:
    """A delay for each file operation, and one link that all reads and writes share."""

    name: str
    operation_s: float
    bytes_per_s: float


GPU = Gpu()
INSTANT_GPU = Gpu(float("inf"), 0, float("inf"))

NVME = Storage("NVMe", 0.0001, 6e9)
NFS = Storage("NFS", 0.001, 3e9)
SLOW_LINK = Storage("Slow link", 0.002, 125e6)
