"""What the planner has to know of how the engine was started."""

from __future__ import annotations

from dataclasses import dataclass

from ucm_adapt.vllm.planner.groups import Groups


@dataclass(frozen=True)
class Launch:
    ranks: int = 1
    engine_shares_blocks: bool = True
    may_save: bool = True
    may_prefetch: bool = False
    layerwise: bool = False
    draft_tokens: int = 0  # in each step of speculative decoding
    lookahead: int = 0  # the later tokens on which a token's KV depends
    has_memory_tier: bool = True
    names_last_block: bool = False  # for a request that another server will decode
    only_prefills: bool = False  # so every request is one of those
    handoff_timeout: float = 0  # the seconds that a request may wait for a block that was named
    keeps_states_inside_blocks: bool = False  # with --prefix-match-unit

    def blocks_for(self, groups: Groups, tokens: int) -> int:
        """At most. A state has a block to go on from, one to work in and one for a checkpoint."""
        return sum(
            3 + self.draft_tokens
            if group in groups.states
            else -(-(tokens + self.draft_tokens) // group.block_tokens)
            for group in groups
        )
