"""With `UCM_CPU_AFFINITY=1`, keeps the store's threads off the engine's cores."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.compat.switch import binding_switch
from ucm_adapt.cpu_binding import CannotBind, Claim, Plan, Topology, bind, gpus, make_plan
from ucm_adapt.log import logger

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from vllm.config import ParallelConfig
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase
    from vllm_ascend.cpu_binding import CpuAlloc


@patch("vllm.v1.worker.worker_base:WorkerWrapperBase.initialize_from_config")
def split_worker_cores(wrapped: Call[None], self: WorkerWrapperBase) -> None:
    """Bind a worker just before it opens its store; vLLM keeps no cores for store threads.

    By then the worker has chosen its device, and has loaded its weights using all its cores.
    """
    if binding_switch():
        _bind_worker(self.worker)
    return wrapped()


@patch("vllm_ascend.cpu_binding:CpuAlloc.bind_threads")
def split_npu_cores(wrapped: Call[None], self: CpuAlloc) -> None:
    """Split the cores that vllm-ascend gave this rank; it leaves none for store threads alone."""
    wrapped()
    if binding_switch():
        nodes = self.cpu_node
        bind(lambda topology: make_plan(topology, [Claim(nodes.get(min(topology.cpus)))], 0))


@patch("sglang.srt.managers.scheduler:Scheduler.init_model_worker")
def split_scheduler_cores(wrapped: Call[None], self: Scheduler) -> None:
    """Bind a rank once it has its weights, and before it makes its host pools and its store."""
    wrapped()
    if binding_switch():
        _bind(functools.partial(_scheduler_plan, self))


def _bind_worker(worker: WorkerBase) -> None:
    import torch

    device: torch.device = worker.device
    parallel = worker.vllm_config.parallel_config
    if device.type == "npu":
        logger.info("on an NPU, %s acts only where vllm-ascend binds CPUs itself", binding_switch())
        return
    if device.type == "cuda":
        _bind(functools.partial(_gpu_plan, parallel, device.index))
    else:
        _bind(functools.partial(_rank_plan, parallel, worker.local_rank))


def _bind(planner: Callable[[Topology], Plan]) -> None:
    import torch

    plan = bind(planner)
    # torch sized its thread pool for the whole host. Those threads spin while they wait for each
    # other, so there must be no more of them than the engine has CPUs.
    if plan and torch.get_num_threads() > len(plan.engine):
        torch.set_num_threads(len(plan.engine))


def _visible_gpus(ordinal: int, topology: Topology) -> list[int]:
    """Returns the index in `topology.gpus` of each CUDA device, which must include `ordinal`."""
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = gpus.visible(topology.gpus, selection)
    if ordinal >= len(visible):
        raise CannotBind(
            f"cuda:{ordinal} is none of the {len(topology.gpus)} GPUs in /proc/driver/nvidia, "
            f"with CUDA_VISIBLE_DEVICES={selection!r}"
        )
    return visible


def _gpu_plan(parallel: ParallelConfig, ordinal: int, topology: Topology) -> Plan:
    """Plans for a vLLM worker on `cuda:ordinal`, following vLLM's own `numa_bind` if it is on."""
    visible = _visible_gpus(ordinal, topology)
    if parallel.numa_bind:
        order = parallel.assigned_physical_gpu_ids or visible
        claims = gpus.claims(
            topology.gpus, order, parallel.numa_bind_nodes, parallel.numa_bind_cpus
        )
    else:
        claims = gpus.claims(topology.gpus)
    return make_plan(topology, claims, visible[ordinal])


def _rank_plan(parallel: ParallelConfig, local_rank: int, topology: Topology) -> Plan:
    """Plans for a vLLM worker without an NVIDIA GPU: the host's ranks share all the cores."""
    # vLLM resets `data_parallel_size` to 1 in each data-parallel engine of a dense model. Only its
    # `assigned_physical_gpu_ids` then show that it is not alone.
    if parallel.data_parallel_size > 1 or parallel.assigned_physical_gpu_ids is not None:
        raise CannotBind("without NVIDIA GPUs, the host's other engines cannot be counted")
    return make_plan(topology, [Claim()] * parallel.local_world_size, local_rank)


def _scheduler_plan(scheduler: Scheduler, topology: Topology) -> Plan:
    """Plans for an SGLang rank, whose scheduler and model share one process."""
    from sglang.srt.environ import envs

    from ucm_adapt.sglang.runtime import ranks

    device = scheduler.tp_worker.model_runner.gpu_id
    # With this variable, SGLang has already given the rank cores that no other rank has.
    if envs.SGLANG_SET_CPU_AFFINITY.get():
        return make_plan(topology, [Claim()], 0)
    if scheduler.device == "cuda":
        visible = _visible_gpus(device, topology)
        return make_plan(topology, gpus.claims(topology.gpus), visible[device])
    count = ranks.on_this_host(scheduler)
    return make_plan(topology, [Claim()] * count, device % count)
