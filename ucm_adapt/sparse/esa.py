"""ESA, the method that summarises a block by its mean key."""

from __future__ import annotations

import torch
from torch import Tensor

from ucm_adapt.sparse.method import Method


class ESA(Method):
    """Scores a block by the logit of its mean key, which is the mean of its tokens' logits."""

    def summarise(self, keys: Tensor) -> tuple[Tensor]:
        return (keys.mean(dim=2),)

    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        return mean_logits(query, *summary)


def mean_logits(query: Tensor, means: Tensor) -> Tensor:
    """Multiplies each query by its request's mean keys: [requests, KV heads, group, blocks]."""
    return torch.matmul(query, means.permute(0, 2, 3, 1)).float()
