"""Hashes the LoRA adapters that a worker has really read, whatever their names or paths.

vLLM knows an adapter by a name and an id, which can mean other weights after a reload or on another
server. A block's key covers the digest from here instead.
"""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ucm_adapt.keys import digest
from ucm_adapt.log import logger
from ucm_adapt.model.fingerprint import digest_tensor

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.lora_weights import LoRALayerWeights
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

# For each of vLLM's LoRA managers, the digest of each adapter by its id.
_digests: WeakKeyDictionary[WorkerLoRAManager, dict[int, bytes]] = WeakKeyDictionary()


def record(manager: WorkerLoRAManager, adapter: LoRAModel) -> bytes:
    """Hashes an adapter that vLLM has just read. Call this before vLLM packs and scales it."""
    config = manager.lora_config
    applied = (config.target_modules, config.enable_tower_connector_lora, adapter.is_3d_lora_weight)
    fields = [repr(applied).encode()]
    layer: LoRALayerWeights
    for name, layer in sorted(adapter.loras.items()):
        fields.append(f"{name} {layer.scaling!r}".encode())
        fields += [digest_tensor(layer.lora_a), digest_tensor(layer.lora_b)]
    _digests.setdefault(manager, {})[adapter.id] = result = digest(*fields)
    return result


def current_digest(manager: WorkerLoRAManager, request: LoRARequest) -> bytes:
    """Returns the digest of the weights that `request` would run with, or b"" if unreadable."""
    if request.lora_int_id not in manager.list_adapters():
        try:
            # Our patch of this method calls `record`. Unlike `add_adapter`, the method only reads
            # the adapter, so no other adapter is evicted.
            manager._load_adapter(request)
        except Exception as error:  # noqa: BLE001 (vLLM will fail too, and tell the client)
            logger.warning("the adapter %s bypasses the cache: %s", request.lora_name, error)
            return b""
    return _digests.get(manager, {}).get(request.lora_int_id, b"")
