"""KVStarMultiStep, the method that summarises a block by its keys' strongest channels."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse.esa import mean_logits
from ucm_adapt.sparse.method import Method


class KVStarMultiStep(Method):
    """Averages a block's keys over groups of tokens, and keeps the channels that vary the most.

    With the defaults, a block of 16 keys with 64 channels becomes its mean key and 8 groups of 16
    channels. The mean key stands in for the channels that are pruned.

    A channel's strength is measured from the mean key, not from zero. A key's largest channels
    hardly change from token to token, so they would not tell the tokens apart.
    """

    def __init__(
        self, blk_repre_dim_prune_ratio: float = 0.25, blk_repre_inner_token_merge: int = 2
    ) -> None:
        self._kept_fraction = blk_repre_dim_prune_ratio
        self._merged = blk_repre_inner_token_merge

    def summarise(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, _, tokens, width = keys.shape
        if tokens % self._merged:
            raise ConfigError(
                f"blk_repre_inner_token_merge is {self._merged}, "
                f"which does not divide the {tokens} tokens of a block"
            )
        means = keys.mean(dim=2, keepdim=True)
        groups = keys.unflatten(2, (-1, self._merged)).mean(dim=3) - means
        strength = groups.abs().sum(dim=2)
        channels = strength.topk(math.ceil(width * self._kept_fraction), sorted=False).indices
        details = groups.gather(3, channels[:, :, None].expand(-1, -1, groups.shape[2], -1))
        return means.squeeze(2), channels.to(torch.int16), details

    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        means, channels, details = summary
        requests, _, heads, _ = channels.shape
        # Each block has kept other channels, so the query is pruned once for each block, to
        # [requests, blocks, heads, kept channels, group].
        first = torch.arange(requests * heads, device=query.device).view(requests, 1, heads, 1)
        by_channel = query.transpose(2, 3).flatten(0, 2)
        pruned = torch.embedding(by_channel, first * query.shape[3] + channels)
        best = torch.matmul(details, pruned).amax(dim=3)
        return mean_logits(query, means) + best.permute(0, 2, 3, 1)
