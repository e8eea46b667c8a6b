"""Decodes a passage's probes under several selectors at once, with teacher forcing.

The model is that of transformers. Only its attention is replaced, by a paged attention over the
block tables that the selectors have narrowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from benchmarks.sparse.passages import CONTINUED_TOKENS, TOKENS, Passage
from ucm_adapt.sparse.method import Row
from ucm_adapt.sparse.selector import Selector

BLOCK = 16
_PASSAGE_BLOCKS = TOKENS // BLOCK
# The blocks that the longest probe fills after the passage.
_PROBE_BLOCKS = CONTINUED_TOKENS // BLOCK

# Builds a selector from the layers' key caches. None stands for dense attention.
SelectorFactory = Callable[[Sequence[Tensor]], Selector] | None


class Decoding:
    """A batch with one request for each selector and probe. All share the passage's blocks."""

    def __init__(
        self, passage: Passage, kv: Sequence[Tensor], factories: Sequence[SelectorFactory]
    ) -> None:
        self._probes = passage.probes
        layers, heads, _, width = kv[0].shape
        shape = len(factories), len(self._probes)
        tails = torch.zeros(layers, *shape, heads, _PROBE_BLOCKS * BLOCK, width)
        for probe, prompt in enumerate(kv[1:]):
            tails[:, :, probe, :, : prompt.shape[2]] = prompt[:, None]
        paged = [part.unflatten(-2, (-1, BLOCK)).transpose(-4, -3) for part in (kv[0], tails)]
        self._cache = torch.cat([part.flatten(1, -4) for part in paged], dim=1)
        self._passage = [part.contiguous() for part in kv[0].chunk(2, dim=-1)]
        own = torch.arange(_PASSAGE_BLOCKS, self._cache.shape[1]).view(*shape, _PROBE_BLOCKS)
        self._tables = torch.cat([torch.arange(_PASSAGE_BLOCKS).expand(*shape, -1), own], dim=2)
        keys = list(self._cache[..., : width // 2])
        self._selectors = [make and make(keys) for make in factories]

    def run(self, model: PreTrainedModel) -> list[Tensor]:
        """Returns each probe's log-probabilities, of the shape [selectors, steps, vocabulary]."""
        AttentionInterface.register("narrowed", self._attend)
        model.set_attn_implementation("narrowed")
        selectors = [each for each in self._selectors if each]
        results: list[list[Tensor]] = [[] for _ in self._probes]
        for selector in selectors:
            for probe in range(len(self._probes)):
                selector.begin_request(str(probe))
        for step in range(max(len(probe.decoded) for probe in self._probes) - 1):
            unfinished = {
                i: each for i, each in enumerate(self._probes) if step + 1 < len(each.decoded)
            }
            lengths = [TOKENS + len(each.prompt) + step + 1 for each in unfinished.values()]
            self._active_tables, self._lengths = (
                self._tables[:, list(unfinished)],
                torch.tensor(lengths),
            )
            rows = [
                Row(str(i), length, 1, True) for i, length in zip(unfinished, lengths, strict=True)
            ]
            for selector in selectors:
                selector.begin_step(rows)
            tokens = torch.tensor([each.decoded[step] for each in unfinished.values()])
            inputs = torch.stack([tokens, self._lengths - 1]).repeat(1, len(self._selectors))
            logits = model(inputs[0, :, None], position_ids=inputs[1, :, None], use_cache=False)
            scores = logits.logits.view(len(self._selectors), len(unfinished), -1).log_softmax(
                dim=-1
            )
            for probe, each in zip(unfinished, scores.unbind(1), strict=True):
                results[probe].append(each)
            for selector in selectors:
                selector.finish_step()
        return [torch.stack(steps, dim=1) for steps in results]

    def _attend(self, module, query, key, value, attention_mask, scaling, **_):
        """Writes the new token's KV and attends, as transformers' `AttentionInterface` expects."""
        layer, cache = module.layer_idx, self._cache[module.layer_idx]
        tables, last = (
            self._active_tables.flatten(0, 1),
            self._lengths.repeat(len(self._active_tables)) - 1,
        )
        written = tables.gather(1, last[:, None] // BLOCK)[:, 0]
        cache[written, :, last % BLOCK] = torch.cat([key, value], dim=-1)[:, :, 0]

        # All requests attend in one product, and a mask hides the blocks that each did not select.
        masked = ~self._visible(layer, query[:, :, 0], scaling).gather(1, tables)
        masked = masked.repeat_interleave(BLOCK, dim=1)
        masked |= torch.arange(masked.shape[1]) > last[:, None]
        own = cache[tables[:, _PASSAGE_BLOCKS:]].transpose(1, 2).flatten(2, 3).chunk(2, dim=-1)
        keys, values = (part[layer] for part in self._passage)
        grouped = query[:, :, 0].unflatten(1, (len(keys), -1)) * scaling
        logits = [
            torch.einsum("rhgc,htc->hrgt", grouped, keys),
            torch.einsum("rhgc,rhtc->hrgt", grouped, own[0]),
        ]
        bias = torch.zeros(masked.shape).masked_fill_(masked, -math.inf)
        weights = torch.cat(logits, dim=3).add_(bias[:, None]).softmax(dim=3)
        output = torch.einsum("hrgt,htc->rhgc", weights[..., :TOKENS], values)
        output += torch.einsum("hrgt,rhtc->rhgc", weights[..., TOKENS:], own[1])
        return output.flatten(1, 2)[:, None], None

    def _visible(self, layer: int, query: Tensor, scale: float) -> Tensor:
        """Returns a mask of the shape [requests, block ids] of the blocks that were selected."""
        visible = torch.zeros(
            *self._active_tables.shape[:2], self._cache.shape[1], dtype=torch.bool
        )
        queries = query.unflatten(0, self._active_tables.shape[:2])
        for index, selector in enumerate(self._selectors):
            table = self._active_tables[index]
            if selector:
                table = selector.before_layer(layer, queries[index], scale, table, self._lengths)[0]
            visible[index].scatter_(1, table, True)
        return visible.flatten(0, 1)
