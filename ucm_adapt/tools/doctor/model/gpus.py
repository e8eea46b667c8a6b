"""The GPUs that the doctor can assume. An engine chooses its kernels and KV layout by the GPU."""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_gib: int
    multiprocessors: int


GPUS = {
    "a100": Gpu("NVIDIA A100", (8, 0), 80, 108),
    "h100": Gpu("NVIDIA H100", (9, 0), 80, 132),
    "h200": Gpu("NVIDIA H200", (9, 0), 140, 132),
    "b200": Gpu("NVIDIA B200", (10, 0), 178, 148),
    "b300": Gpu("NVIDIA B300", (10, 3), 268, 148),
}
DEFAULT = "h200"
