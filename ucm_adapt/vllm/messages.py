"""What the scheduler side and the worker sides tell each other.

In each step the scheduler sends one `Plan` to every worker, and each worker may answer with a
`Report`. Neither has any of vLLM's types, but for the LoRA requests that it passes on unread.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ucm_adapt.metrics import Snapshot
from ucm_adapt.store import Chunk, Use


class BlockRun(NamedTuple):
    """Some of a request's blocks in one cache group, in the order of their positions."""

    group: int
    hashes: list[bytes]  # the names of the chunks that hold them
    block_ids: list[int]  # where each block is in the KV cache; empty in a `Hint`
    use: Use  # for eviction; `use.depth` is the first block's position in the request
    spans: Sequence[range] = ()  # for each hash, the positions of our blocks in that chunk
    owner: bytes | None = None  # the chunks' owner tag; None in format 1, whose chunks are blocks

    @property
    def blocks(self) -> int:
        return len(self.hashes) if self.owner is None else sum(map(len, self.spans))

    @property
    def chunks(self) -> list[Chunk]:
        spans = zip(self.hashes, self.spans, strict=True)
        return [Chunk(name, span.start, len(span)) for name, span in spans]


class LoraKey(NamedTuple):
    """The LoRA weights that a request's hashes stand for."""

    id: int
    digests: tuple[bytes, ...]  # format 1's, for each rank; the rank's own report starts with it
    checkpoint: bytes = b""  # format 2's one digest


@dataclass
class Load:
    """Asks the workers to fill a request's blocks. It has a run for each group with any to load."""

    request_id: str
    runs: list[BlockRun]
    adapter: LoraKey | None = None
    layerwise: bool = False  # it runs during the request's first forward pass, not before it
    all_or_nothing: bool = False  # the blocks before a failed one are of no use, as on a hybrid


@dataclass
class Save:
    """Asks the workers to store some blocks, which stay pinned until all report them as copied."""

    id: int
    run: BlockRun
    adapter: LoraKey | None = None
    is_for_memory: bool = False  # only the memory tier gets the blocks, since storage is behind


@dataclass
class Hint:
    """Names stored blocks that have just been used, or soon will be. No answer is expected."""

    request_id: str
    run: BlockRun


class Read(NamedTuple):
    """The part of a request's load or prefetch that has to come from storage."""

    id: int  # it grows with each read
    request_id: str
    blocks: dict[int, int]  # how many, for each group
    is_prefetch: bool


class Progress(NamedTuple):
    """How far a `Read` has come on one rank."""

    pending: float  # the share of it that is still to come, which is 0 once it has ended
    arrived_bytes: int  # 0 unless it started on an idle link, since it may share earlier reads
    seconds: float  # since it started, or until it ended


class LinkReading(NamedTuple):
    """What one rank has read from storage since its last reading."""

    rank: int
    block_bytes: dict[int, int]  # for each group of which it has a shard
    in_flight_bytes: int  # the most that it asks storage for at once
    seconds: float  # in which reads were waiting for storage
    full_seconds: float  # the same, less the share of `in_flight_bytes` that was not in use
    bytes: int  # that arrived in those seconds
    latest_read: int  # the id of the last read that the rank has started
    reads: dict[int, Progress]  # by id; a read is left out once it has been reported as ended


@dataclass
class Plan:
    """One step's work, which is the same for every rank."""

    namespace: bytes
    loads: list[Load]
    saves: list[Save]
    cancelled_saves: list[int]  # by id
    touches: list[Hint]  # blocks to mark as recently used
    prefetches: list[Hint]  # blocks to read into the memory tier
    adapters_to_hash: list[Any]  # vLLM's `LoRARequest` for each LoRA adapter whose digest we need
    recheck_weights: bool  # whether to fingerprint the weights again
    clear_cache: bool  # whether to empty the memory tier
    format_1_namespace: bytes | None = None  # that of the runs in format 1, if it is another
    reads: Sequence[Read] = ()  # what the loads and prefetches need from storage
    ended_loads: Sequence[str] = ()  # the requests whose loads are to stop, and keep what came
    cancelled_prefetches: Sequence[str] = ()  # by request id


Shortfall = dict[int, int]
"""For each group in which a load failed, the position of the first block that it did not bring."""


@dataclass
class Report:
    """What has happened on the workers since their last report.

    The reports of all ranks are added up, so an entry appears once for each rank that makes it.
    """

    # The request id of each load that has ended. Its shortfall is empty if it succeeded.
    loaded: list[tuple[str, Shortfall]] = field(default_factory=list)
    # The id of each save that no longer reads the KV cache, so that its blocks can be unpinned.
    copied: list[int] = field(default_factory=list)
    # The id of each save that has ended, and how many of its leading blocks were stored.
    saved: list[tuple[int, int]] = field(default_factory=list)
    # A rank, and the group and hash of each chunk that entered (True) or left its memory tier.
    cache_changes: list[tuple[int, list[tuple[int, bytes, bool]]]] = field(default_factory=list)
    # A rank, a LoRA adapter's id, and its digest, which is empty if the rank could not read it.
    adapters: list[tuple[int, int, bytes]] = field(default_factory=list)
    # A rank, and whether it can now load layer by layer.
    layerwise: list[tuple[int, bool]] = field(default_factory=list)
    # Each namespace that stands for weights which the worker no longer has.
    outdated: list[bytes] = field(default_factory=list)
    metrics: list[Snapshot] = field(default_factory=list)
    # A request whose load has ended, and the blocks that a stalled copy may still write to.
    stalled: list[tuple[str, list[int]]] = field(default_factory=list)
    # The same lists of blocks, once that copy has ended.
    stall_ended: list[list[int]] = field(default_factory=list)
    # What each of a plan's `ended_loads` did not bring. `loaded` has it as a load that succeeded.
    ended_early: list[tuple[str, Shortfall]] = field(default_factory=list)
    link: list[LinkReading] = field(default_factory=list)

    def __add__(self, other: Report) -> Report:
        return Report(*(entries + vars(other)[name] for name, entries in vars(self).items()))

    def __bool__(self) -> bool:
        return any(vars(self).values())
