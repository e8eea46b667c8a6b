"""The scheduler's view of the LoRA adapters' weights, from the workers' reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ucm_adapt.vllm.messages import LoraKey
from ucm_adapt.vllm.planner.request_state import Adapter


class Edition(NamedTuple):
    """The weights that an adapter's id stood for at some time, whether or not we knew them."""

    id: int
    revision: int  # how many times the weights behind that id had been replaced by then


class LoraKeys:
    """It can be a step behind, so workers check the key of each transfer for themselves."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._digests: dict[int, dict[int, bytes]] = {}  # by id and rank
        self._to_hash: dict[int, Any] = {}
        self._revisions: Counter[int] = Counter()  # by id
        # Since the engine's prefix cache was last reset:
        self._ids: dict[str, set[int]] = {}  # by name
        self._history: dict[int, set[tuple[int, bytes]]] = {}  # each rank's digests, by id

    def note_use(self, adapter: Adapter) -> None:
        """For every request, since one that bypasses us still fills the engine's prefix cache."""
        self._ids.setdefault(adapter.name, set()).add(adapter.id)

    def ask(self, adapter: Adapter) -> None:
        """Have the workers say what they would use for the adapter."""
        self._to_hash[adapter.id] = adapter.source

    def take_asks(self) -> list[Any]:
        asks, self._to_hash = list(self._to_hash.values()), {}
        return asks

    def key(self, adapter: Adapter) -> LoraKey | None:
        """None until every rank has answered."""
        digests = self._digests.get(adapter.id, {})
        if len(digests) < self._ranks:
            return None
        return LoraKey(adapter.id, tuple(digests[rank] for rank in range(self._ranks)))

    def update(self, answers: Iterable[tuple[int, int, bytes]]) -> set[int]:
        """Returns the adapters that could not be read."""
        unreadable = set()
        for rank, adapter_id, digest in answers:
            digests = self._digests.setdefault(adapter_id, {})
            self._revisions[adapter_id] += digests.get(rank, digest) != digest
            digests[rank] = digest
            if digest:
                self._history.setdefault(adapter_id, set()).add((rank, digest))
            else:
                del self._digests[adapter_id][rank]
                unreadable.add(adapter_id)
        return unreadable

    def edition(self, adapter: Adapter) -> Edition:
        return Edition(adapter.id, self._revisions[adapter.id])

    def still_has(self, adapter: Adapter, earlier: Edition) -> bool:
        """Whether the adapter's weights are known to be those of an earlier edition."""
        if earlier.revision != self._revisions[earlier.id]:
            return False
        if earlier.id == adapter.id:
            return True
        is_hashed = self.key(adapter) is not None
        return is_hashed and self._digests[adapter.id] == self._digests.get(earlier.id)

    def is_ambiguous(self, adapter: Adapter) -> bool:
        """Whether the engine's prefix cache may have KV of other weights under this name."""
        histories = (self._history.get(each, ()) for each in self._ids.get(adapter.name, ()))
        return len(set().union(*histories)) > self._ranks

    def engine_cache_was_reset(self, waiting: Iterable[Adapter]) -> None:
        self._ids.clear()
        self._history = {each: set(digests.items()) for each, digests in self._digests.items()}
        for adapter in waiting:
            self.note_use(adapter)
