"""What the scheduler's half of the connector and the workers' halves tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ucm_adapt.metrics import Snapshot
from ucm_adapt.store import Use


class BlockRun(NamedTuple):
    """Some of a request's blocks in one cache group. `use.depth` is the first one's position."""

    group: int
    hashes: list[bytes]
    block_ids: list[int]
    use: Use


class LoraKey(NamedTuple):
    """The LoRA weights that a request's hashes stand for, as each rank found them."""

    id: int
    digests: tuple[bytes, ...]


@dataclass
class Load:
    request_id: str
    runs: list[BlockRun]
    adapter: LoraKey | None = None
    layerwise: bool = False  # during the request's first forward pass, not before it
    all_or_nothing: bool = False


@dataclass
class Save:
    id: int
    run: BlockRun
    adapter: LoraKey | None = None


@dataclass
class Hint:
    """Blocks that have been used, or soon will be."""

    request_id: str
    run: BlockRun


@dataclass
class Plan:
    """One step's work, the same for every rank."""

    namespace: bytes
    loads: list[Load]
    saves: list[Save]
    cancelled_saves: list[int]
    touches: list[Hint]
    prefetches: list[Hint]
    adapters_to_hash: list[Any]  # the engine's own requests for them
    recheck_weights: bool
    clear_cache: bool


# For each group in which a load fell short, the position of its first block that is not there.
Shortfall = dict[int, int]


@dataclass
class Report:
    """What has happened since the last report. An entry stands once for each rank that says so."""

    loaded: list[tuple[str, Shortfall]] = field(default_factory=list)  # by request id
    copied: list[int] = field(default_factory=list)  # saves that no longer need their blocks
    saved: list[tuple[int, int]] = field(default_factory=list)  # save id, leading stored blocks
    # A rank, and the group and hash of each block that entered (True) or left its memory tier.
    cache_changes: list[tuple[int, list[tuple[int, bytes, bool]]]] = field(default_factory=list)
    # A rank, an adapter's id, and its digest, which is empty if it could not be read.
    adapters: list[tuple[int, int, bytes]] = field(default_factory=list)
    # A rank, and whether it can now load layer by layer.
    layerwise: list[tuple[int, bool]] = field(default_factory=list)
    outdated: list[bytes] = field(default_factory=list)  # namespaces whose weights are gone
    figures: list[Snapshot] = field(default_factory=list)
    # A request whose load has ended, and the blocks that a stalled copy of it may yet write to.
    stalled: list[tuple[str, list[int]]] = field(default_factory=list)
    stall_ended: list[list[int]] = field(default_factory=list)  # the same blocks, once it cannot

    def __add__(self, other: Report) -> Report:
        return Report(*(entries + vars(other)[name] for name, entries in vars(self).items()))

    def __bool__(self) -> bool:
        return any(vars(self).values())
