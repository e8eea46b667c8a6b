"""The ways in which a launch can name our connector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ucm_adapt.compat.activation import is_active

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

UPSTREAM_MODULE = "ucm.integration.vllm.ucm_connector"

# vllm-ascend registers a wrapper around upstream's connector, under both names.
_ASCEND_PACKAGE = "vllm_ascend.distributed.kv_transfer.kv_pool.ucm_connector"
_OWN = {("UCMConnector", "ucm_adapt.vllm"), ("UCMConnector", "ucm_adapt.vllm.connector")}
# These lead to us only through patches/connector.py.
_BORROWED = {
    ("UCMConnector", None),
    ("UCMConnector", UPSTREAM_MODULE),
    ("UCMConnectorV1", None),
    ("UCMConnectorV1", _ASCEND_PACKAGE),
    ("UCMConnectorV1", f"{_ASCEND_PACKAGE}.connector"),
}


def is_ours(name: str | None, module: str | None) -> bool:
    return (name, module) in _OWN or ((name, module) in _BORROWED and is_active("vllm"))


class Connector(NamedTuple):
    name: str | None
    module: str | None
    extra_config: dict[str, Any]


def connectors_of(transfer: KVTransferConfig | None) -> list[Connector]:
    """Each connector of a launch, with a MultiConnector's children in its place."""
    if transfer is None or not transfer.is_kv_transfer_instance:
        return []
    top = {
        "kv_connector": transfer.kv_connector,
        "kv_connector_module_path": transfer.kv_connector_module_path,
        "kv_connector_extra_config": transfer.kv_connector_extra_config,
    }
    return list(_search(top))


def our_extra_configs(transfer: KVTransferConfig | None) -> list[dict[str, Any]]:
    """The settings of each of our connectors in a launch."""
    return [extra for name, module, extra in connectors_of(transfer) if is_ours(name, module)]


def _search(connector: Mapping[str, Any]) -> Iterator[Connector]:
    name, extra = connector.get("kv_connector"), connector.get("kv_connector_extra_config", {})
    if name == "MultiConnector":
        for child in extra.get("connectors", ()):
            yield from _search(child)
    else:
        yield Connector(name, connector.get("kv_connector_module_path"), extra)
