"""Which weights computed each image's embeddings in vLLM's encoder cache.

vLLM knows an entry by the image's hash and at most an adapter's name and path, and keeps it
through a change of either's weights and through a reset of the prefix cache.
"""

from __future__ import annotations

from collections import OrderedDict

from ucm_adapt.vllm.planner.lora_keys import Edition, LoraKeys
from ucm_adapt.vllm.planner.request_state import Adapter

_REMEMBERED_IMAGES = 65_536


class EncoderCache:
    """An entry that we have no record of is stale. `adapter` is None unless it tunes encoders."""

    def __init__(self, adapters: LoraKeys) -> None:
        self._adapters = adapters
        self._editions: OrderedDict[str, Edition | None] = OrderedDict()  # by identifier

    def add(self, identifier: str, adapter: Adapter | None) -> None:
        """The engine is about to encode this image."""
        self._editions[identifier] = None if adapter is None else self._adapters.edition(adapter)
        self._editions.move_to_end(identifier)
        if len(self._editions) > _REMEMBERED_IMAGES:
            self._editions.popitem(last=False)

    def forget(self, identifier: str) -> None:
        self._editions.pop(identifier, None)

    def forget_all(self) -> None:
        self._editions.clear()

    def is_current(self, identifier: str, adapter: Adapter | None) -> bool:
        """Whether the entry is what the engine would compute now."""
        if identifier not in self._editions:
            return False
        self._editions.move_to_end(identifier)
        edition = self._editions[identifier]
        if adapter is None or edition is None:
            return adapter is None and edition is None
        return self._adapters.still_has(adapter, edition)
