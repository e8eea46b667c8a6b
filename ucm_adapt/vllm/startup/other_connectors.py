"""The other connectors of a launch: those beside ours, and those that would take its place."""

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

# What `--kv-offloading-size` writes over the launch's own connector, whichever that is.
_REPLACEMENTS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector")
_REPLACED = (
    "--kv-offloading-size makes vLLM build its own connector in place of UCMConnector, so nothing "
    "would be stored: drop that flag, since our Cache stage keeps KV in host memory too, or list "
    "both connectors in a MultiConnector"
)


def can_bring_foreign_kv(transfer: KVTransferConfig | None) -> bool:
    """Whether a connector can bring KV that another process computed, under keys not ours."""
    return not all(map(_is_vllms_cpu_offloading, _others(transfer)))


def has_offloading(transfer: KVTransferConfig | None) -> bool:
    """Whether a connector extends vLLM's prefix cache, and keeps its part through a reset."""
    return any(map(_is_vllms_cpu_offloading, _others(transfer)))


def require_no_replacement(config: VllmConfig) -> None:
    """Call this before vLLM applies the flag, after which there is no trace of us."""
    is_replaced = config.cache_config.kv_offloading_size is not None
    if is_replaced and our_extra_configs(config.kv_transfer_config):
        raise ConfigError(_REPLACED)


def refuse_as_replacement(name: str) -> None:
    """For a name that our module lacks. vLLM replaces a connector's name, but not its module."""
    if name in _REPLACEMENTS:
        raise ConfigError(_REPLACED)


def _others(transfer: KVTransferConfig | None) -> list[Connector]:
    return [each for each in connectors_of(transfer) if not is_ours(each.name, each.module)]


def _is_vllms_cpu_offloading(connector: Connector) -> bool:
    """Whether it brings back only what this very process gave it, under vLLM's own hashes."""
    name, module, extra = connector
    spec = extra.get("spec_name", "CPUOffloadingSpec")
    in_memory = name == "OffloadingConnector" and spec == "CPUOffloadingSpec"
    return module is None and (in_memory or name == "SimpleCPUOffloadConnector")
