"""Finds a launch's other connectors: those beside ours, and those that would replace ours."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.errors import ConfigError
from ucm_adapt.vllm.startup.connector_names import (
    Connector,
    connectors_of,
    is_ours,
    our_extra_configs,
)

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

# With `--kv-offloading-size`, vLLM overwrites the launch's `kv_connector` with one of these.
_REPLACEMENTS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector")
_REPLACED = (
    "--kv-offloading-size makes vLLM build its own connector in place of UCMConnector, so nothing "
    "would be stored: drop that flag, since our Cache stage keeps KV in host memory too, or list "
    "both connectors in a MultiConnector"
)


def can_bring_foreign_kv(transfer: KVTransferConfig | None) -> bool:
    """Whether another connector can load KV that a different process has computed.

    That connector's keys may not cover all that ours do, such as the weights.
    """
    return not all(map(_is_vllms_cpu_offloading, _others(transfer)))


def has_offloading(transfer: KVTransferConfig | None) -> bool:
    """Whether vLLM offloads its prefix cache to host memory.

    Offloaded blocks survive a reset of the prefix cache, unless the connector is reset too.
    """
    return any(map(_is_vllms_cpu_offloading, _others(transfer)))


def require_no_replacement(config: VllmConfig) -> None:
    """Refuses `--kv-offloading-size`. Call this before vLLM overwrites our connector's name."""
    is_replaced = config.cache_config.kv_offloading_size is not None
    if is_replaced and our_extra_configs(config.kv_transfer_config):
        raise ConfigError(_REPLACED)


def refuse_as_replacement(name: str) -> None:
    """Refuses `--kv-offloading-size` when vLLM asks our module for another connector's class.

    vLLM overwrites `kv_connector` but keeps `kv_connector_module_path`, so it looks for the
    replacement in our module. Call this from the module's `__getattr__`.
    """
    if name in _REPLACEMENTS:
        raise ConfigError(_REPLACED)


def _others(transfer: KVTransferConfig | None) -> list[Connector]:
    return [each for each in connectors_of(transfer) if not is_ours(each.name, each.module)]


def _is_vllms_cpu_offloading(connector: Connector) -> bool:
    """Whether the connector loads only what this same process offloaded, under vLLM's hashes."""
    name, module, extra = connector
    spec = extra.get("spec_name", "CPUOffloadingSpec")
    in_memory = name == "OffloadingConnector" and spec == "CPUOffloadingSpec"
    return module is None and (in_memory or name == "SimpleCPUOffloadConnector")
