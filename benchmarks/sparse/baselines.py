"""Two baselines that choose as many blocks as a method does, without looking at the query.

Like every method, they keep the blocks of the initial and the local window.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ucm_adapt.sparse.method import Method


class LatestBlocks(Method):
    """Chooses the most recent blocks."""

    def summarise(self, keys: Tensor) -> tuple[Tensor]:
        return (keys.new_zeros(len(keys)),)

    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        requests, blocks = summary[0].shape
        return torch.linspace(0, 1, blocks, device=query.device).expand(requests, 1, 1, -1)


class RandomBlocks(LatestBlocks):
    """Chooses blocks at random."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        return torch.rand(summary[0].shape, generator=self._generator)[:, None, None]


BASELINES = {"Latest blocks": LatestBlocks, "Random blocks": RandomBlocks}
