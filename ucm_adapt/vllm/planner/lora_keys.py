"""Knows which weights each LoRA adapter's id stands for, from the workers' reports.

vLLM knows an adapter by a name and an id, and both can come to mean other weights. Our block hashes
cover a digest of the weights instead, which each worker takes of what it has really read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ucm_adapt.keys import digest
from ucm_adapt.vllm.messages import LoraKey
from ucm_adapt.vllm.planner.inputs import LoraAdapter

# A rank reports format 1's digest of an adapter, followed by format 2's.
_FORMAT_1_BYTES = _CHECKPOINT_BYTES = 32


class LoraVersion(NamedTuple):
    """The weights that an adapter's id stood for at some time, even if their digest was unknown."""

    id: int
    revision: int  # it goes up whenever a rank reports other weights for the id


class LoraKeys:
    """Can be a step behind the workers, so they check each transfer's key again themselves."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._digests: dict[int, dict[int, bytes]] = {}  # by id, and then by rank
        self._to_hash: dict[int, Any] = {}  # vLLM's `LoRARequest`, by id
        self._revisions: Counter[int] = Counter()  # by id
        # What vLLM's prefix cache may have seen since it was last reset: the ids that each name has
        # had, and the (rank, digest) pairs that each id has had.
        self._ids_by_name: dict[str, set[int]] = {}
        self._digests_seen: dict[int, set[tuple[int, bytes]]] = {}

    def note_use(self, adapter: LoraAdapter) -> None:
        """Call this for every request, since one that bypasses us still fills the prefix cache."""
        self._ids_by_name.setdefault(adapter.name, set()).add(adapter.id)

    def request_digest(self, adapter: LoraAdapter) -> None:
        """Has the next plan ask the workers which weights they would use for the adapter."""
        self._to_hash[adapter.id] = adapter.source

    def take_digest_requests(self) -> list[Any]:
        requests, self._to_hash = list(self._to_hash.values()), {}
        return requests

    def key(self, adapter: LoraAdapter) -> LoraKey | None:
        """Returns None until every rank has reported a digest."""
        digests = self._digests.get(adapter.id, {})
        if len(digests) < self._ranks:
            return None
        reports = [digests[rank] for rank in range(self._ranks)]
        format_1 = tuple(report[:_FORMAT_1_BYTES] for report in reports)
        checkpoints = [report[-_CHECKPOINT_BYTES:] for report in reports]
        # With expert parallelism a rank reads only its own experts, and two hosts can have
        # different files at one path. The key then covers what each rank has read.
        is_unanimous = len(set(checkpoints)) == 1
        return LoraKey(
            adapter.id, format_1, checkpoints[0] if is_unanimous else digest(*checkpoints)
        )

    def update(self, answers: Iterable[tuple[int, int, bytes]]) -> set[int]:
        """Takes in `Report.adapters`, and returns the ids that some rank could not read."""
        unreadable = set()
        for rank, adapter_id, report in answers:
            digests = self._digests.setdefault(adapter_id, {})
            if digests.get(rank, report) != report:
                self._revisions[adapter_id] += 1
            if report:
                digests[rank] = report
                self._digests_seen.setdefault(adapter_id, set()).add((rank, report))
            else:
                digests.pop(rank, None)
                unreadable.add(adapter_id)
        return unreadable

    def version(self, adapter: LoraAdapter) -> LoraVersion:
        return LoraVersion(adapter.id, self._revisions[adapter.id])

    def has_weights_of(self, adapter: LoraAdapter, earlier: LoraVersion) -> bool:
        """Whether the adapter is known to have the same weights as an earlier version."""
        if earlier.revision != self._revisions[earlier.id]:
            return False
        if earlier.id == adapter.id:
            return True
        is_hashed = self.key(adapter) is not None
        return is_hashed and self._digests[adapter.id] == self._digests.get(earlier.id)

    def is_ambiguous(self, adapter: LoraAdapter) -> bool:
        """Whether vLLM's prefix cache may hold KV of other weights under the adapter's name."""
        ids = self._ids_by_name.get(adapter.name, ())
        seen = set().union(*(self._digests_seen.get(each, ()) for each in ids))
        return len(seen) > self._ranks  # one set of weights has one digest on each rank

    def on_prefix_cache_reset(self, waiting: Iterable[LoraAdapter]) -> None:
        """Forgets the past. `waiting` are the adapters of the requests that vLLM still has."""
        self._ids_by_name.clear()
        self._digests_seen = {each: set(ranks.items()) for each, ranks in self._digests.items()}
        for adapter in waiting:
            self.note_use(adapter)
