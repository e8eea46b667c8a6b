"""What the scheduler's half knows about one request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ucm_adapt.keys import Chain
from ucm_adapt.store import Task


@dataclass(eq=False)
class Tracked:
    """Positions count blocks, unless they say tokens."""

    id: str
    tokens: Sequence[int]  # the engine's own list, which grows
    chain: Chain
    may_load: bool

    lookup: Task | None = None  # until its answer has been taken
    lookup_start: int = 0
    found: int = 0  # the leading blocks that are stored
    rechecked: int | None = None  # the miss that has been looked up a second time
    saved: int = 0  # the leading blocks that are stored, or on their way

    used_at_ns: int = 0  # when it last got blocks; all its transfers count as that one use
    local_hit: int = 0
    loading: range | None = None  # its own load, until it runs
    leader: Tracked | None = None  # the request that is loading its prefix
    load_failed: bool = False

    # While it runs: its block table, and the tokens that it was given without computing them.
    block_ids: list[int] = field(default_factory=list)
    given_tokens: int | None = None
    prefill_blocks: int = 0

    @property
    def running(self) -> bool:
        return self.given_tokens is not None
