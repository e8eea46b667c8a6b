"""Decides which shard a rank's pages belong to, and which of the ranks that hold it saves it.

| Ranks that differ only in their | Hold                                                          |
|---------------------------------|---------------------------------------------------------------|
| Pipeline stage                  | Other layers                                                  |
| Tensor-parallel rank            | Other KV heads, unless there are more ranks than heads        |
| Prefill context rank            | The same KV: they divide the queries, and gather all the keys |
| Decode context rank             | Other tokens of each page. These are tensor-parallel ranks.   |

Recurrent states are each rank's own. Data-parallel groups serve other requests with the same
shards, so they play no part here.
"""

from __future__ import annotations

from typing import NamedTuple


class Shard(NamedTuple):
    """A rank's part of a pool."""

    number: int
    is_writer: bool  # Of the ranks that hold the same shard, only one saves it.


class Place(NamedTuple):
    """A rank's place among the ranks that serve the same requests."""

    tensor_rank: int = 0
    tensor_ranks: int = 1
    context_rank: int = 0  # --attn-cp-size
    context_ranks: int = 1
    stage: int = 0

    @property
    def rank(self) -> int:
        """Counts through those ranks in SGLang's order. Rank 0 reports for all of them."""
        row = self.stage * self.context_ranks + self.context_rank
        return row * self.tensor_ranks + self.tensor_rank

    def shard_of_states(self) -> Shard:
        """A shard that is this rank's alone, as recurrent states need.

        It is also the safe choice for any other pool that two ranks are not known to hold alike.
        """
        return Shard(self.rank, is_writer=True)

    def shard_of_heads(self, replicas: int) -> Shard:
        """The shard of KV whose heads are each held by `replicas` neighbouring ranks."""
        return self._shard(*divmod(self.tensor_rank, replicas))

    def shard_of_latents(self, decode_context_ranks: int = 1) -> Shard:
        """The shard of KV that has no heads, and whose tokens are dealt out to that many ranks."""
        replica, number = divmod(self.tensor_rank, decode_context_ranks)
        return self._shard(number, replica)

    def _shard(self, number: int, replica: int) -> Shard:
        is_writer = replica == 0 and self.context_rank == 0
        return Shard(self.stage * self.tensor_ranks + number, is_writer)
