"""Lets upstream's launch line find our connector, and tells it what vLLM's API does not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.errors import ConfigError
from ucm_adapt.store.config import read_mapping
from ucm_adapt.vllm import planner, transfers

if TYPE_CHECKING:
    from vllm.config.kv_transfer import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

UPSTREAM_MODULE = "ucm.integration.vllm.ucm_connector"


@patch("vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.get_connector_class")
def find_by_name(wrapped: Call[type], kv_transfer_config: KVTransferConfig) -> type:
    """Resolve `UCMConnector`; vLLM does not know the name, and upstream's module is not there.

    vLLM first asks while it parses its arguments, so a typo in the settings stops the start
    here, before any weights load.
    """
    name, path = kv_transfer_config.kv_connector, kv_transfer_config.kv_connector_module_path
    if name == "UCMConnector" and path in (None, UPSTREAM_MODULE, "ucm_adapt.vllm"):
        from ucm_adapt.vllm.connector import UCMConnector

        read_mapping(kv_transfer_config.kv_connector_extra_config)
        return UCMConnector
    if path and path.startswith("ucm.integration."):
        raise ConfigError(
            f"ucm-adapt has no {name} in {path}; it provides UCMConnector in {UPSTREAM_MODULE}"
        )
    return wrapped()


@patch(
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:"
    "MultiConnector.get_handshake_metadata"
)
def gather_child_handshakes(wrapped: Call[object], self: MultiConnector) -> object:
    """Send every child's handshake; vLLM sends only the first, so we or NIXL would go without."""
    from ucm_adapt.vllm.connector import UCMConnector
    from ucm_adapt.vllm.wire import ChildHandshakes

    if not any(isinstance(child, UCMConnector) for child in self._connectors):
        return wrapped()
    return ChildHandshakes([child.get_handshake_metadata() for child in self._connectors])


@patch(
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:"
    "MultiConnector.set_xfer_handshake_metadata_pp_aware"
)
def deliver_child_handshakes(
    wrapped: Call[None], self: MultiConnector, metadata: dict[tuple[int, int], object]
) -> None:
    """Give each child its own workers' handshakes; vLLM gives them all the same ones."""
    from ucm_adapt.vllm.wire import ChildHandshakes

    ranks = {rank: m for rank, m in metadata.items() if isinstance(m, ChildHandshakes)}
    if not ranks:
        return wrapped()
    for index, child in enumerate(self._connectors):
        own = {rank: m.children[index] for rank, m in ranks.items()}
        if None not in own.values():
            child.set_xfer_handshake_metadata_pp_aware(own)
    return None


@patch("vllm.v1.worker.gpu_worker:Worker.reload_weights")
def notice_weight_reload(wrapped: Call[None]) -> None:
    """Stop caching when the weights are replaced; vLLM does not tell the connector.

    The namespace names the weights found at start-up, so the old KV would hit under the new
    weights, and the new KV would be served to every server that still has the old ones.
    """
    transfers.retire_all()
    return wrapped()


@patch("vllm.v1.engine.core:EngineCore.collective_rpc")
def recheck_weights_after_rpc(wrapped: Call[object]) -> object:
    """Have the workers fingerprint their weights again after any call from outside the engine.

    Worker extensions, `apply_model` and `reset_weights` all change weights by this route.
    """
    planner.doubt_weights()
    return wrapped()
