"""How the ranks of one copy of a model divide its KV, and which of them hold the same bytes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RankGrid:
    """One pipeline stage's ranks: `prefill_context` consecutive runs of `tensor` ranks.

    Tensor parallelism divides the KV heads. Prefill context parallelism (PCP) adds ranks that share
    a prompt's computation, and each of them then keeps all its KV. Decode context parallelism (DCP)
    adds no ranks: it deals each block's tokens out to `decode_context` of those that there are.
    """

    tensor: int = 1
    prefill_context: int = 1
    decode_context: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.prefill_context

    def with_equal_kv(self, rank: int, replicas: int, *, splits_tokens: bool) -> list[int]:
        """Lists the ranks whose pages of a cache group equal those of `rank`, itself included.

        `replicas` consecutive tensor-parallel ranks compute the same heads, and `splits_tokens`
        says whether DCP divides the group. Under MLA with TP 8 and DCP 2, rank 3 gets 1, 3, 5, 7.
        """

        def portion(each: int) -> tuple[int, int]:
            return each % self.tensor // replicas, self._token_share(each) if splits_tokens else 0

        first = rank - rank % self.size
        return [each for each in range(first, first + self.size) if portion(each) == portion(rank)]

    def _token_share(self, rank: int) -> int:
        """The rank's place in its DCP group, which spans the PCP axis if it is as long as that."""
        if self.decode_context == self.prefill_context:
            return rank % self.size // self.tensor
        return rank % self.decode_context
