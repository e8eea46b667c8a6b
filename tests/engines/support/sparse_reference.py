"""The reference for sparse attention: one pass of transformers, with unselected blocks masked.

The reference has no KV cache, block table or batch. It shares only the sparse method's `summarise`
and `score` with the code under test.
"""

import copy
import math
from dataclasses import dataclass

import torch
import transformers

from tests.cpu_engines.models import Answer, _load
from ucm_adapt.sparse.method import Method

FIRST, LATEST, SHORTEST, STRIDE = 1, 2, 4, 5  # These are the defaults of the sparse settings.


@dataclass
class MaskedReference:
    """Computes what the model in `directory` should answer under a sparse method."""

    directory: object
    method: Method
    ratio: float = 0.3
    block: int = 16
    ranks: int = 1

    @torch.inference_mode()
    def answer(self, prompt, tokens):
        """Returns the likeliest token at each position of `tokens`, after the tokens before it."""
        self._prompt_tokens = len(prompt)
        transformers.AttentionInterface.register("masked", self._attend)
        model = copy.deepcopy(_load(self.directory))
        model.set_attn_implementation("masked")
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        logprobs, best = logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
        return Answer(best.tolist(), logprobs.tolist())

    def matching(self, prompt, answer):
        """Counts the answer's leading tokens that match the reference, in log-probability too."""
        ours = self.answer(prompt, answer.tokens)
        pairs = zip(ours.tokens, answer.tokens, ours.logprobs, answer.logprobs, strict=True)
        return [*(a == b and abs(x - y) < 1e-4 for a, b, x, y in pairs), False].index(False)

    def _attend(self, module, query, key, value, attention_mask, scaling, sliding_window=None, **_):
        places = torch.arange(key.shape[2])
        distance = places[:, None] - places
        visible = (distance >= 0) & (distance < (sliding_window or math.inf))
        visible = visible.repeat(query.shape[1], 1, 1)
        if sliding_window is None:
            shares = (each.chunk(self.ranks) for each in (visible, query[0] * scaling, key[0]))
            for share in zip(*shares, strict=True):
                self._hide(*share)
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask=visible, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None

    def _hide(self, visible, query, key):
        """Clears, in the mask `visible`, the blocks that each decoded token does not select."""
        block_of, chosen_at = torch.arange(key.shape[1]) // self.block, -math.inf
        for at in range(max(self._prompt_tokens, (SHORTEST - 1) * self.block), key.shape[1]):
            if at % self.block == 0 or at - chosen_at >= STRIDE:
                chosen, chosen_at = self._choose(query[:, at], key, at // self.block + 1), at
            visible[:, at] &= torch.isin(block_of, torch.tensor(chosen))

    def _choose(self, query, key, blocks):
        """Returns the first blocks, the best-scoring blocks and the latest blocks."""
        others = key[:, FIRST * self.block : (blocks - LATEST) * self.block]
        summary = self.method.summarise(others.unflatten(1, (-1, self.block)).transpose(0, 1))
        grouped = query.unflatten(0, (1, len(key), -1))
        logits = self.method.score(grouped, *(part[None] for part in summary))
        weights = logits.flatten(0, 2).softmax(dim=1).sum(dim=0)
        spare = max(0, math.ceil(blocks * self.ratio - 1e-9) - FIRST - LATEST)
        heaviest = (weights.topk(spare).indices + FIRST).tolist()
        return [*range(FIRST), *heaviest, *range(blocks - LATEST, blocks)]
