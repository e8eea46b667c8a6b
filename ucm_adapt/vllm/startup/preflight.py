"""Refuses a launch before its weights load, by the rules that the connector applies afterwards.

vLLM builds the connector only after it has loaded the model, which can take minutes.
"""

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

# The configurations that have passed, by `id`. vLLM looks a connector up several times while it
# builds one configuration, and one check is enough.
_accepted: weakref.WeakValueDictionary[int, VllmConfig] = weakref.WeakValueDictionary()


def require_sound_launch(config: VllmConfig) -> None:
    """Checks a launch in the process that parses the flags. One without our connector passes."""
    for settings in _accepted_settings(config):
        if _runs_a_scheduler_here(config.parallel_config):
            # This raises on a bad variable. The scheduler side logs the warnings later.
            environment_warnings()
            _require_host(settings)
            if settings.enable_record_traces:
                require_trace_directory(settings.trace_directory)


def require_sound_launch_unpatched() -> None:
    """Checks a launch without the patches, when vLLM looks up our connector's class.

    That lookup is our only early chance, and the configuration has to be read from the call stack.
    """
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    # Only the configuration that `EngineArgs` builds is the launch's. A worker builds further ones,
    # for a draft or for a part of the model.
    if is_active("vllm") or enclosing(EngineArgs) is None:
        return
    config: VllmConfig | None = enclosing(VllmConfig)
    if config is not None and id(config) not in _accepted:
        require_sound_launch(config)
        _accepted[id(config)] = config


def require_sound_worker() -> None:
    """Checks a worker that has built a model's layers, and has yet to read their weights."""
    from vllm.v1.worker.worker_base import WorkerBase

    worker: WorkerBase | None = enclosing(WorkerBase)
    if worker is None:
        return
    # The launch is checked again because a layer can change the configuration, such as its KV type.
    for settings in _accepted_settings(worker.vllm_config):
        support.require_supported_layers(worker.vllm_config)
        _require_host(settings)


def _accepted_settings(config: VllmConfig) -> list[Settings]:
    """Returns the settings of each of our connectors, or raises if the launch is refused."""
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
    """Refuses a `cuda_copy` that the device lacks. On the CPU, the setting has no effect."""
    if device is not None and device.type != "cpu" and path not in copy_paths(device):
        raise UnsupportedError(
            f"cuda_copy: {path} needs an NVIDIA GPU, and this platform has none: set it to auto"
        )


def _runs_a_scheduler_here(parallel: ParallelConfig) -> bool:
    """Whether a scheduler is certain to run on this host, so that its mounts can be checked here.

    Ray can put the scheduler on any host, and an API server can run with no engine beside it.
    """
    on_ray = "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    return not on_ray and parallel.node_rank == 0 and parallel.data_parallel_size_local > 0


def _require_host(settings: Settings) -> None:
    mounts.require_directories(settings.store)
    if settings.store.uses_mooncake:
        mooncake.require_package()
