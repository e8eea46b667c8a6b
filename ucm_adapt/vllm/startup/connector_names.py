"""Recognises our connector in `--kv-transfer-config`, under each name that it can be given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ucm_adapt.compat.activation import is_active

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

UPSTREAM_MODULE = "ucm.integration.vllm.ucm_connector"

# vllm-ascend registers a wrapper around upstream's connector, as UCMConnector and UCMConnectorV1.
_ASCEND_PACKAGE = "vllm_ascend.distributed.kv_transfer.kv_pool.ucm_connector"
# Each pair is a `kv_connector` and a `kv_connector_module_path`. vLLM resolves these by itself.
_DIRECT_NAMES = {("UCMConnector", "ucm_adapt.vllm"), ("UCMConnector", "ucm_adapt.vllm.connector")}
# These pairs lead to our connector only while patches/connector.py is applied.
_PATCHED_NAMES = {
    ("UCMConnector", None),
    ("UCMConnector", UPSTREAM_MODULE),
    ("UCMConnectorV1", None),
    ("UCMConnectorV1", _ASCEND_PACKAGE),
    ("UCMConnectorV1", f"{_ASCEND_PACKAGE}.connector"),
}


def is_ours(name: str | None, module: str | None) -> bool:
    """Whether vLLM would build our connector for this name and module path."""
    if (name, module) in _DIRECT_NAMES:
        return True
    return (name, module) in _PATCHED_NAMES and is_active("vllm")


class Connector(NamedTuple):
    """One connector as a launch configures it, whether ours or another."""

    name: str | None
    module: str | None
    extra_config: dict[str, Any]


def connectors_of(transfer: KVTransferConfig | None) -> list[Connector]:
    """Lists a launch's connectors. A `MultiConnector` is replaced by its children."""
    if transfer is None or not transfer.is_kv_transfer_instance:
        return []
    top = {
        "kv_connector": transfer.kv_connector,
        "kv_connector_module_path": transfer.kv_connector_module_path,
        "kv_connector_extra_config": transfer.kv_connector_extra_config,
    }
    return list(_flatten(top))


def our_extra_configs(transfer: KVTransferConfig | None) -> list[dict[str, Any]]:
    """Returns the `kv_connector_extra_config` of each of our connectors in a launch."""
    return [extra for name, module, extra in connectors_of(transfer) if is_ours(name, module)]


def _flatten(connector: Mapping[str, Any]) -> Iterator[Connector]:
    name, extra = connector.get("kv_connector"), connector.get("kv_connector_extra_config", {})
    if name == "MultiConnector":
        for child in extra.get("connectors", ()):
            yield from _flatten(child)
    else:
        yield Connector(name, connector.get("kv_connector_module_path"), extra)
