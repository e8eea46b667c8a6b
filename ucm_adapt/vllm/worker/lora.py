"""Digests of the LoRA adapters that a worker really read, whatever their names or paths."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ucm_adapt.keys import digest
from ucm_adapt.log import logger
from ucm_adapt.model.fingerprint import whole

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.lora_weights import LoRALayerWeights
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

# By the adapter's id.
_digests: WeakKeyDictionary[WorkerLoRAManager, dict[int, bytes]] = WeakKeyDictionary()


def record(manager: WorkerLoRAManager, adapter: LoRAModel) -> bytes:
    """Call this before vLLM packs and scales the adapter's tensors."""
    config = manager.lora_config
    applied = (config.target_modules, config.enable_tower_connector_lora, adapter.is_3d_lora_weight)
    fields = [repr(applied).encode()]
    layer: LoRALayerWeights
    for name, layer in sorted(adapter.loras.items()):
        fields += [f"{name} {layer.scaling!r}".encode(), whole(layer.lora_a), whole(layer.lora_b)]
    _digests.setdefault(manager, {})[adapter.id] = result = digest(*fields)
    return result


def current_digest(manager: WorkerLoRAManager, request: LoRARequest) -> bytes:
    """Of the weights that the request would run with. Empty if they cannot be read."""
    if request.lora_int_id not in manager.list_adapters():
        try:
            manager._load_adapter(request)  # only reads it, and so evicts no other
        except Exception as error:  # noqa: BLE001 (vLLM meets it too, and tells the client)
            logger.warning("the adapter %s bypasses the cache: %s", request.lora_name, error)
            return b""
    return _digests.get(manager, {}).get(request.lora_int_id, b"")
