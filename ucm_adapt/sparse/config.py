"""The settings of sparse attention, and the methods that they can name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import EntryPoint, entry_points

ENTRY_POINT_GROUP = "ucm_adapt.sparse_methods"
BUILT_IN = {
    "ESA": "ucm_adapt.sparse.esa:ESA",
    "GSA": "ucm_adapt.sparse.gsa:GSAOnDevice",
    "GSAOnDevice": "ucm_adapt.sparse.gsa:GSAOnDevice",
    "KVStarMultiStep": "ucm_adapt.sparse.kvstar:KVStarMultiStep",
}


@dataclass(frozen=True)
class Budget:
    """How many blocks a step attends to, and how often they are chosen. A field is its key."""

    sparse_ratio: float = 0.3
    init_window_sz: int = 1
    local_window_sz: int = 2  # the block that is being filled is one of them
    min_blocks: int = 4
    retrieval_stride: int = 5

    def kept(self, blocks: int) -> int:
        """Of a request's blocks, with the windows."""
        share = math.ceil(round(blocks * self.sparse_ratio, 6))
        return min(blocks, max(share, self.init_window_sz + self.local_window_sz))


def default_budget(method: str) -> Budget:
    """Upstream's GSA leaves a request dense up to 2,048 tokens: here, in blocks of 16."""
    return Budget(min_blocks=128) if method in ("GSA", "GSAOnDevice") else Budget()


@dataclass(frozen=True)
class SparseConfig:
    method: str
    budget: Budget = Budget()
    options: Mapping[str, object] = field(default_factory=dict)  # for the method's constructor

    def as_mapping(self) -> dict[str, dict[str, object]]:
        return {self.method: {**asdict(self.budget), **self.options}}


def methods() -> dict[str, EntryPoint]:
    """Ours and other packages', by name. None is imported."""
    others = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    ours = {name: EntryPoint(name, path, ENTRY_POINT_GROUP) for name, path in BUILT_IN.items()}
    return others | ours
