"""With `VLLM_CPU_AFFINITY=1`, keeps the store's threads off the engine's cores."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from ucm_adapt.binding import CannotBind, Claim, Plan, Topology, bind, gpus, make_plan
from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.compat.switch import is_on
from ucm_adapt.log import logger

if TYPE_CHECKING:
    from vllm.config import ParallelConfig
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase
    from vllm_ascend.cpu_binding import CpuAlloc

_SWITCH = "VLLM_CPU_AFFINITY"


@patch("vllm.v1.worker.worker_base:WorkerWrapperBase.initialize_from_config")
def split_worker_cores(wrapped: Call[None], self: WorkerWrapperBase) -> None:
    """Bind a worker just before it opens its store; vLLM keeps no cores for store threads.

    By then the device is chosen, and the weights have been loaded with every core.
    """
    if is_on(_SWITCH):
        _bind_worker(self.worker)
    return wrapped()


@patch("vllm_ascend.cpu_binding:CpuAlloc.bind_threads")
def split_npu_cores(wrapped: Call[None], self: CpuAlloc) -> None:
    """Split the cores that vllm-ascend gave this rank; it puts store threads on the engine's."""
    wrapped()
    if is_on(_SWITCH):
        nodes = self.cpu_node
        bind(lambda topology: make_plan(topology, [Claim(nodes.get(min(topology.cpus)))], 0))


def _bind_worker(worker: WorkerBase) -> None:
    import torch

    device: torch.device = worker.device
    parallel = worker.vllm_config.parallel_config
    if device.type == "npu":
        logger.info("on an NPU, %s acts only where vllm-ascend binds CPUs itself", _SWITCH)
        return
    if device.type == "cuda":
        plan = bind(functools.partial(_gpu_plan, parallel, device.index))
    else:
        plan = bind(functools.partial(_rank_plan, parallel, worker.local_rank))
    # torch sized its pool for the whole host, and its threads spin while they wait for each other.
    if plan and torch.get_num_threads() > len(plan.engine):
        torch.set_num_threads(len(plan.engine))


def _gpu_plan(parallel: ParallelConfig, ordinal: int, topology: Topology) -> Plan:
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = gpus.visible(topology.gpus, selection)
    if ordinal >= len(visible):
        raise CannotBind(
            f"cuda:{ordinal} is none of the {len(topology.gpus)} GPUs in /proc/driver/nvidia, "
            f"with CUDA_VISIBLE_DEVICES={selection!r}"
        )
    if parallel.numa_bind:
        order = parallel.assigned_physical_gpu_ids or visible
        claims = gpus.claims(
            topology.gpus, order, parallel.numa_bind_nodes, parallel.numa_bind_cpus
        )
    else:
        claims = gpus.claims(topology.gpus)
    return make_plan(topology, claims, visible[ordinal])


def _rank_plan(parallel: ParallelConfig, local_rank: int, topology: Topology) -> Plan:
    # Each data-parallel engine of a dense model is told that it is alone, but for its devices.
    if parallel.data_parallel_size > 1 or parallel.assigned_physical_gpu_ids is not None:
        raise CannotBind("without NVIDIA GPUs, the host's other engines cannot be counted")
    return make_plan(topology, [Claim()] * parallel.local_world_size, local_rank)
