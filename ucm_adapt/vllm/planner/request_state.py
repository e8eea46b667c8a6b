"""What the planner knows about one request.

Each class here has one owner, and only the owner changes it. The others may read it.
"""

from __future__ import annotations

import enum
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm_adapt.keys import Chain
from ucm_adapt.params import Params
from ucm_adapt.vllm.messages import BlockRun, Load, LoraKey
from ucm_adapt.vllm.planner.chains import AnyChain, stored_run
from ucm_adapt.vllm.planner.chunk_ends import ChunkEnds
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.handoff import ConsumerState, ProducerState
from ucm_adapt.vllm.planner.inputs import Inputs
from ucm_adapt.vllm.planner.saved_windows import SavedWindows
from ucm_adapt.vllm.planner.search.format_1_lookup import Format1Lookup
from ucm_adapt.vllm.planner.search.prefix_lookup import PrefixLookup


class RequestStatus(enum.Enum):
    """How far a request has come. Only `Planner` changes it. vLLM has its own enum of this name.

    ```
    WAITING --> LOADING --> RUNNING --> FINISHED
       |                     ^   |
       +------- a miss ------+   +--> WAITING, when it is preempted
    ```
    """

    WAITING = enum.auto()  # it is in vLLM's queue, and its lookup runs or has answered
    LOADING = enum.auto()  # a load has been planned for it, and its first step has yet to come
    RUNNING = enum.auto()  # vLLM has scheduled it, and it can have blocks to save
    FINISHED = enum.auto()  # the planner no longer follows it; any status can lead here


@dataclass
class LookupState:
    """How much of the request is stored. Its owner is `Lookups`."""

    may_load: bool
    current: PrefixLookup | None = None  # the latest lookup, until the request runs
    is_pending: bool = False  # until the latest lookup's result has been taken in
    retried_miss: list[tuple[int, bytes]] | None = None  # a miss that was looked up a second time
    consumer: ConsumerState | None = None  # while it waits for a prefill server's blocks
    in_format_1: Format1Lookup | None = None  # beside `current`, if the store has that format too

    @property
    def best(self) -> PrefixLookup | None:
        """The lookup with the longest hit, which is the one to load from."""
        older = self.in_format_1.result if self.in_format_1 else None
        return older if older and self.current and older.hit > self.current.hit else self.current


@dataclass
class LoadState:
    """What the workers load for the request. Its owner is `Loads`."""

    latest: Load | None = None  # kept while it runs, since a layerwise load is reported only then
    end: int = 0  # the token at which the latest load was to end
    has_failed: bool = False  # then the request computes the rest, and never loads again
    ended_at: int | None = None  # the token from which it computes, if its load fell behind
    leader: RequestState | None = None  # another request, which is loading the same prefix


class PinnedBlocks(NamedTuple):
    """The blocks of one chunk, which are computed, and pinned for a save."""

    group: Group
    positions: range
    block_ids: list[int]


@dataclass
class PinnedAhead:
    """A windowed group's blocks that are pinned before their chunk is complete."""

    block_ids: dict[int, int] = field(default_factory=dict)  # by position
    next_position: int = 0  # of the first block that has yet to be pinned or passed over
    has_lacked_pins: bool = False


@dataclass
class SaveState:
    """What has been saved of the request, and what is pinned for that. Its owner is `Saves`."""

    may_save: bool
    # For each group, where the last chunk ends that is stored, being saved or given up, in blocks.
    next_block: list[int]
    windows: SavedWindows
    ends: ChunkEnds
    producer: ProducerState | None = None  # if another server will decode the request
    pinned: dict[Group, PinnedAhead] = field(default_factory=lambda: defaultdict(PinnedAhead))
    first_saved_token: int = sys.maxsize  # of the blocks that this very request has saved
    # For each group in which storage lost part of a save, the position of the first lost block.
    first_lost_block: dict[int, int] = field(default_factory=dict)
    has_dropped_blocks: bool = False  # because too many blocks were pinned already
    has_gap: bool = False  # slow storage has lost a part of its chain, so the rest is not written


@dataclass(eq=False)
class RequestState:
    """One request that uses the cache. Its owner is `Planner`."""

    id: str
    inputs: Inputs
    params: Params
    chain: AnyChain
    lora_key: LoraKey | None
    lookup: LookupState
    save: SaveState
    load: LoadState = field(default_factory=LoadState)
    format_1_chain: Chain | None = None  # if the store also has blocks in that format
    prompt_tokens: int = 0  # its length when it arrived

    status: RequestStatus = RequestStatus.WAITING
    preemptions: int = 0
    local_hit: int = 0  # the tokens that vLLM found in its own prefix cache
    # When it last got blocks. For eviction, all its loads and saves count as one use at that time.
    used_at_ns: int = 0
    # These two are set at its first step, and again at the first step after a preemption.
    cached_tokens: int = 0  # the tokens that it did not compute: the local hit and any load
    prefill_tokens: int = 0  # the tokens that it had to get through before it could generate

    def block_run(
        self, group: Group, positions: range, block_ids: list[int], time_ns: int
    ) -> BlockRun:
        """The request's blocks at these positions, as a message to the workers names them."""
        lookup = self.lookup.current
        # The chunk that holds a window's or a state's last block ends with that block.
        is_full = group.kind is GroupKind.FULL_ATTENTION
        stored = lookup.stored_blocks[group.index] if lookup and is_full else 0
        return stored_run(self.chain, group, positions, block_ids, time_ns, stored)
