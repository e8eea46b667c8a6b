"""What the scheduler's half of the connector and the workers' halves tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field

from ucm_adapt.store import Use


@dataclass
class Load:
    request_id: str
    hashes: list[bytes]
    block_ids: list[int]
    use: Use


@dataclass
class Save:
    id: int
    hashes: list[bytes]
    block_ids: list[int]
    use: Use


@dataclass
class Hint:
    """Blocks that have been used, or soon will be."""

    request_id: str
    hashes: list[bytes]
    use: Use


@dataclass
class Plan:
    """One step's work, the same for every rank."""

    namespace: bytes
    loads: list[Load]
    saves: list[Save]
    cancelled_saves: list[int]
    touches: list[Hint]
    prefetches: list[Hint]
    recheck_weights: bool
    clear_cache: bool


@dataclass
class Report:
    """What has happened since the last report. An entry stands once for each rank that says so."""

    loaded: list[tuple[str, int]] = field(default_factory=list)  # request id, leading good blocks
    copied: list[int] = field(default_factory=list)  # saves that no longer need their blocks
    saved: list[tuple[int, int]] = field(default_factory=list)  # save id, leading stored blocks
    # A shard, and the hashes that entered (True) and left its memory tier.
    cache_changes: list[tuple[int, list[tuple[int, bytes, bool]]]] = field(default_factory=list)
    weights_replaced: bool = False

    def __add__(self, other: Report) -> Report:
        return Report(
            self.loaded + other.loaded,
            self.copied + other.copied,
            self.saved + other.saved,
            self.cache_changes + other.cache_changes,
            self.weights_replaced or other.weights_replaced,
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())
