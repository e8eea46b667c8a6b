"""Hashes the LoRA adapters that a worker has really read, whatever their names or paths.

vLLM knows an adapter by a name and an id, which can mean other weights after a reload or on another
server. A chunk's key covers a digest from here instead.

A rank reports two digests of 32 bytes, joined. The first is of the adapter as vLLM has loaded it,
and is frozen, because format 1's keys have it. The second is of the checkpoint, for format 2.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ucm_adapt.keys import digest
from ucm_adapt.log import logger
from ucm_adapt.model.adapters import adapter_digest, tensors_digest
from ucm_adapt.model.fingerprint import digest_tensor

if TYPE_CHECKING:
    import torch
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.lora_weights import LoRALayerWeights
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

# The digest of the checkpoint's tensors from which each adapter was built.
_checkpoints: WeakKeyDictionary[LoRAModel, bytes] = WeakKeyDictionary()
# For each of vLLM's LoRA managers, the digests of each adapter by its id.
_digests: WeakKeyDictionary[WorkerLoRAManager, dict[int, bytes]] = WeakKeyDictionary()


def record_checkpoint(adapter: LoRAModel, tensors: Mapping[str, torch.Tensor]) -> None:
    """Hashes the tensors from which vLLM has just built an adapter."""
    _checkpoints[adapter] = tensors_digest(tensors)


def record(manager: WorkerLoRAManager, adapter: LoRAModel) -> bytes:
    """Hashes an adapter that vLLM has just read. Call this before vLLM packs and scales it.

    Returns b"" if the adapter's checkpoint was not seen, so that its requests bypass the cache.
    """
    if adapter in _checkpoints:
        result = _format_1_digest(manager, adapter) + _checkpoint_digest(manager, adapter)
    else:
        logger.warning(
            "the adapter %d bypasses the cache: we did not see it being read", adapter.id
        )
        result = b""
    _digests.setdefault(manager, {})[adapter.id] = result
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


def _checkpoint_digest(manager: WorkerLoRAManager, adapter: LoRAModel) -> bytes:
    config = manager.lora_config
    settings: dict[str, object] = {}
    if config.target_modules is not None:
        settings["target_modules"] = sorted(config.target_modules)
    if config.enable_tower_connector_lora:
        settings["enable_tower_connector_lora"] = True
    if adapter.is_3d_lora_weight:
        settings["is_3d_lora_weight"] = True
    layers: dict[str, LoRALayerWeights] = adapter.loras
    scaling = {name: layer.scaling for name, layer in layers.items()}
    return adapter_digest(_checkpoints[adapter], scaling, config.lora_dtype, settings)


def _format_1_digest(manager: WorkerLoRAManager, adapter: LoRAModel) -> bytes:
    config = manager.lora_config
    applied = (config.target_modules, config.enable_tower_connector_lora, adapter.is_3d_lora_weight)
    fields = [repr(applied).encode()]
    layer: LoRALayerWeights
    for name, layer in sorted(adapter.loras.items()):
        fields.append(f"{name} {layer.scaling!r}".encode())
        fields += [digest_tensor(layer.lora_a), digest_tensor(layer.lora_b)]
    return digest(*fields)
