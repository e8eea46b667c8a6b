"""The scheduler's view of the LoRA adapters' weights, from the workers' reports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ucm_adapt.vllm.messages import AdapterKey
from ucm_adapt.vllm.request import Adapter


class AdapterKeys:
    """It can be a step behind, so workers check the key of each transfer for themselves."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._digests: dict[int, dict[int, bytes]] = {}  # by id and rank
        self._to_hash: dict[int, Any] = {}
        self._by_name: dict[str, set[tuple[bytes, ...]]] = {}

    def ask(self, adapter: Adapter) -> None:
        """Have the workers say what they would use for the adapter."""
        self._to_hash[adapter.id] = adapter.source

    def take_asks(self) -> list[Any]:
        asks, self._to_hash = list(self._to_hash.values()), {}
        return asks

    def key(self, adapter: Adapter) -> AdapterKey | None:
        """None until every rank has answered."""
        digests = self._digests.get(adapter.id, {})
        if len(digests) < self._ranks:
            return None
        key = AdapterKey(adapter.id, tuple(digests[rank] for rank in range(self._ranks)))
        self._by_name.setdefault(adapter.name, set()).add(key.digests)
        return key

    def update(self, answers: Iterable[tuple[int, int, bytes]]) -> set[int]:
        """Returns the adapters that could not be read."""
        unreadable = set()
        for rank, adapter_id, digest in answers:
            self._digests.setdefault(adapter_id, {})[rank] = digest
            if not digest:
                del self._digests[adapter_id][rank]
                unreadable.add(adapter_id)
        return unreadable

    def is_ambiguous(self, adapter: Adapter) -> bool:
        """Whether the engine's prefix cache may have KV of other weights under this name."""
        return len(self._by_name.get(adapter.name, ())) > 1

    def forget_names(self) -> None:
        self._by_name.clear()
