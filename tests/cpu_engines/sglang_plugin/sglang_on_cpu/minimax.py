"""MiniMax M3's sparse attention, which `paged_attention` does with the choice that is made here."""

from types import SimpleNamespace

import torch

BLOCK, CHOSEN_BLOCKS = 128, 2  # as in the tests' model


def lend_to(module):
    """Leave every layer to the one backend. Releases differ in how they wrap it."""
    module.build_minimax_attn_backend = lambda _, backend: backend
    module.MiniMaxHybridAttnBackend = lambda backend, *_: backend
    module.MiniMaxSparseAttnBackend = lambda _: SimpleNamespace(sparse_layer_ids=())


def chosen_tokens(queries, keys):
    """Says which tokens each of the last queries attends to: its own block, and the best others.

    All heads share one choice here, though in the real model each KV head has its own.
    """
    blocks = torch.arange(len(keys)) // BLOCK
    own = blocks[-len(queries) :, None]
    scores = torch.einsum("qhc,tc->qht", queries, keys[:, 0]).amax(1)
    scores = torch.stack([each.amax(1) for each in scores.split(BLOCK, 1)], 1)
    numbers = torch.arange(scores.shape[1])
    scores = scores.masked_fill(numbers > own, -torch.inf).masked_fill(numbers == own, torch.inf)
    best = scores.sort(descending=True, stable=True).indices[:, :CHOSEN_BLOCKS]
    return (best[:, :, None] == blocks).any(1)
