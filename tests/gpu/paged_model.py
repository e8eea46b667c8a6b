"""A small transformers model with random weights, whose attention uses paged KV tensors."""

import math

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

from ucm_adapt.sparse.method import Row
from ucm_adapt.store import Memory
from ucm_adapt.vllm.transfer.layout import Page, View, layer_layout

LAYERS, BLOCKS, KV_HEADS, BLOCK, CHANNELS, VOCABULARY = 3, 64, 2, 16, 64, 256
# The orders in which vLLM can lay out layers (L), blocks (B), heads (H), tokens (N) and
# channels (C).
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
LAYOUTS = [*ORDERS, "a tensor for each layer", "K apart from V"]


def random_model(device, dtype):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=KV_HEADS,
        head_dim=CHANNELS,
        initializer_range=0.1,
    )
    return AutoModelForCausalLM.from_config(config).to(device, dtype).eval().requires_grad_(False)


def _empty(order, channels, like):
    """A tensor of NaN, indexed [layer, block, head, token, channel] and laid out in `order`."""
    sizes = dict(zip("LBHNC", (LAYERS, BLOCKS, KV_HEADS, BLOCK, channels), strict=True))
    physical = like.new_full([sizes[axis] for axis in order], math.nan)
    return physical.permute([order.index(axis) for axis in "LBHNC"])


class PagedRequest:
    """One request, in blocks that are scattered over a KV cache of its own."""

    def __init__(self, model, layout):
        self._model, like = model, next(model.parameters())
        if layout == "K apart from V":
            self.layers = [*zip(*(_empty("LBNHC", CHANNELS, like) for _ in "KV"), strict=True)]
        elif layout in ORDERS:
            self.layers = [(layer,) for layer in _empty(layout, 2 * CHANNELS, like)]
        else:
            self.layers = [(layer.clone(),) for layer in _empty("LBNHC", 2 * CHANNELS, like)]
        self.tensors = [piece for layer in self.layers for piece in layer]
        self.keys = [layer[0][..., :CHANNELS] for layer in self.layers]
        self._values = [layer[-1][..., -CHANNELS:] for layer in self.layers]
        self.block_ids = torch.randperm(BLOCKS).tolist()
        self._table = torch.tensor([self.block_ids], device=like.device)
        self.length = 0
        self.selector = None

    def memory(self, device):
        """This KV cache as a `Memory`, with the fragments that vLLM's adapter finds."""
        parts = [[f for piece in layer for f in _fragments(piece)] for layer in self.layers]
        return Memory(parts, BLOCKS, self.tensors, device, self.tensors[0].element_size())

    def run(self, tokens):
        """Append the tokens to the request, and return their logits."""
        AttentionInterface.register("paged", self._attend)
        self._model.set_attn_implementation("paged")
        device = self._table.device
        self._positions = torch.arange(self.length, self.length + len(tokens), device=device)
        self.length += len(tokens)
        if self.selector:
            self.selector.begin_step([Row("request", self.length, len(tokens), len(tokens) == 1)])
        inputs = torch.tensor([tokens], device=device)
        logits = self._model(inputs, position_ids=self._positions[None], use_cache=False).logits
        if self.selector:
            self.selector.finish_step()
        return logits[0]

    def _attend(self, module, query, key, value, attention_mask, scaling, **_):
        layer, table, length = module.layer_idx, self._table, self.length
        caches = self.keys[layer], self._values[layer]
        blocks, offsets = table[0, self._positions // BLOCK], self._positions % BLOCK
        for cache, new in zip(caches, (key, value), strict=True):
            cache[blocks, :, offsets] = new[0].transpose(0, 1)

        if self.selector:
            lengths = torch.tensor([length], device=table.device)
            queries = query[0].transpose(0, 1)
            if narrowed := self.selector.before_layer(layer, queries, scaling, table, lengths):
                table, length = narrowed.block_table, narrowed.longest
        keys, values = (
            cache[table[0]]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(query.shape[1] // KV_HEADS, dim=0)
            for cache in caches
        )
        scores = query[0] @ keys.transpose(1, 2) * scaling
        future = torch.ones_like(scores, dtype=torch.bool).triu(length - scores.shape[1] + 1)
        output = scores.masked_fill(future, -math.inf).softmax(dim=2) @ values
        return output.transpose(0, 1)[None], None


def _fragments(tensor):
    shape, size = tuple(tensor.shape), tensor.element_size()
    view = View("layer", tensor.data_ptr(), shape, tensor.stride(), str(tensor.dtype), size)
    return layer_layout(view, Page(KV_HEADS, BLOCK, math.prod(shape[1:]) * size), BLOCKS).fragments
