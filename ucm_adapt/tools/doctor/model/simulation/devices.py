"""Makes torch report GPUs of the assumed kind, whose streams and events do nothing."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace

import torch
import torch._dynamo  # As it is imported, it looks at the real `torch.cuda`.

from ucm_adapt.sizes import GIB
from ucm_adapt.tools.doctor.model.gpus import Gpu
from ucm_adapt.tools.doctor.model.simulation.stand_ins import StandIn
from ucm_adapt.tools.doctor.model.simulation.steps import answer

# Enough for the ranks of any launch to find one each.
_COUNT = 1024
_CUDA_RELEASE = "13.0"
_CLASSES = ("Stream", "ExternalStream", "Event", "CUDAGraph", "MemPool")
_CONTEXTS = ("device", "device_index", "stream", "use_mem_pool")
_ACTIONS = (
    *("_lazy_init", "init", "synchronize", "empty_cache", "empty_host_cache", "set_stream"),
    *("set_device", "set_device_index", "reset_peak_memory_stats", "manual_seed_all"),
)


def pretend(gpu: Gpu) -> None:
    memory = gpu.memory_gib * GIB
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=memory,
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block_optin=227 << 10,
        shared_memory_per_multiprocessor=228 << 10,
        L2_cache_size=50 << 20,
        warp_size=32,
        is_integrated=False,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": _COUNT,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": gpu.name,
        "get_device_capability": gpu.capability,
        "get_device_properties": properties,
        "memory_stats": {},
        "get_allocator_backend": "simulated",
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (memory, memory)),
        **dict.fromkeys(("current_device", "current_device_index"), 0),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "cudart"), StandIn()),
        **dict.fromkeys(_CONTEXTS, contextlib.nullcontext()),
        **dict.fromkeys(_ACTIONS),
    }
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        for name, result in answers.items():
            setattr(module, name, lambda *args, result=result, **kwargs: result)
    for module in (torch, torch.cuda):
        for name in _CLASSES:
            setattr(module, name, type(name, (StandIn,), {}))
    answer("torch:get_device_module", torch.cuda)
    torch.version.cuda = torch.version.cuda or _CUDA_RELEASE

    # Triton asks a driver of its own, which it would first compile.
    driver = StandIn()
    target = SimpleNamespace(backend="cuda", arch=10 * gpu.capability[0] + gpu.capability[1])
    vars(driver)["get_current_target"] = lambda: target
    answer("triton.runtime.driver:_create_driver", driver)
