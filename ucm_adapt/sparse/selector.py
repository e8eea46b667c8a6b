"""Runs a method: keeps its summaries up to date, and narrows each layer's block table.

To *narrow* a block table is to leave out the blocks that were not chosen. The engine's own
attention kernel then runs on the shorter table, as if the requests were that much shorter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse.config import Budget
from ucm_adapt.sparse.method import Method, Row
from ucm_adapt.sparse.step import RequestState, RetrievalBatch, Step


class Narrowed(NamedTuple):
    """A paged attention kernel's inputs, with only the chosen blocks.

    The blocks keep their order, so the block that is being filled is still a request's last.
    """

    block_table: Tensor
    lengths: Tensor  # Each request's tokens in the chosen blocks, as vLLM's `seq_lens`.
    longest: int  # The greatest of `lengths`, as vLLM's `max_seq_len`.


class Selector:
    """Chooses the blocks of each request, for all the full-attention layers of one worker.

    Summaries are indexed by the KV cache's block ids, so all their memory is allocated up front.
    In each step, call `begin_step`, then `before_layer` and `after_layer` around each layer's
    attention, and then `finish_step`.
    """

    def __init__(self, method: Method, budget: Budget, keys: Sequence[Tensor]) -> None:
        """`keys` has each layer's key cache: [blocks, KV heads, tokens, channels]."""
        self._method, self._budget, self._keys = method, budget, keys
        self._block_tokens, self._device = keys[0].shape[2], keys[0].device
        self._summaries = [
            [part.new_zeros(len(layer), *part.shape[1:]) for part in _one_summary(method, layer)]
            for layer in keys
        ]
        self._requests: dict[str, RequestState] = {}
        self._step: Step | None = None

    def begin_request(self, request: str) -> None:
        self._requests[request] = RequestState()
        self._method.begin_request(request)

    def finish_request(self, request: str) -> None:
        del self._requests[request]
        self._method.finish_request(request)

    def begin_step(self, rows: Sequence[Row]) -> None:
        self._method.begin_step(rows)
        # With `min_blocks` 4 and blocks of 16 tokens, a request is sparse from its 49th token on.
        shortest = (max(self._budget.min_blocks, 2) - 1) * self._block_tokens + 1
        sparse_requests = {
            row.request: self._requests[row.request]
            for row in rows
            if row.decodes and row.length >= shortest
        }
        self._step = None
        if sparse_requests:
            layers = len(self._keys)
            self._step = Step(
                rows, sparse_requests, self._budget, self._block_tokens, layers, self._device
            )

    def finish_step(self) -> None:
        self._step = None
        self._method.finish_step()

    def before_layer(
        self, layer: int, query: Tensor, scale: float | Tensor, block_table: Tensor, lengths: Tensor
    ) -> Narrowed | None:
        """Returns the layer's narrowed block table, or None if the whole batch attends densely.

        `query` is [tokens, heads, channels]. `scale` turns the product of a query and a key into a
        logit. It is a number, or a tensor of [KV heads, 1, 1].
        """
        self._method.before_layer(layer, query)
        if (step := self._step) is None:
            return None
        for rows, positions in step.unsummarised:
            self._summarise(layer, block_table[rows, positions].long())
        for retrieval in step.retrievals:
            weights = self._weigh(layer, retrieval, query, scale, block_table)
            retrieval.chosen[layer] = _top_positions(weights, retrieval)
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
        self,
        layer: int,
        retrieval: RetrievalBatch,
        query: Tensor,
        scale: float | Tensor,
        table: Tensor,
    ) -> Tensor:
        """Estimates each block's attention weight, summed over the heads: [requests, blocks]."""
        keys = self._keys[layer]
        block_ids = table[retrieval.rows, : retrieval.width].masked_fill_(retrieval.padding, 0)
        summary = [
            part.index_select(0, block_ids.flatten()).unflatten(0, block_ids.shape)
            for part in self._summaries[layer]
        ]
        grouped = query[retrieval.queries].float().unflatten(1, (keys.shape[1], -1))
        logits = self._method.score((grouped * scale).to(_working_type(keys)), *summary)
        # The logits of different heads have no common scale, so each head's go through a softmax
        # before they are added. The windows are kept in any case, and take no part in it.
        logits = logits.flatten(1, 2).float().masked_fill(retrieval.windows[:, None], -math.inf)
        return logits.softmax(dim=2).sum(dim=1)


def summary_bytes(method: Method, keys: Sequence[Tensor]) -> int:
    """How many bytes a `Selector` would allocate for the summaries of these key caches."""
    return sum(len(layer) * part.nbytes for layer in keys for part in _one_summary(method, layer))


def _one_summary(method: Method, keys: Tensor) -> Sequence[Tensor]:
    """Summarises one block of zeros, which shows the shapes and types of the method's summaries."""
    block = torch.zeros(1, *keys.shape[1:], dtype=_working_type(keys), device=keys.device)
    parts = method.summarise(block)
    if isinstance(parts, Tensor) or any(part.shape[:1] != (1,) for part in parts):
        name = type(method).__name__
        raise ConfigError(f"{name}.summarise has to return a tuple of [blocks, ...] tensors")
    return parts


def _top_positions(weights: Tensor, retrieval: RetrievalBatch) -> Tensor:
    """Returns each request's windows and highest-weighted positions, ascending, and then padding.

    `topk` ranks NaN above everything, so NaN weights are set to 0 lest they displace a window.
    """
    weights = weights.nan_to_num_(0).masked_fill_(retrieval.windows, math.inf)
    ranked = weights.masked_fill_(retrieval.padding, -math.inf).topk(retrieval.chosen.shape[2])
    return ranked.indices.masked_fill_(retrieval.over_budget, retrieval.width).sort().values


def _working_type(keys: Tensor) -> torch.dtype:
    """The type in which methods compute. torch has almost no arithmetic on 8-bit floats."""
    return keys.dtype if keys.element_size() > 1 else torch.bfloat16
