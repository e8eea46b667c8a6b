"""Lets an engine start in this process as if it had GPUs, and allocate next to nothing.

The engine builds its configuration, its layers and its KV cache with its own code. Only what needs
the hardware is replaced: the kernels (`stand_ins`), the devices (`devices`), the memory (`tensors`)
and the other ranks (`ranks`). None of that can be undone, so it is for a child process alone.
"""

from __future__ import annotations

import os

from ucm_adapt.tools.doctor.model.gpus import Gpu

# The packages of GPU kernels that the engines use. They are replaced even where they are installed,
# since many of them load the driver or start a compiler.
_KERNEL_PACKAGES = (
    *("cuda", "cudnn", "cutlass", "deep_ep", "deep_gemm", "flash_attn", "flash_mla", "flashinfer"),
    *("humming", "pynvml", "quack", "sgl_fa3", "sgl_kernel", "tilelang", "tokenspeed_mla"),
    *("torch_memory_saver", "triton_kernels"),
)
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf"]


def start(engine: str, gpu: Gpu) -> None:
    """Call this before the engine is imported."""
    # A server may be running on this host's real GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    os.environ.pop("TRITON_INTERPRET", None)
    from ucm_adapt.tools.doctor.model.simulation import devices, ranks, stand_ins, steps, tensors

    stand_ins.replace_kernels(engine, _KERNEL_PACKAGES)
    devices.pretend(gpu)
    tensors.allocate_only_small()
    ranks.run_alone()
    # For a few kinds of model, an engine fetches the whole repository to read its configuration.
    for hub in ("huggingface_hub", "modelscope"):
        steps.wrap(
            f"{hub}:snapshot_download",
            lambda fetch, *args, **kwargs: fetch(*args, **kwargs | {"ignore_patterns": _WEIGHTS}),
        )
