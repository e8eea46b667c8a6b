"""Runs a method through the hooks: keeps its summaries up, and narrows each layer's block table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse.config import Budget
from ucm_adapt.sparse.method import Method, Row
from ucm_adapt.sparse.step import Progress, Retrieval, Step


class Narrowed(NamedTuple):
    """For a paged kernel. Blocks keep their order, so the one that is being filled comes last."""

    block_table: Tensor
    lengths: Tensor
    longest: int


class Selector:
    """Summaries are kept by the cache's own block ids, so their memory is fixed from the start."""

    def __init__(self, method: Method, budget: Budget, keys: Sequence[Tensor]) -> None:
        """`keys` has each layer's key cache: [blocks, KV heads, tokens, channels]."""
        self._method, self._budget, self._keys = method, budget, keys
        self._block_tokens, self._device = keys[0].shape[2], keys[0].device
        self._summaries = [
            [part.new_zeros(len(layer), *part.shape[1:]) for part in _sample(method, layer)]
            for layer in keys
        ]
        self._requests: dict[str, Progress] = {}
        self._step: Step | None = None

    def begin_request(self, request: str) -> None:
        self._requests[request] = Progress()
        self._method.begin_request(request)

    def finish_request(self, request: str) -> None:
        del self._requests[request]
        self._method.finish_request(request)

    def begin_step(self, rows: Sequence[Row]) -> None:
        self._method.begin_step(rows)
        shortest = (max(self._budget.min_blocks, 2) - 1) * self._block_tokens + 1
        narrowed = {
            row.request: self._requests[row.request]
            for row in rows
            if row.decodes and row.length >= shortest
        }
        shape = self._block_tokens, len(self._keys), self._device
        self._step = Step(rows, narrowed, self._budget, *shape) if narrowed else None

    def finish_step(self) -> None:
        self._step = None
        self._method.finish_step()

    def before_layer(
        self, layer: int, query: Tensor, scale: float | Tensor, block_table: Tensor, lengths: Tensor
    ) -> Narrowed | None:
        """None if the whole batch is exact. `query` is [tokens, heads, channels].

        `scale` turns a product of a query and a key into a logit. A tensor is [KV heads, 1, 1].
        """
        self._method.before_layer(layer, query)
        if (step := self._step) is None:
            return None
        for rows, positions in step.unsummarised:
            self._summarise(layer, block_table[rows, positions].long())
        for retrieval in step.retrievals:
            weights = self._weigh(layer, retrieval, query, scale, block_table)
            retrieval.chosen[layer] = _heaviest(weights, retrieval)
        narrowed = block_table.gather(1, step.positions[layer].take(step.index))
        return Narrowed(narrowed, lengths - step.dropped_tokens, step.longest)

    def after_layer(self, layer: int, output: Tensor) -> None:
        self._method.after_layer(layer, output)

    def _summarise(self, layer: int, block_ids: Tensor) -> None:
        keys = self._keys[layer]
        parts = self._method.summarise(keys[block_ids].to(_working_type(keys)))
        for summaries, part in zip(self._summaries[layer], parts, strict=True):
            summaries.index_copy_(0, block_ids, part)

    def _weigh(
        self, layer: int, retrieval: Retrieval, query: Tensor, scale: float | Tensor, table: Tensor
    ) -> Tensor:
        """The attention that each block is expected to get, over all heads: [requests, blocks]."""
        keys = self._keys[layer]
        block_ids = table[retrieval.rows, : retrieval.width].masked_fill_(retrieval.absent, 0)
        summary = [
            part.index_select(0, block_ids.flatten()).unflatten(0, block_ids.shape)
            for part in self._summaries[layer]
        ]
        grouped = query[retrieval.queries].float().unflatten(1, (keys.shape[1], -1))
        logits = self._method.score((grouped * scale).to(_working_type(keys)), *summary)
        # Heads' logits have no common scale, but their shares of attention do.
        logits = logits.flatten(1, 2).float().masked_fill(retrieval.windows[:, None], -math.inf)
        return logits.softmax(dim=2).sum(dim=1)


def summary_bytes(method: Method, keys: Sequence[Tensor]) -> int:
    """What a selector would allocate."""
    return sum(len(layer) * part.nbytes for layer in keys for part in _sample(method, layer))


def _sample(method: Method, keys: Tensor) -> Sequence[Tensor]:
    """The summary of one block."""
    block = torch.zeros(1, *keys.shape[1:], dtype=_working_type(keys), device=keys.device)
    parts = method.summarise(block)
    if isinstance(parts, Tensor) or any(part.shape[:1] != (1,) for part in parts):
        name = type(method).__name__
        raise ConfigError(f"{name}.summarise has to return a tuple of [blocks, ...] tensors")
    return parts


def _heaviest(weights: Tensor, retrieval: Retrieval) -> Tensor:
    """In ascending order, and then padding. Even a NaN cannot displace a window."""
    weights = weights.nan_to_num_(0).masked_fill_(retrieval.windows, math.inf)
    ranked = weights.masked_fill_(retrieval.absent, -math.inf).topk(retrieval.chosen.shape[2])
    return ranked.indices.masked_fill_(retrieval.over_budget, retrieval.width).sort().values


def _working_type(keys: Tensor) -> torch.dtype:
    """torch has next to no arithmetic on 8-bit floats."""
    return keys.dtype if keys.element_size() > 1 else torch.bfloat16
