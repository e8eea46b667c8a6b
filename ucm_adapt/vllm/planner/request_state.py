"""What the scheduler's half knows about one request."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ucm_adapt.keys import Chain, Medium
from ucm_adapt.params import NO_PARAMS, Params
from ucm_adapt.store import Task, Use
from ucm_adapt.vllm.messages import BlockRun, Load, LoraKey
from ucm_adapt.vllm.planner.coverage import Coverage
from ucm_adapt.vllm.planner.groups import Group
from ucm_adapt.vllm.planner.handoff import Promise, Wait
from ucm_adapt.vllm.planner.lookup import Search


class Adapter(NamedTuple):
    id: int
    name: str  # by which the engine's own prefix cache knows it
    source: Any  # what a worker needs in order to read it


class Inputs(NamedTuple):
    """Everything that shapes a request's KV."""

    tokens: Sequence[int]  # the engine's own list, which grows
    salt: str | None = None
    media: Sequence[Medium] = ()
    adapter: Adapter | None = None
    exact: int = sys.maxsize  # the leading tokens whose KV may be saved

    def saved_up_to(self, tokens: int) -> Inputs:
        return self._replace(exact=min(self.exact, tokens))


class Checkpoint(NamedTuple):
    """A block outside the request's table, in which a step leaves a state that it runs past."""

    group: int
    block_id: int
    offset: int  # the step's tokens that come before that state


class Hold(NamedTuple):
    """Pinned blocks, to be saved once they are computed."""

    group: Group
    positions: Sequence[int]
    block_ids: list[int]


class HeadCheck(NamedTuple):
    """A lookup in storage of blocks that were taken for stored because they are in memory."""

    group: Group
    key: tuple[int, bytes]  # the group's index, and the hash of the head's last block
    sample: list[int]  # the positions that were asked about
    task: Task


@dataclass(eq=False)
class Tracked:
    id: str
    inputs: Inputs
    chain: Chain
    may_load: bool
    saved: list[int]  # for each group, the leading blocks that are stored, or on their way
    adapter: LoraKey | None = None

    search: Search | None = None
    searching: bool = False  # until its answer has been taken
    rechecked: list[tuple[int, bytes]] | None = None  # the miss that was looked up a second time

    used_at_ns: int = 0  # when it last got blocks; all its transfers count as that one use
    local_tokens: int = 0  # the engine's own hit
    load: Load | None = None  # its own, until it runs
    last_load: Load | None = None  # a layerwise one is reported after that
    leader: Tracked | None = None  # the request that is loading its prefix
    load_failed: bool = False
    preemptions: int = 0

    # While it runs, in tokens.
    given: int | None = None  # what it started with, and did not compute
    prefill: int = 0  # what it had to get through before it could generate
    next_save: int = 0  # when generated tokens are next due
    holds: list[Hold] = field(default_factory=list)

    params: Params = NO_PARAMS
    may_save: bool = True
    promise: Promise | None = None  # if another server will decode it
    wait: Wait | None = None  # for the blocks of the server that prefilled it
    coverage: Coverage | None = None  # on a model with a window or a state
    saved_from: int = sys.maxsize  # the first token of the blocks that it has saved itself
    # For each group, the leading tokens that were found in memory, until storage is asked for them.
    unchecked_heads: dict[Group, int] = field(default_factory=dict)
    head_checks: list[HeadCheck] = field(default_factory=list)  # that storage has yet to answer
    lost_from: dict[int, int] = field(default_factory=dict)  # by group, where a save fell short

    @property
    def running(self) -> bool:
        return self.given is not None

    def note_stored(self, group: Group, positions: Sequence[int]) -> None:
        """These blocks are stored, or on their way."""
        for record in (self.coverage, self.promise):
            if record is not None:
                record.note(group, positions)

    def save_again(self, group: int, block: int) -> None:
        """The group's blocks from this one on cannot be counted on to be stored."""
        self.saved[group] = min(self.saved[group], block)

    def run(self, group: Group, blocks: range, block_ids: list[int], time_ns: int) -> BlockRun:
        hashes = self.chain.of(group.block_tokens, blocks.start, blocks.stop)
        return BlockRun(group.index, hashes, block_ids, Use(time_ns, blocks.start))
