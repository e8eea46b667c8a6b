"""Refuses a launch before its weights load, by the rules that the connector applies afterwards."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.activation import is_active
from ucm_adapt.config import Settings, environment_warnings, read_mapping
from ucm_adapt.devices import copy_paths
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import mooncake, mounts
from ucm_adapt.traces import require_trace_directory
from ucm_adapt.vllm.sparse import support as sparse_support
from ucm_adapt.vllm.startup import connector_names, other_connectors, outputs, support

if TYPE_CHECKING:
    import torch
    from vllm.config import ParallelConfig, VllmConfig

# By id. vLLM looks a connector up several times while it builds one configuration.
_accepted: weakref.WeakValueDictionary[int, VllmConfig] = weakref.WeakValueDictionary()


def require_sound_launch(config: VllmConfig) -> None:
    """For the process that parses the flags. A launch without our connector passes."""
    for settings in _accepted_settings(config):
        if _runs_a_scheduler_here(config.parallel_config):
            environment_warnings()  # the scheduler logs them
            _require_host(settings)
            if settings.enable_record_traces:
                require_trace_directory(settings.trace_directory)


def require_sound_launch_unpatched() -> None:
    """For when vLLM looks our class up, which is all that we hear of a launch with no patch."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    # A worker builds further configurations, for a draft or a part of the model.
    if is_active("vllm") or enclosing(EngineArgs) is None:
        return
    config: VllmConfig | None = enclosing(VllmConfig)
    if config is not None and id(config) not in _accepted:
        require_sound_launch(config)
        _accepted[id(config)] = config


def require_sound_worker() -> None:
    """For a worker that has built a model's layers, and has yet to read their weights."""
    from vllm.v1.worker.worker_base import WorkerBase

    worker: WorkerBase | None = enclosing(WorkerBase)
    if worker is None:
        return
    # Layers can change the configuration, as some do its KV type.
    for settings in _accepted_settings(worker.vllm_config):
        support.require_supported_layers(worker.vllm_config)
        _require_host(settings)


def _accepted_settings(config: VllmConfig) -> list[Settings]:
    accepted = [
        read_mapping(extra)
        for extra in connector_names.our_extra_configs(config.kv_transfer_config)
    ]
    for settings in accepted:
        other_connectors.require_no_replacement(config)
        support.require_supported_launch(config)
        outputs.require_supported_routing(config)
        _require_copy_path(config.device_config.device, settings.store.cuda_copy)
        if settings.sparse:
            sparse_support.require_supported_launch(config)
            if config.kv_transfer_config.kv_connector == "MultiConnector":
                raise sparse_support.refusal("MultiConnector")
    return accepted


def _require_copy_path(device: torch.device | None, path: str) -> None:
    """KV in host memory takes any value."""
    if device is not None and device.type != "cpu" and path not in copy_paths(device):
        raise UnsupportedError(
            f"cuda_copy: {path} needs an NVIDIA GPU, and this platform has none: set it to auto"
        )


def _runs_a_scheduler_here(parallel: ParallelConfig) -> bool:
    """False if in doubt: Ray uses any host, and a front end can have no engine beside it."""
    on_ray = "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    return not on_ray and parallel.node_rank == 0 and parallel.data_parallel_size_local > 0


def _require_host(settings: Settings) -> None:
    mounts.require_directories(settings.store)
    if settings.store.uses_mooncake:
        mooncake.require_package()
