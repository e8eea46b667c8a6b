"""Records which weights computed each media item's embeddings in vLLM's encoder cache.

vLLM knows an entry by the item's hash, and at most by a LoRA adapter's name and path. It keeps the
entry when the model's or the adapter's weights change, and when the prefix cache is reset.
"""

from __future__ import annotations

from collections import OrderedDict

from ucm_adapt.vllm.planner.inputs import LoraAdapter
from ucm_adapt.vllm.planner.lora_keys import LoraKeys, LoraVersion

_REMEMBERED_ITEMS = 65_536


class EncoderCacheRecord:
    """An entry of which we have no record counts as stale.

    In each method, `adapter` is the request's LoRA adapter if that changes the encoder, or None.
    """

    def __init__(self, lora_keys: LoraKeys) -> None:
        self._lora_keys = lora_keys
        self._versions: OrderedDict[str, LoraVersion | None] = OrderedDict()  # by identifier

    def add(self, identifier: str, adapter: LoraAdapter | None) -> None:
        """vLLM is about to encode this item."""
        self._versions[identifier] = None if adapter is None else self._lora_keys.version(adapter)
        self._versions.move_to_end(identifier)
        if len(self._versions) > _REMEMBERED_ITEMS:
            self._versions.popitem(last=False)

    def forget(self, identifier: str) -> None:
        self._versions.pop(identifier, None)

    def forget_all(self) -> None:
        self._versions.clear()

    def is_current(self, identifier: str, adapter: LoraAdapter | None) -> bool:
        """Whether the entry is what vLLM would compute now."""
        if identifier not in self._versions:
            return False
        self._versions.move_to_end(identifier)
        version = self._versions[identifier]
        if adapter is None or version is None:
            return adapter is None and version is None
        return self._lora_keys.has_weights_of(adapter, version)
