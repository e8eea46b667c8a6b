"""What the planner has to know about how the engine was started."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from ucm_adapt.vllm.planner.groups import GroupKind, Groups

# A recurrent group has a block to resume from, a block to work in, and a block for a checkpoint.
_BLOCKS_OF_A_STATE = 3


@dataclass(frozen=True)
class PlannerOptions:
    """The launch's flags and our settings, in the planner's terms."""

    ranks: int = 1  # the workers that each get every plan
    has_prefix_cache: bool = True  # vLLM's own, through which requests share loaded blocks
    may_save: bool = True
    may_prefetch: bool = False
    layerwise: bool = False
    draft_tokens: int = 0  # the tokens that speculative decoding drafts in each step
    lookahead: int = 0  # how many later tokens a token's KV depends on, as a draft model's does
    has_memory_tier: bool = True
    # Whether this server tells a decode server which block to wait for. See handoff.py.
    names_last_block: bool = False
    only_prefills: bool = False  # then another server decodes every request
    handoff_timeout: float = 0  # the seconds that a request may wait for a block that was named
    keeps_states_inside_blocks: bool = False  # as vLLM does with --prefix-match-unit
    # Whether the planner's own namespace is in format 2, as it is in every server. Format 1 needs
    # groups whose `chunk_blocks` is 1.
    uses_chunks: bool = False
    always_loads: bool = False  # even a hit that would be computed sooner
    only_decodes: bool = False  # then another server prefills every request
    parallel_transfers: int = 16  # how many chunks a worker reads at once, and how many it writes
    transfer_timeout: float = 30  # in seconds
    scheduled_tokens: int = sys.maxsize  # the most that vLLM's steps in flight can have together

    def in_flight_tokens(self, groups: Groups) -> int:
        """The most tokens that a worker reads from storage at once, or writes."""
        return self.parallel_transfers * groups.chunk_tokens

    def blocks_for(self, groups: Groups, tokens: int) -> int:
        """The most blocks that a request of so many tokens can need, over all groups."""
        blocks = 0
        for group in groups.all:
            if group.kind is GroupKind.RECURRENT:
                blocks += _BLOCKS_OF_A_STATE + self.draft_tokens
            elif group.kind is GroupKind.RING:
                blocks += 1
            else:
                # A window can start anywhere in its first block.
                most = group.window_tokens + group.block_tokens + self.scheduled_tokens
                blocks += -(-(min(tokens, most) + self.draft_tokens) // group.block_tokens)
        return blocks
