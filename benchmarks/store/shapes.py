"""The KV that one rank of a real model has in a block of 16 tokens, in bf16."""

from __future__ import annotations

from typing import NamedTuple

from ucm_adapt.tools.bench.workload import BenchError, Workload

BLOCK_TOKENS = 16
# The default of `chunk_tokens` is 256.
CHUNK_BLOCKS = 16


class Shape(NamedTuple):
    name: str
    layers: int
    kv_heads: int

    @property
    def layer_bytes(self) -> int:
        """The bytes of one block in one layer: K and V, of heads with 128 elements of 2 bytes."""
        return BLOCK_TOKENS * 2 * self.kv_heads * 128 * 2

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_BLOCKS * self.layers * self.layer_bytes

    def workload(self, total_size: int) -> Workload:
        """Returns as many whole chunks as fit in `total_size` bytes."""
        if total_size < self.chunk_bytes:
            raise BenchError(
                f"{total_size} bytes hold no chunk of {self.name}, which has {self.chunk_bytes}"
            )
        blocks = total_size // self.chunk_bytes * CHUNK_BLOCKS
        return Workload(self.layers * self.layer_bytes, self.layers, blocks, CHUNK_BLOCKS)


LLAMA_8B = Shape("Llama-3-8B", layers=32, kv_heads=8)
LLAMA_70B = Shape("Llama-3-70B", layers=80, kv_heads=8)
LLAMA_70B_TP_8 = Shape("Llama-3-70B at TP 8", layers=80, kv_heads=1)
