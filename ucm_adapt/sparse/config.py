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
    """How many blocks a decode step attends to, and how often they are chosen.

    Each field has the name of its key in `ucm_sparse_config`.
    """

    sparse_ratio: float = 0.3  # The fraction of a request's blocks that a step attends to.
    init_window_sz: int = 1  # This many of the first blocks are always kept.
    local_window_sz: int = 2  # So are this many of the latest, counting the one being filled.
    min_blocks: int = 4  # A request with fewer blocks attends to all of them.
    retrieval_stride: int = 5  # A choice of blocks lasts for at most this many steps.

    def kept(self, blocks: int) -> int:
        """How many of a request's blocks a step attends to, the two windows included.

        With the defaults, that is 30 of 100 blocks, and 3 of 5.
        """
        # Rounded first, since 100 * 0.07 is a little above 7 in floating point.
        by_ratio = math.ceil(round(blocks * self.sparse_ratio, 6))
        return min(blocks, max(by_ratio, self.init_window_sz + self.local_window_sz))


def default_budget(method: str) -> Budget:
    """Upstream's GSA leaves a request dense up to 2,048 tokens, which is 128 blocks of 16."""
    return Budget(min_blocks=128) if method in ("GSA", "GSAOnDevice") else Budget()


@dataclass(frozen=True)
class SparseConfig:
    """The value of `ucm_sparse_config`: a method's name and its settings."""

    method: str
    budget: Budget = Budget()
    options: Mapping[str, object] = field(default_factory=dict)  # For the method's constructor.

    def as_mapping(self) -> dict[str, dict[str, object]]:
        return {self.method: {**asdict(self.budget), **self.options}}


def methods() -> dict[str, EntryPoint]:
    """Lists the built-in methods and those of other packages by name, without importing any."""
    others = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    ours = {name: EntryPoint(name, path, ENTRY_POINT_GROUP) for name, path in BUILT_IN.items()}
    return others | ours
