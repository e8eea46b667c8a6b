"""Decodes a passage's probes under several selectors at once, with the true tokens as input.

The model is transformers'. Only its attention is ours: paged, over the narrowed block tables.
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
_SHARED = TOKENS // BLOCK
_OWN = CONTINUED_TOKENS // BLOCK  # blocks that the longest probe fills after the passage

# Makes a selector from the layers' key caches. None is dense attention.
Contender = Callable[[Sequence[Tensor]], Selector] | None


class Decoding:
    """Each contender has a request for each probe. They all share the passage's blocks."""

    def __init__(
        self, passage: Passage, kv: Sequence[Tensor], contenders: Sequence[Contender]
    ) -> None:
        self._probes = passage.probes
        layers, heads, _, width = kv[0].shape
        shape = len(contenders), len(self._probes)
        tails = torch.zeros(layers, *shape, heads, _OWN * BLOCK, width)
        for probe, prompt in enumerate(kv[1:]):
            tails[:, :, probe, :, : prompt.shape[2]] = prompt[:, None]
        paged = [part.unflatten(-2, (-1, BLOCK)).transpose(-4, -3) for part in (kv[0], tails)]
        self._cache = torch.cat([part.flatten(1, -4) for part in paged], dim=1)
        self._passage = [part.contiguous() for part in kv[0].chunk(2, dim=-1)]
        own = torch.arange(_SHARED, self._cache.shape[1]).view(*shape, _OWN)
        self._tables = torch.cat([torch.arange(_SHARED).expand(*shape, -1), own], dim=2)
        keys = list(self._cache[..., : width // 2])
        self._selectors = [make and make(keys) for make in contenders]

    def run(self, model: PreTrainedModel) -> list[Tensor]:
        """For each probe, log-probabilities: [contenders, steps, vocabulary]."""
        AttentionInterface.register("narrowed", self._attend)
        model.set_attn_implementation("narrowed")
        selectors = [each for each in self._selectors if each]
        results: list[list[Tensor]] = [[] for _ in self._probes]
        for selector in selectors:
            for probe in range(len(self._probes)):
                selector.begin_request(str(probe))
        for step in range(max(len(probe.decoded) for probe in self._probes) - 1):
            live = {i: each for i, each in enumerate(self._probes) if step + 1 < len(each.decoded)}
            lengths = [TOKENS + len(each.prompt) + step + 1 for each in live.values()]
            self._live, self._lengths = self._tables[:, list(live)], torch.tensor(lengths)
            rows = [Row(str(i), length, 1, True) for i, length in zip(live, lengths, strict=True)]
            for selector in selectors:
                selector.begin_step(rows)
            tokens = torch.tensor([each.decoded[step] for each in live.values()])
            inputs = torch.stack([tokens, self._lengths - 1]).repeat(1, len(self._selectors))
            logits = model(inputs[0, :, None], position_ids=inputs[1, :, None], use_cache=False)
            scores = logits.logits.view(len(self._selectors), len(live), -1).log_softmax(dim=-1)
            for probe, each in zip(live, scores.unbind(1), strict=True):
                results[probe].append(each)
            for selector in selectors:
                selector.finish_step()
        return [torch.stack(steps, dim=1) for steps in results]

    def _attend(self, module, query, key, value, attention_mask, scaling, **_):
        layer, cache = module.layer_idx, self._cache[module.layer_idx]
        tables, last = self._live.flatten(0, 1), self._lengths.repeat(len(self._live)) - 1
        written = tables.gather(1, last[:, None] // BLOCK)[:, 0]
        cache[written, :, last % BLOCK] = torch.cat([key, value], dim=-1)[:, :, 0]

        # One product for all requests, with the blocks that each left out masked.
        hidden = ~self._visible(layer, query[:, :, 0], scaling).gather(1, tables)
        hidden = hidden.repeat_interleave(BLOCK, dim=1)
        hidden |= torch.arange(hidden.shape[1]) > last[:, None]
        own = cache[tables[:, _SHARED:]].transpose(1, 2).flatten(2, 3).chunk(2, dim=-1)
        keys, values = (part[layer] for part in self._passage)
        grouped = query[:, :, 0].unflatten(1, (len(keys), -1)) * scaling
        logits = [
            torch.einsum("rhgc,htc->hrgt", grouped, keys),
            torch.einsum("rhgc,rhtc->hrgt", grouped, own[0]),
        ]
        bias = torch.zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        weights = torch.cat(logits, dim=3).add_(bias[:, None]).softmax(dim=3)
        output = torch.einsum("hrgt,htc->rhgc", weights[..., :TOKENS], values)
        output += torch.einsum("hrgt,rhtc->rhgc", weights[..., TOKENS:], own[1])
        return output.flatten(1, 2)[:, None], None

    def _visible(self, layer: int, query: Tensor, scale: float) -> Tensor:
        """[requests, block ids]"""
        visible = torch.zeros(*self._live.shape[:2], self._cache.shape[1], dtype=torch.bool)
        queries = query.unflatten(0, self._live.shape[:2])
        for index, selector in enumerate(self._selectors):
            table = self._live[index]
            if selector:
                table = selector.before_layer(layer, queries[index], scale, table, self._lengths)[0]
            visible[index].scatter_(1, table, True)
        return visible.flatten(0, 1)
