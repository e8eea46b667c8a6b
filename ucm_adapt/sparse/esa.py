"""ESA: a block is its mean key."""

from __future__ import annotations

import torch
from torch import Tensor

from ucm_adapt.sparse.method import Method


class ESA(Method):
    def summarise(self, keys: Tensor) -> tuple[Tensor]:
        return (keys.mean(dim=2),)

    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        return mean_logits(query, *summary)


def mean_logits(query: Tensor, means: Tensor) -> Tensor:
    return torch.matmul(query, means.permute(0, 2, 3, 1)).float()
